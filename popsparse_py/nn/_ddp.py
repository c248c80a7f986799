"""Keeps the ranks of DistributedDataParallel on one layout.

The wrapper compares only the shapes of parameters, so it would average the gradients of unrelated
blocks. It also stops reducing a parameter that was resized. Neither raises, so both are checked
here, on the wrapper, at no cost to a layer that runs alone.
"""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from .._compat import modules
from ._checkpoint import note_wrapper
from ._module import LayoutModule


def install() -> None:
    """A wrapper tells its module nothing, so this is the one way to see it being built."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    # A broadcast would part a layout from its weight, and make each forward pass a collective.
    modules.exempt_from_broadcast(
        parent,
        [
            f"{path}.layout".lstrip(".")
            for path, layer in model.named_modules(remove_duplicate=False)
            if isinstance(layer, LayoutModule)
        ],
    )
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, LayoutModule) and not modules.is_ignored_by_ddp(layer.weight)
    }
    if layers:
        _require_agreement(layers, parent.process_group)
        parent.register_forward_pre_hook(_RequireSameLayouts(layers))
        for layer in layers.values():
            note_wrapper(layer, parent)


def _require_agreement(layers: dict[str, LayoutModule], group: Any) -> None:
    """Every rank raises, or none does."""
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
