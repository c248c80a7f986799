"""Chooses the back end for each call."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from typing import Iterator

import torch

from .. import _checks, _compat
from .interface import Backend

NAMES = ("portable", "cpu", "ipu", "cuda")

_loaded: dict[str, Backend] = {}


class _Choice(threading.local):
    name: str | None = None


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operations on the named back end: portable, cpu, ipu or cuda."""
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}, got {name!r}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(tensor: torch.Tensor) -> str:
    """The name of the back end that an operation on this tensor would use here."""
    _checks.tensor("tensor", tensor)
    return name_for(tensor)


def running_on_ipu() -> bool:
    """Whether PopTorch is tracing the caller."""
    poptorch = sys.modules.get("poptorch")
    return poptorch is not None and poptorch.isRunningOnIpu()


def ipu_chosen() -> bool:
    return running_on_ipu() if _choice.name is None else _choice.name == "ipu"


def name_for(tensor: torch.Tensor) -> str:
    name = _choice.name or ("ipu" if running_on_ipu() else "cpu" if tensor.is_cpu else "portable")
    if name != "ipu" and _compat.needs_torch_ops():
        if torch.jit.is_tracing():  # a trace has no guards, so other sizes could go wrong unseen
            raise RuntimeError(
                "torch.jit.trace cannot record block-sparse operations: "
                "use torch.export or torch.compile"
            )
        return "portable"
    return name


def select(tensor: torch.Tensor) -> Backend:
    name = name_for(tensor)
    return _loaded.get(name) or load(name)


def load(name: str) -> Backend:
    if name not in _loaded:
        _loaded[name] = importlib.import_module(f"{__name__}.{name}").BACKEND
    return _loaded[name]
