"""Carries hooks and custom attributes to a layer's replacement, and detects stale optimizers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import hooks, tracing
from ..layout import Layout
from ..nn import BlockSparseLinear, QuantizedBlockSparseLinear

# What a mask or a parametrization adds to a layer. The replacement holds their result.
MASK_NAMES = {"weight_orig", "weight_mask", "bias_orig", "bias_mask", "parametrizations"}

# For each replaced parameter that is still alive: its layer's name, and the new parameters.
_replaced: Any = WeakIdKeyDictionary()


def custom_names(layer: nn.Module, stock: type) -> list[str]:
    """The attributes, tensors and children of `layer` that a new layer of class `stock` lacks."""
    members = *layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)
    names = *vars(layer), *dict(members), *dict(layer.named_children())
    return [name for name in names if name not in _stock_names(stock)]


@functools.lru_cache(None)
def _stock_names(stock: Any) -> set[str]:
    if issubclass(stock, (BlockSparseLinear, QuantizedBlockSparseLinear)):
        third: Any = [Layout.from_block_mask([[True]], 1)]
    else:
        third = [1] if issubclass(stock, (nn.Conv1d, nn.Conv2d, nn.Conv3d)) else []
    with torch.device("meta"):
        return {*dir(stock(1, 1, *third)), *MASK_NAMES}


def carry_over(name: str, old: Any, new: Any, custom: list[str]) -> None:
    """Gives `new` the hooks and `custom` members of the layer `old`, and those of its weight."""
    buffers = dict(old.named_buffers(recurse=False))
    for member in custom:
        if member in buffers:
            new.register_buffer(member, buffers[member], persistent=member in old.state_dict())
        elif member in vars(old):
            vars(new)[member] = vars(old)[member]
        else:
            setattr(new, member, getattr(old, member))
    hooks.move(old, new, without=prune.BasePruningMethod)

    before, after = set(old.parameters()), set(new.parameters())
    if isinstance(old.weight, nn.Parameter):
        for member, value in {**vars(old.weight), **hooks.of_tensor(old.weight)}.items():
            setattr(new.weight, member, value)
    for parameter in before - after:
        parameter.grad = None  # a later gradient shows that another model still trains it
        _replaced[parameter] = name, after - before
    _watch_optimizers()


@functools.lru_cache(None)
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(tracing.dynamo_disable(_check_optimizer))


def _check_optimizer(optimizer: Optimizer, *_: Any) -> None:
    """Refuses a step that would skip a new weight, whose predecessor the optimizer holds."""
    if not _replaced:  # the usual case: nothing has kept a replaced parameter alive
        return
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    stale: list[Tensor] = [old for old in _replaced if old in held and old.grad is None]
    for old in stale:  # grows, since a layer can be converted more than once
        name, successors = _replaced[old]
        stale += [new for new in successors if new in _replaced]
        if any(new.grad is not None and new not in held for new in successors):
            raise RuntimeError(
                f"the optimizer was made before layer {name!r} was converted, so it would never "
                "update the layer's new weight: make the optimizer after sparsify, densify or "
                "load_sparse"
            )
