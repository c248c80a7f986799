"""The backends, and the choice among them. They take a `BlockIndex`, never a `Layout`."""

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
    """A context manager that runs this thread's operations on one backend.

    By default, CPU tensors use `cpu`, a PopTorch trace uses `ipu`, and all else uses `portable`.
    Under `torch.func`, forward-mode AD and tracers other than `torch.compile`, `portable` takes
    the place of `cpu` and `cuda`. A backward pass uses the backend of its forward pass, but
    activation checkpointing repeats the forward pass, so then call `backward` inside the block.

    Args:
        name: `"cpu"` for the C++ kernels; `"portable"` for plain torch ops, on any device and
            differentiable to any order; `"cuda"` for the Triton kernels; or `"ipu"` for the
            Poplar custom ops. For `cpu`, the environment variable `POPSPARSE_ISA` picks one of
            the instruction sets that `popsparse info` lists.

    Returns:
        The context manager.

    Raises:
        ValueError: If there is no backend of that name.

    Examples:
        >>> with ps.use_backend("portable"):
        ...     ps.backend_for(torch.ones(1))
        'portable'
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}, got {name!r}")
    previous, _choice.name = getattr(_choice, "name", None), name
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(tensor: torch.Tensor) -> str:
    """Tells which backend an operation on a tensor would use at this point.

    Args:
        tensor: An operand. Only its device matters.

    Returns:
        `"cpu"`, `"portable"`, `"cuda"` or `"ipu"`; see `use_backend`.

    Examples:
        >>> ps.backend_for(torch.ones(1)), ps.backend_for(torch.ones(1, device="meta"))
        ('cpu', 'portable')
    """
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
