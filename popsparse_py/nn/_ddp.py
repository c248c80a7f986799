"""Keeps the ranks of DistributedDataParallel on one layout.

The wrapper compares only the shapes of parameters, so it would average the gradients of unrelated
blocks. It also stops reducing a parameter that was resized. Neither raises, so both are checked
here, on the wrapper, at no cost to a layer that runs alone.
"""

from __future__ import annotations

import hashlib
import weakref
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ._module import LayoutModule

_wrapper_of: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def sum_over_ranks(layer: nn.Module, tensor: Tensor) -> None:
    """All-reduces `tensor` in place, if DistributedDataParallel wraps `layer`."""
    wrapper = _wrapper_of[layer]() if layer in _wrapper_of else None
    if wrapper is not None:
        distributed.all_reduce(tensor, group=wrapper.process_group)


def install() -> None:
    """The hook is global, since a module is not told that it is being wrapped."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    # A broadcast would separate a layout from its weight, and make each forward pass a collective.
    parent.parameters_to_ignore.update(
        f"{path}.layout".lstrip(".")
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, LayoutModule)
    )
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, LayoutModule) and not getattr(layer.weight, "_ddp_ignored", False)
    }
    if layers:
        _require_agreement(layers, parent.process_group)
        parent.register_forward_pre_hook(_RequireSameLayouts(layers))
        for layer in layers.values():
            _wrapper_of[layer] = weakref.ref(parent)


def _require_agreement(layers: dict[str, LayoutModule], group: Any) -> None:
    """Raises on every rank if any has another layout."""
    own = {
        path: hashlib.sha256(layer.layout.to_tensor().numpy().data).digest()
        for path, layer in layers.items()
    }
    ranks: list[Any] = [None] * distributed.get_world_size(group)
    device = next(iter(layers.values())).weight.device
    with torch.cuda.device(device if device.type == "cuda" else -1):  # where NCCL puts objects
        distributed.all_gather_object(ranks, own, group)
    for rank, theirs in enumerate(ranks):
        for path in {**ranks[0], **theirs}:
            if theirs.get(path) != ranks[0].get(path):
                raise ValueError(
                    f"layer {path!r} has one layout on rank 0 and another on rank {rank}: build "
                    "and prune the model alike on every rank, or load one state_dict on all"
                )


class _RequireSameLayouts:
    def __init__(self, layers: dict[str, LayoutModule]) -> None:
        self._wrapped = [(path, layer, layer.layout) for path, layer in layers.items()]

    def __call__(self, wrapper: nn.Module, arguments: Any) -> None:
        for path, layer, layout in self._wrapped:
            if layer.layout != layout:
                raise RuntimeError(
                    f"the layout of layer {path!r} changed after DistributedDataParallel wrapped "
                    "it, so its gradient would not be reduced: wrap the model again, on every rank"
                )
