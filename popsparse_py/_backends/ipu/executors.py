"""Keeps PopTorch's executors in step with layouts, which their programs hold as constants.

This serves docs/ipu.md: "A `BlockSparseLinear` destroys the executables that were compiled for it
when its layout changes". An executor has no hooks, so a layer finds it by reading the call stack.
"""

from __future__ import annotations

import sys
import traceback
import warnings
import weakref
from typing import Any, Collection, Iterable

from torch import nn

from ..._compat.tracing import running_on_ipu

_COPYING_METHODS = ("copyWeightsToDevice", "copyWeightsToHost")

# Destroyed training executors. They would recompile, but no longer copy weights to their model.
_retired_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def calling(methods: Collection[str] | None = None) -> list[Any]:
    """Returns the executors on the call stack: in one of `methods`, or in any method."""
    kind = getattr(sys.modules.get("poptorch"), "PoplarExecutor", None)
    if kind is None:
        return []
    callers = (
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_globals.get("__name__") == kind.__module__
        and (methods is None or frame.f_code.co_name in methods)
    )
    return [caller for caller in callers if isinstance(caller, kind)]


def is_copying(executors: Collection[Any]) -> bool:
    """Whether the caller runs inside a weight copy by one of `executors`."""
    return bool(executors) and any(caller in executors for caller in calling(_COPYING_METHODS))


def has_retired_trainer(executors: Iterable[Any]) -> bool:
    return any(executor in _retired_trainers for executor in executors)


def hide_empty_tensors(layer: nn.Module) -> None:
    """Lets a layer with no blocks get as far as `check_trace`, when an executor moves it.

    PopTorch refuses an empty variable, and its clean-up then raises an unrelated error. It treats
    integer tensors as constants, and restores the layer's own tensors afterwards.
    """
    for owner in layer.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if not parameter.numel():
                setattr(owner, name, nn.Parameter(parameter.int(), requires_grad=False))
        for name, buffer in list(owner.named_buffers(recurse=False)):
            if not buffer.numel():
                setattr(owner, name, buffer.int())


def check_trace(executors: Iterable[Any], num_blocks: int) -> None:
    """Checks a layer that `executors` are tracing. PopTorch would hide an earlier error."""
    if not running_on_ipu():
        return
    if not num_blocks:
        raise ValueError(
            "a BlockSparseLinear with no blocks cannot run under PopTorch, which takes no empty "
            "parameter: keep a block, or replace the layer with its to_dense()"
        )
    if has_retired_trainer(executors):
        raise RuntimeError(
            "a layout has changed since this training model was compiled: "
            "wrap the model again, with a new optimizer"
        )


def retire(executors: Iterable[Any]) -> None:
    """Destroys compiled programs before a layout changes: they would misplace the new weights."""
    compiled = [executor for executor in executors if executor.isCompiled()]
    if is_copying(compiled):
        raise RuntimeError(
            "a layer was given another layout than PopTorch compiled: "
            "call destroy(), and wrap the model again"
        )
    for executor in compiled:
        executor.destroy()
        if executor._training:
            _retired_trainers.add(executor)
    if compiled:
        warnings.warn(
            "a layout that PopTorch had compiled has changed, so its executable was destroyed: "
            "wrap the model again, and give a training model a new optimizer",
            stacklevel=2,
        )
