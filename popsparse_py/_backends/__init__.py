"""The kernels of each back end, and the choice among them. None knows of autograd or layouts."""

from __future__ import annotations

import contextlib
import importlib
import threading
from typing import Any, Iterator

import torch

from .._compat import tracing
from .._utils import checks
from . import cpu, ipu, portable

NAMES = ("portable", "cpu", "ipu", "cuda")
# These are `NativeBackend`s, whose derivatives `_ops` defines. Autograd or PopART
# differentiates the others by itself.
NATIVE = ("cpu", "cuda")

_loaded: dict[str, Any] = {"portable": portable.Portable(), "ipu": ipu.Ipu()}


# Not a subclass with a default: before torch 2.7, Dynamo would read only that default.
_choice = threading.local()
_choice.name = None


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's operations on the named back end: portable, cpu, ipu or cuda."""
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}, got {name!r}")
    previous, _choice.name = getattr(_choice, "name", None), name
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(tensor: torch.Tensor) -> str:
    """The name of the back end that an operation on this tensor would use here."""
    checks.tensor("tensor", tensor)
    return name_for(tensor)


def ipu_chosen() -> bool:
    name = getattr(_choice, "name", None)
    return tracing.running_on_ipu() if name is None else name == "ipu"


def name_for(tensor: torch.Tensor) -> str:
    name = getattr(_choice, "name", None) or (
        "ipu" if tracing.running_on_ipu() else "cpu" if tensor.is_cpu else "portable"
    )
    if name != "ipu" and tracing.needs_torch_ops():
        tracing.prepare_tracer(tensor)
        return "portable"
    return name


def load(name: str) -> Any:
    """The backend of this name. A native one is created on first use, since that can fail."""
    if name == "portable" and tracing.running_on_ipu():
        return ipu.StandardOps()
    if name not in _loaded:
        module = cpu if name == "cpu" else importlib.import_module(f"{__name__}.{name}")
        _loaded[name] = module.create()
    return _loaded[name]
