"""Drops and grows the blocks of live layers. The optimizer's state follows its blocks."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._convert import find_modules
from .._layout.builder import IndexBuilder
from .._utils import checks
from .._utils.interrupts import run_to_completion
from ..layout import Layout
from ..nn import BlockSparseLinear, QuantizedBlockSparseLinear, _weights
from ..nn._module import replace_blocks
from . import _budgets, _optimizer_state
from ._budgets import Layers


def prune(
    model: nn.Module,
    optimizer: Optimizer | None,
    density: float,
    *,
    include: find_modules.Include = None,
) -> bool:
    """Drops the weakest blocks of each `BlockSparseLinear`, in place, in one step.

    Blocks are ranked by Frobenius norm, and every block row keeps one where the budget allows. Each
    weight stays the same parameter, and its gradient and optimizer state follow their blocks.
    After an interrupt, each layer is wholly pruned or wholly unchanged.

    Args:
        model: A model with block-sparse layers, or one such layer.
        optimizer: The optimizer that trains the model, or `None` if there is none.
        density: The share of all its blocks that each layer keeps. A sparser layer is left alone.
        include: Globs over whole layer names, or a function of `(name, module)`. The default is
            every block-sparse layer.

    Returns:
        Whether any layout changed.

    Raises:
        ValueError: If a layer is int8, if its weight is tied or computed, or if `optimizer` does
            not hold it.

    Examples:
        >>> layer = ps.nn.BlockSparseLinear.from_dense(torch.nn.Linear(64, 64), block=16)
        >>> ps.pruning.prune(layer, None, 0.25), layer.layout.num_blocks
        (True, 4)
    """
    density = checks.share("density", density)
    layers = find_layers(model, optimizer, include)
    check_state(layers, optimizer)
    return keep_blocks(layers, optimizer, _budgets.by_layer(layers, dict.fromkeys(layers, density)))


def find_layers(
    model: nn.Module, optimizer: Optimizer | None, include: find_modules.Include
) -> Layers:
    """The included block-sparse layers by name. Raises if one cannot be pruned."""
    find_modules.check_model(model)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}")
    sparse: dict[Any, list[str]] = {
        layer: names
        for layer, names in find_modules.names_of(model).items()
        if isinstance(layer, (BlockSparseLinear, QuantizedBlockSparseLinear))
    }
    layers = find_modules.select(sparse, include, "BlockSparseLinear")
    if not layers:
        raise ValueError(
            "model must have a BlockSparseLinear to prune, but none is included: "
            "sparsify(model, block, density=1.0) converts layers and keeps every block"
        )
    ties = find_modules.ties(model)
    groups = [] if optimizer is None else optimizer.param_groups
    optimized = {parameter for group in groups for parameter in group["params"]}
    for name, layer in layers.items():
        _require_floats(name, layer)
        if not isinstance(layer.weight, nn.Parameter):
            raise ValueError(f"layer {name!r} cannot be pruned: its weight is computed")
        if layer in ties:
            raise ValueError(
                f"layer {name!r} cannot be pruned: its weight is tied to {ties[layer]}"
            )
        if optimizer is not None and layer.weight.requires_grad and layer.weight not in optimized:
            raise ValueError(
                f"optimizer must hold the weight of layer {name!r}: make the optimizer after "
                "sparsify, or leave the layer out with include"
            )
    return layers


def _require_floats(name: str, layer: nn.Module) -> None:
    if isinstance(layer, QuantizedBlockSparseLinear):
        raise ValueError(
            f"layer {name!r} cannot be pruned: it is int8. Prune before quantize, or leave the "
            "layer out with include"
        )


def keep_blocks(layers: Layers, optimizer: Optimizer | None, kept: Mapping[str, Tensor]) -> bool:
    """Applies `kept`, a bool `[blocks]` for each layer that changes. Returns whether any does."""
    for name, own in kept.items():
        _rearrange(layers[name], optimizer, own, torch.empty(0, dtype=torch.int64, device="cpu"))
    return bool(kept)


def regrow(
    layer: BlockSparseLinear, optimizer: Optimizer | None, gradient: Tensor, fraction: float
) -> bool:
    """Swaps the weakest `fraction` of the blocks for the absent ones of largest `gradient`.

    `gradient` is dense, `[out, in]`. Returns whether the layout changed.
    """
    kept, grown = _budgets.swap(layer, gradient, fraction)
    if len(grown):
        _rearrange(layer, optimizer, kept, grown)
    return len(grown) > 0


def check_state(layers: Layers, optimizer: Optimizer | None) -> None:
    """Refuses, before any layer changes, state that cannot follow its blocks."""
    for name, layer in layers.items():
        _require_floats(name, layer)  # it may have been quantized since it was found
        _optimizer_state.check(optimizer, layer.weight, name)


def _rearrange(
    layer: BlockSparseLinear, optimizer: Optimizer | None, kept: Tensor, grown: Tensor
) -> None:
    """Keeps the blocks where `kept`, bool `[blocks]`, is True, and adds the `grown` ones as zeros.

    `grown` is int64 `[new blocks]`: row-major positions in the grid of blocks.
    """
    old, weight = layer.layout, layer.weight
    layout = _with_blocks(old, kept, grown)
    _, rows, cols = layout.block_indices()
    is_old = ~torch.isin(rows * _weights.grid(old.shape, old.block)[1] + cols, grown)
    # The kept blocks come in the same order in both layouts.
    sources, targets = kept.nonzero()[:, 0], is_old.nonzero()[:, 0]

    def follow(values: Tensor, initial: float = 0) -> Tensor:
        result = values.new_full((layout.num_blocks, *values.shape[1:]), initial)
        result[targets] = values.detach()[sources]
        return result

    values, grad = follow(weight), None if weight.grad is None else follow(weight.grad)
    assignments = _optimizer_state.rearranged(optimizer, weight, follow)

    def commit() -> None:
        replace_blocks(layer, layout, {"weight": values})
        weight.grad = grad
        for container, key, value in assignments:
            container[key] = value

    run_to_completion(commit)


def _with_blocks(layout: Layout, kept: Tensor, grown: Tensor) -> Layout:
    """The layout of the `kept` blocks, with their tiles, and the `grown` ones. Never dense."""
    index, chosen = layout._index, kept.numpy()
    builder = IndexBuilder(index.geometry)
    _, rows, cols = index.coordinates()
    builder.add_pooled(0, rows[chosen], cols[chosen], index.tile_ids[chosen], index.tiles)
    builder.add_full(0, *divmod(grown.numpy(), index.grid[1]))
    return Layout(builder.finish())
