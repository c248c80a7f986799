"""Chooses the blocks that stay, from their scores."""

from __future__ import annotations

import math
from typing import Mapping

import torch
from torch import Tensor

from ..nn import BlockSparseLinear, _weights
from ..tensor import BlockSparseTensor

Layers = Mapping[str, BlockSparseLinear]


def block_count(layer: BlockSparseLinear) -> int:
    """All the blocks of the layer's matrix, stored or not."""
    return math.prod(_weights.grid(layer.layout.shape, layer.layout.block))


@torch.no_grad()
def magnitudes(layer: BlockSparseLinear) -> Tensor:
    """The sum of the squares of each stored block, as float64 on the CPU."""
    masked = BlockSparseTensor(layer.weight, layer.layout) * 1  # slots outside the mask are zero
    return _weights.norms(masked.values).cpu().double().square()


def by_layer(
    layers: Layers,
    densities: Mapping[str, float],
    scores: Mapping[str, Tensor] | None = None,
    fewest: int = 0,
) -> dict[str, Tensor]:
    """Bool `[blocks]` for each layer that loses some. Magnitude ranks them, or breaks the ties."""
    kept = {}
    for name, layer in layers.items():
        count = max(_weights.count(densities[name], block_count(layer)), fewest)
        if count < layer.layout.num_blocks:
            order = _best_first(magnitudes(layer), None if scores is None else scores[name])
            kept[name] = order.argsort() < count
    return kept


def by_model(
    layers: Layers, densities: Mapping[str, float], scores: Mapping[str, Tensor] | None
) -> dict[str, Tensor]:
    """As `by_layer`, but the layers pool their allowances, and each is sure only of its best block.

    Blocks may differ in size, so the pool counts weights, and ranks by score per weight.
    """
    areas = {name: math.prod(layer.layout.block) for name, layer in layers.items()}
    pool = sum(densities[name] * block_count(layer) * areas[name] for name, layer in layers.items())
    counts = [layer.layout.num_blocks for layer in layers.values()]
    owners = torch.repeat_interleave(torch.tensor(counts, device="cpu"))
    costs = torch.tensor(list(areas.values()), device="cpu")[owners]

    def per_weight(values: Mapping[str, Tensor]) -> Tensor:
        return torch.cat([values[name] for name in layers]) / costs

    sizes = per_weight({name: magnitudes(layer) for name, layer in layers.items()})
    places = _best_first(sizes, None if scores is None else per_weight(scores)).argsort()
    for own in places.split(counts):
        if len(own):
            own[own.argmin()] = -1
    order = places.argsort(stable=True)
    spent_before = torch.empty_like(costs)
    spent_before[order] = costs[order].cumsum(0) - costs[order]
    kept = (spent_before < _weights.count(pool, 1)) | (places < 0)
    return {name: own for name, own in zip(layers, kept.split(counts)) if not own.all()}


def _best_first(sizes: Tensor, scores: Tensor | None) -> Tensor:
    order = sizes.argsort(descending=True, stable=True)
    return order if scores is None else order[scores[order].argsort(descending=True, stable=True)]
