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

from .linear import BlockSparseLinear

_wrapper_of: weakref.WeakKeyDictionary[BlockSparseLinear, weakref.ref[DistributedDataParallel]]
_wrapper_of = weakref.WeakKeyDictionary()


def watch_wrappers() -> None:
    """A wrapper tells its module nothing, so this is the one way to see it being built."""
    nn.modules.module.register_module_module_registration_hook(_on_registration)


def sum_over_ranks(layer: BlockSparseLinear, tensor: Tensor) -> None:
    """In place, over the ranks that share `layer`, if it is wrapped."""
    wrapper = _wrapper_of[layer]() if layer in _wrapper_of else None
    if wrapper is not None:
        distributed.all_reduce(tensor, group=wrapper.process_group)


def _on_registration(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or model is None:
        return
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, BlockSparseLinear) and not getattr(layer.weight, "_ddp_ignored", False)
    }
    if layers:
        _require_agreement(layers, parent.process_group)
        parent.register_forward_pre_hook(_RequireSameLayouts(layers))
        _wrapper_of.update(dict.fromkeys(layers.values(), weakref.ref(parent)))


def _require_agreement(layers: dict[str, BlockSparseLinear], group: Any) -> None:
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
    def __init__(self, layers: dict[str, BlockSparseLinear]) -> None:
        self._wrapped = [(path, layer, layer.layout) for path, layer in layers.items()]

    def __call__(self, wrapper: nn.Module, arguments: Any) -> None:
        for path, layer, layout in self._wrapped:
            if layer.layout is not layout:
                raise RuntimeError(
                    f"the layout of layer {path!r} changed after DistributedDataParallel wrapped "
                    "it, so its gradient would not be reduced: wrap the model again, on every rank"
                )
