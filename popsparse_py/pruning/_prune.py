"""Chooses blocks of live layers to drop or grow, and moves the optimizer's state with them."""

from __future__ import annotations

import math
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
from ..tensor import BlockSparseTensor
from . import _optimizer_state

Layers = Mapping[str, BlockSparseLinear]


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
    return keep_blocks(layers, optimizer, by_layer(layers, dict.fromkeys(layers, density)))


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
    check_state(layers, optimizer)
    ties = find_modules.ties(model)
    groups = [] if optimizer is None else optimizer.param_groups
    optimized = {parameter for group in groups for parameter in group["params"]}
    for name, layer in layers.items():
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


def check_state(layers: Layers, optimizer: Optimizer | None) -> None:
    """Refuses, before any layer changes, a weight or a state that cannot be rearranged."""
    for name, layer in layers.items():
        if isinstance(layer, QuantizedBlockSparseLinear):
            raise ValueError(
                f"layer {name!r} cannot be pruned: it is int8. Prune before quantize, or leave the "
                "layer out with include"
            )
        _optimizer_state.rearranged(optimizer, layer.weight, name, lambda tensor, _: tensor)


def block_count(layer: BlockSparseLinear) -> int:
    """The number of blocks in the layer's matrix, stored or not."""
    return math.prod(_weights.grid(layer.layout.shape, layer.layout.block))


@torch.no_grad()
def magnitudes(layer: BlockSparseLinear) -> Tensor:
    """The sum of the squares of each stored block, as float64 on the CPU."""
    masked = BlockSparseTensor(layer.weight, layer.layout) * 1  # slots outside the mask are zero
    return _weights.norms(masked.values).cpu().double().square()


def positions(layout: Layout) -> Tensor:
    """The index of each stored block in the row-major grid of blocks."""
    _, rows, cols = layout.block_indices()
    return rows * _weights.grid(layout.shape, layout.block)[1] + cols


def by_layer(
    layers: Layers, densities: Mapping[str, float], scores: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """The blocks to keep, as bool `[blocks]`, for each layer that is above its density."""
    kept = {}
    for name, layer in layers.items():
        count, layout = _weights.count(densities[name], block_count(layer)), layer.layout
        if count < layout.num_blocks:
            own = None if scores is None else scores[name]
            order = _weights.rank(magnitudes(layer), layout.block_indices()[1], own)
            kept[name] = _weights.mask_of(order[:count], layout.num_blocks)
    return kept


def by_model(
    layers: Layers, densities: Mapping[str, float], scores: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """As `by_layer`, but the blocks of all layers compete for one budget.

    Block sizes may differ, so the budget counts weights, and blocks are ranked by score per weight.
    """
    areas = {name: math.prod(layer.layout.block) for name, layer in layers.items()}
    budget = sum(densities[name] * block_count(x) * areas[name] for name, x in layers.items())
    counts = [layer.layout.num_blocks for layer in layers.values()]
    owners = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
    costs = torch.tensor(list(areas.values()), device="cpu")[owners]
    rows = torch.cat([layer.layout.block_indices()[1] for layer in layers.values()])
    order = _weights.rank(
        torch.cat([magnitudes(layer) for layer in layers.values()]) / costs,
        rows * len(layers) + owners,
        None if scores is None else torch.cat([scores[name] for name in layers]) / costs,
    )
    order = _weights.one_of_each_first(order, owners)
    count = int((costs[order].cumsum(0) - costs[order] < _weights.count(budget, 1)).sum())
    if budget:  # as in `by_layer`, any positive density rounds up to a block for each layer
        count = max(count, sum(map(bool, counts)))
    kept = _weights.mask_of(order[:count], len(order)).split(counts)
    return {name: own for name, own in zip(layers, kept) if not own.all()}


def keep_blocks(layers: Layers, optimizer: Optimizer | None, kept: Mapping[str, Tensor]) -> bool:
    """Applies `kept`, a bool `[blocks]` for each layer that changes. Returns whether any does."""
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    for name, own in kept.items():
        _rearrange(name, layers[name], optimizer, own, grown=none)
    return bool(kept)


def regrow(
    name: str, layer: Any, optimizer: Optimizer | None, gradient: Tensor, fraction: float
) -> bool:
    """Swaps the weakest `fraction` of the blocks for the absent ones of largest `gradient`.

    `gradient` is dense, `[out, in]`. Nothing grows if it overflowed, as under loss scaling.
    Returns whether the layout changed.
    """
    layout, stored = layer.layout, positions(layer.layout)
    scores = _weights.norms(_weights.split(gradient, layout.block)).cpu()
    rows = torch.arange(len(scores), device="cpu").repeat_interleave(scores.shape[1])
    scores = scores.flatten() if scores.isfinite().all() else scores.new_zeros(len(rows))
    scores[stored] = 0
    absent = _weights.descending(scores)[: int(scores.count_nonzero())]
    staying = len(stored) - min(round(fraction * len(stored)), len(absent))
    present = stored[_weights.rank(magnitudes(layer), rows[stored])]
    order = torch.cat([present[:staying], absent, present[staying:]])
    if staying < len(stored):
        order = _weights.one_of_each_first(order, rows)
    chosen = order[: len(stored)]
    grown = chosen[~torch.isin(chosen, stored)].sort().values
    if len(grown):
        _rearrange(name, layer, optimizer, torch.isin(stored, chosen), grown)
    return len(grown) > 0


def _rearrange(
    name: str, layer: BlockSparseLinear, optimizer: Optimizer | None, kept: Tensor, grown: Tensor
) -> None:
    """Keeps the blocks where `kept`, bool `[blocks]`, is True, and adds the `grown` ones as zeros.

    `grown` is int64 `[new blocks]`, and holds their `positions`.
    """
    weight, layout = layer.weight, _with_blocks(layer.layout, kept, grown)
    # The kept blocks come in the same order in both layouts.
    sources, targets = kept.nonzero()[:, 0], (~torch.isin(positions(layout), grown)).nonzero()[:, 0]

    def follow(values: Tensor, initial: float = 0) -> Tensor:
        result = values.new_full((layout.num_blocks, *values.shape[1:]), initial)
        result[targets] = values.detach()[sources]
        return result

    values, grad = follow(weight), None if weight.grad is None else follow(weight.grad)
    assignments = _optimizer_state.rearranged(optimizer, weight, name, follow)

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
