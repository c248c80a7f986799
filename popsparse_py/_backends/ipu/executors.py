"""PopTorch's executors, whose compiled programs hold layouts as constants.

An executor tells its model nothing, and copies weights to and from the device by name. So the call
stack is the one place where a layer can learn which executor is tracing or copying it.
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

# One of these would compile again, but its model would no longer follow the device's weights.
_retired_trainers: weakref.WeakSet[Any] = weakref.WeakSet()


def calling(methods: Collection[str] | None = None) -> list[Any]:
    """The executors whose methods, these or any, have led to this call."""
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
    """Whether one of these has led to this call while it copies weights."""
    return bool(executors) and any(caller in executors for caller in calling(_COPYING_METHODS))


def has_retired_trainer(executors: Iterable[Any]) -> bool:
    return any(executor in _retired_trainers for executor in executors)


def hide_empty_tensors(layer: nn.Module) -> None:
    """Lets a layer with no blocks get as far as `check_trace`, when an executor moves it.

    PopTorch refuses an empty variable, and then buries that under an error in its own clean-up.
    It makes no variable of integers, and it puts the layer's own tensors back afterwards.
    """
    for owner in layer.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if not parameter.numel():
                setattr(owner, name, nn.Parameter(parameter.int(), requires_grad=False))
        for name, buffer in list(owner.named_buffers(recurse=False)):
            if not buffer.numel():
                setattr(owner, name, buffer.int())


def check_trace(executors: Iterable[Any], num_blocks: int) -> None:
    """For a layer that these are tracing. An error before `forward` would be buried."""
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
    """Before a layout changes: its old programs would put new weights in the old places."""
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
