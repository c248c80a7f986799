"""Support for tools that use a layer without calling any hook: the only code here to read frames.

It serves these sentences of docs/formats.md:

- "`layer.layout` is a `Layout`, and `layer.get_buffer("layout")` is the tensor": torch and
  accelerate read a buffer as an attribute, so the caller decides which of the two it gets.
- The row on `AveragedModel`, which holds even for an average that was pickled or copied.
- The row on accelerate's `cpu_offload`.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterable

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

_BUFFER_METHODS = nn.Module.get_buffer.__code__, nn.Module.register_buffer.__code__


def buffer_reader() -> str | None:
    """Returns "torch" or "accelerate" if that library reads the calling property as a buffer."""
    reader = sys._getframe(2)
    if reader.f_globals.get("__name__", "").partition(".")[0] == "accelerate":
        return "accelerate"
    return "torch" if reader.f_code in _BUFFER_METHODS else None


def models_being_averaged() -> tuple[nn.Module, nn.Module] | None:
    """The average and its model, during `AveragedModel.update_parameters`, where they meet."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not AveragedModel.update_parameters.__code__:
        frame = frame.f_back
    return None if frame is None else (frame.f_locals["self"].module, frame.f_locals["model"])


def offloaded_layout(layer: nn.Module, owners: Iterable[nn.Module], path: str) -> Tensor | None:
    """The saved layout of a weight that accelerate fetches from a `state_dict` without its buffer.

    accelerate's hook is on the one of `owners` that has `layer` at `path`.
    """
    for owner in owners:
        hook = vars(owner).get("_hf_hook")
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False) and not each.offload_buffers:
                with contextlib.suppress(AttributeError, KeyError):
                    if owner.get_submodule(path) is layer:
                        return each.weights_map[f"{path}.layout".lstrip(".")]
    return None
