"""Who is watching a call: the compiler, an exporter, a `torch.func` transform or PopTorch."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Any, Callable, Iterator, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from .versions import HAS_EXPORT, TORCH_VERSION

_F = TypeVar("_F", bound=Callable[..., Any])
_RECORDING_MODES = ("FakeTensorMode", "ProxyTorchDispatchMode")

# True only in code that the compiler is tracing, for `torch.compile` or for a strict export.
is_compiling: Callable[[], bool] = (
    torch.compiler.is_dynamo_compiling if TORCH_VERSION >= (2, 3) else torch._utils.is_compiling
)


def is_exporting() -> bool:
    """Not `torch.compiler.is_exporting`, which some versions also affirm for `torch.compile`."""
    return HAS_EXPORT and torch.compiler._is_exporting_flag


def under_transform() -> bool:
    """Forward mode or `torch.func`. The compiler can trace this question."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def needs_torch_ops() -> bool:
    """Whether a transform or a tracer is following torch's ops, and would miss a native kernel."""
    return not is_compiling() and (under_transform() or is_recorded())


def is_recorded() -> bool:
    """Whether a tracer is making a graph of the ops that run, to which their values are lost."""
    return torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() > 0
        and any(type(m).__name__ in _RECORDING_MODES for m in _get_current_dispatch_mode_stack())
    )


def running_on_ipu() -> bool:
    """Whether PopTorch is tracing the caller."""
    poptorch = sys.modules.get("poptorch")
    return poptorch is not None and poptorch.isRunningOnIpu()


def may_branch_on(tensor: Tensor) -> bool:
    """Whether it has values, and nothing is watching that would fix what they decide."""
    return not (tensor.is_meta or needs_torch_ops() or running_on_ipu())


def uncompiled(function: _F) -> _F:
    """Calling the result breaks the graph, and runs `function` as it is."""
    return torch._dynamo.disable(function)


def assume_constant_result(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing it takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def dynamo_disable(function: _F) -> _F:
    """Decorates a function whose NumPy calls the compiler would turn into tensor operations."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            # Not through `uncompiled`: the compiler passes over a frame that has neither a tensor
            # nor the name `torch` in it, and would then trace `function` after all.
            return torch._dynamo.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_F, call)


@contextlib.contextmanager
def disable_tracing_modes() -> Iterator[None]:
    """For bookkeeping on real tensors, which no tracer or transform should see or wrap."""
    with _disable_current_modes(), _without_transforms(), torch.inference_mode(False):
        yield


# The first use imports more of torch. Later, that could leave a lock held in a forked child.
with _disable_current_modes():
    pass


@contextlib.contextmanager
def _without_transforms() -> Iterator[None]:
    guard = torch._C._DisableFuncTorch()
    if TORCH_VERSION >= (2, 1):
        with guard:
            yield
        return
    try:  # it holds for as long as it lives
        yield
    finally:
        del guard


def values_of(tensor: Tensor) -> Tensor | None:
    """A real tensor with these values, to read under `disable_tracing_modes`, or None.

    Under `vmap` it holds the values of every mapped call, in leading dimensions.
    """
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor):
        inner = values_of(functorch.get_unwrapped(tensor))
        if inner is None or not functorch.is_batchedtensor(tensor):
            return inner
        outer_maps = inner.dim() - tensor.dim() - 1
        with disable_tracing_modes():
            return inner.movedim(outer_maps + functorch.maybe_get_bdim(tensor), outer_maps)
    is_traced = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return None if is_traced or tensor.device.type in ("meta", "ipu") else tensor


def require(conditions: Tensor, fault: str) -> None:
    """Raises `ValueError` unless all hold, if they can be read at once. An IPU cannot raise."""
    if running_on_ipu():
        return
    values = values_of(conditions)
    if values is None or not values.is_cpu:
        assert_in_graph(conditions.all(), fault)
        return
    with disable_tracing_modes():
        if not values.all():
            raise ValueError(fault)


def assert_in_graph(condition: Tensor, message: str) -> None:
    """A check that waits for no device, and that an exported program keeps."""
    torch._assert_async(condition, *([message] if TORCH_VERSION >= (2, 1) else []))
