"""Chooses which blocks of live layers to keep or grow. `_prune.py` applies the choice."""

from __future__ import annotations

import math
from typing import Mapping

import torch
from torch import Tensor

from ..layout import Layout
from ..nn import BlockSparseLinear, _weights
from ..tensor import BlockSparseTensor

Layers = Mapping[str, BlockSparseLinear]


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


def swap(layer: BlockSparseLinear, gradient: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """RigL's choice: the blocks to keep, as bool `[blocks]`, and the `positions` of those to grow.

    `gradient` is dense, `[out, in]`. Nothing grows if it overflowed, as under loss scaling.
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
    return torch.isin(stored, chosen), chosen[~torch.isin(chosen, stored)].sort().values
