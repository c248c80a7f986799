"""Detects tracers (Dynamo, `torch.export`, PopTorch) and `torch.func` transforms.

Also holds the tensor helpers whose behaviour depends on them, or on private members of tensors.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from typing import Any, Callable, ContextManager, Iterator, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from .versions import HAS_EXPORT, HAS_ONNX_OPS, HAS_OPERATORS, TORCH_VERSION

_F = TypeVar("_F", bound=Callable[..., Any])
_RECORDING_MODES = ("FakeTensorMode", "ProxyTorchDispatchMode")
NO_EXPORT = f"exporting block-sparse operations needs torch 2.7 or later, got {torch.__version__}"

# True only in code that Dynamo is tracing, for `torch.compile` or for a strict export.
is_compiling: Callable[[], bool] = (
    torch.compiler.is_dynamo_compiling if TORCH_VERSION >= (2, 3) else torch._utils.is_compiling
)
# A tensor's version counter. Writes through `.data` or NumPy do not raise it.
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


def assume_constant_result(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def uncompiled(function: _F) -> _F:
    """Returns a version of `function` that breaks the graph and runs eagerly."""
    return torch._dynamo.disable(function)


def dynamo_disable(function: _F) -> _F:
    """Decorates a function whose NumPy calls Dynamo would turn into tensor operations."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            # Not through `uncompiled`: Dynamo skips a frame that has neither a tensor nor the
            # name `torch` in it, and would then trace `function` after all.
            return torch._dynamo.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_F, call)


def is_exporting() -> bool:
    """Like `torch.compiler.is_exporting`, which some versions affirm for `torch.compile` too."""
    if (2, 4) <= TORCH_VERSION < (2, 10) and is_compiling():  # the flag is not yet set there
        return _dynamo_exports()
    return HAS_EXPORT and torch.compiler._is_exporting_flag


@assume_constant_result
def _dynamo_exports() -> bool:
    exports = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export
    if exports and not HAS_EXPORT:
        raise RuntimeError(NO_EXPORT)
    return exports


def is_exporting_onnx() -> bool:
    """Whether `torch.onnx.export` is tracing the caller. torch's own flag holds for all threads."""
    return is_exporting() and _is_in_onnx_export() and (is_compiling() or is_recorded())


@assume_constant_result
def _is_in_onnx_export() -> bool:
    return HAS_ONNX_OPS and torch.onnx.is_in_onnx_export()  # Dynamo would take that to be False


def exporting() -> ContextManager[None]:
    """Sets the flag of `is_exporting`, as torch does in only some stages of a strict export."""
    return torch._export.utils._compiling_state_context()


def prepare_tracer(tensor: Tensor) -> None:
    """Call before running `tensor` through torch's ops for a tracer. Refuses unsupported ones."""
    if torch.jit.is_tracing():  # a trace has no guards, so other sizes could go wrong unseen
        raise RuntimeError(
            "torch.jit.trace cannot record block-sparse operations: "
            "use torch.export or torch.compile"
        )
    if (2, 3) <= TORCH_VERSION < (2, 7) and torch.compiler._is_compiling_flag:
        raise RuntimeError(NO_EXPORT)  # there, only a non-strict export sets this flag
    if TORCH_VERSION == (2, 7):
        _allow_full_slices(tensor)


def _allow_full_slices(tensor: Tensor) -> None:
    """For `x[:, ...]`, torch 2.7 guards that the size is not 2**63 - 1, and then rejects the guard.

    No size is that large, so record the fact as an axiom.
    """
    for size in tensor.shape:
        if isinstance(size, torch.SymInt):
            shapes, fact = size.node.shape_env, (size != sys.maxsize).node.expr
            shapes.axioms.update(shapes.get_implications(fact))


@assume_constant_result
def _functorch_is_active() -> bool:
    return torch._C._are_functorch_transforms_active()


if TORCH_VERSION >= (2, 6):  # from which on Dynamo can trace torch's function itself
    _functorch_is_active = torch._C._are_functorch_transforms_active


def under_transform() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is active. Dynamo can trace this."""
    return forward_ad._current_level >= 0 or _functorch_is_active()


def follow_functions() -> bool:
    """Whether the active transforms support an `autograd.Function` that has no `jvp`."""
    if forward_ad._current_level >= 0:
        return False
    if not _functorch_is_active():
        return True
    functorch = torch._C._functorch
    return TORCH_VERSION >= (2, 4) and all(
        level.key() != functorch.TransformType.Functionalize
        for level in functorch.get_interpreter_stack()
    )


def needs_torch_ops() -> bool:
    """Whether a transform or a tracer is following torch's ops, and would miss a native kernel."""
    return not is_compiling() and (under_transform() or is_recorded())


def is_recorded() -> bool:
    """Whether a tracer other than Dynamo is recording the ops that run, without their values."""
    return torch._C._is_tracing() or (
        torch._C._len_torch_dispatch_stack() > 0
        and any(type(m).__name__ in _RECORDING_MODES for m in _get_current_dispatch_mode_stack())
    )


def running_on_ipu() -> bool:
    """Whether PopTorch is tracing the caller."""
    poptorch = sys.modules.get("poptorch")
    return poptorch is not None and poptorch.isRunningOnIpu()


def may_branch_on(tensor: Tensor) -> bool:
    """Whether `tensor` has values, and no tracer would bake a branch on them into its graph."""
    return not (tensor.is_meta or needs_torch_ops() or running_on_ipu())


@contextlib.contextmanager
def disable_tracing_modes() -> Iterator[None]:
    """For bookkeeping on real tensors, which no tracer or transform should see or wrap."""
    guard = torch._C._DisableFuncTorch()  # in torch 2.0 it holds for as long as it lives
    context = guard if TORCH_VERSION >= (2, 1) else contextlib.nullcontext()
    try:
        with context, _disable_current_modes(), torch.inference_mode(False):
            yield
    finally:
        del guard


@contextlib.contextmanager
def allow_vmap() -> Iterator[None]:
    """Undoes what stops `vmap` in `disable_tracing_modes`, and in an op under a dispatch mode."""
    with contextlib.ExitStack() as stack:
        for end in ("Front", "Back") if HAS_OPERATORS else ():
            key = getattr(torch._C.DispatchKey, f"FuncTorchDynamicLayer{end}Mode")
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def values_of(tensor: Tensor) -> Tensor | None:
    """Returns a real tensor with these values, to read under `disable_tracing_modes`, or None.

    Under `vmap` the result holds the values of every mapped call, in leading dimensions.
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


def is_mapped(tensor: Tensor) -> bool:
    """Whether it varies along a dimension of `vmap`. Dynamo can trace this."""
    return torch._C._functorch.is_batchedtensor(tensor)


def require(conditions: Tensor, fault: str) -> None:
    """Checks that all `conditions` hold: at once on the CPU, else in the graph. Not on an IPU."""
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
    """A check that does not synchronize with the device, and that an exported program keeps."""
    torch._assert_async(condition, *([message] if TORCH_VERSION >= (2, 1) else []))


def is_one(size: int) -> bool:
    """Comparing a dynamic size would specialize an export whose example has size 1."""
    return not isinstance(size, torch.SymInt) and size == 1


def contiguous_if_symbolic(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy of a tensor that has a dynamic dimension, and others as they are.

    Reshaping a transposed tensor tests that size against 1, which specializes the export.
    """
    is_symbolic = any(isinstance(size, torch.SymInt) for size in tensor.shape)
    return tensor.clone(memory_format=torch.contiguous_format) if is_symbolic else tensor


def searchsorted(rising: Tensor, values: Tensor) -> Tensor:
    """`torch.searchsorted`, which older versions lack for meta tensors."""
    if values.is_meta:
        return torch.empty_like(values, dtype=torch.int64)
    return torch.searchsorted(rising, values)
