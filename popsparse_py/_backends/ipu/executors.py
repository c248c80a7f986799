"""PopTorch's executors, whose compiled programs hold layouts as constants.

An executor tells its model nothing, and copies weights to and from the device by name. So the call
stack is the one place where a layer can learn which executor is tracing or loading it.
"""

from __future__ import annotations

import sys
import traceback
import warnings
from typing import Any, Iterable


def calling() -> list[Any]:
    """The executors whose methods have led to this call."""
    kind = getattr(sys.modules.get("poptorch"), "PoplarExecutor", None)
    if kind is None:
        return []
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    own = (frame for frame in frames if frame.f_globals.get("__name__") == kind.__module__)
    return [x for x in (frame.f_locals.get("self") for frame in own) if isinstance(x, kind)]


def retire(executors: Iterable[Any]) -> None:
    """Before a layout changes: its old programs would put new weights in the old places."""
    compiled = [executor for executor in executors if executor.isCompiled()]
    if any(caller in compiled for caller in calling()):
        raise RuntimeError(
            "this state has another layout than PopTorch compiled: call destroy(), load it into "
            "the model itself, and wrap the model again"
        )
    for executor in compiled:
        executor.destroy()
        warnings.warn(
            "a layout that PopTorch had compiled has changed, so its executable was destroyed: "
            "wrap the model again",
            stacklevel=2,
        )
