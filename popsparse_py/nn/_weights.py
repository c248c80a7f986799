"""Splits a weight matrix into blocks, and ranks them for pruning."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._layout.arithmetic import Pair
from .._layout.index import Geometry
from ..layout import Layout


def grid(shape: Sequence[int], block: Pair) -> Pair:
    """The numbers of block rows and columns. Raises for a block size past the limits."""
    geometry = Geometry((shape[0], shape[1]), block)
    geometry.check()
    return geometry.grid


def count(density: float, blocks: int) -> int:
    """`ceil(density * blocks)`, tolerant of rounding: in floats, 0.07 * 100 is above 7."""
    return math.ceil(density * blocks * (1 - 1e-12))


def split(matrix: Tensor, block: Pair) -> Tensor:
    """`[M, N]` as `[block rows, block columns, height, width]`, padded with zeros."""
    (height, width), (rows, cols) = block, grid(matrix.shape, block)
    padding = (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height)
    padded = functional.pad(matrix, padding) if any(padding) else matrix
    return padded.reshape(rows, height, cols, width).transpose(1, 2)


def stored(matrix: Tensor, layout: Layout) -> Tensor:
    """A copy of the blocks of `matrix` that `layout` stores."""
    _, rows, cols = layout.block_indices()
    return split(matrix.detach(), layout.block)[rows, cols].contiguous()


def norms(blocks: Tensor) -> Tensor:
    """The Frobenius norm of each of `[..., height, width]`, in float32 at least."""
    dtype = torch.promote_types(blocks.dtype, torch.float32)
    return torch.linalg.vector_norm(blocks, dim=(-2, -1), dtype=dtype)


def descending(scores: Tensor) -> Tensor:
    """Indices from the largest score to the smallest. Ties go to the first, on every device."""
    return scores.argsort(descending=True, stable=True)


def one_of_each_first(order: Tensor, groups: Tensor) -> Tensor:
    """`order`, with the first member of each group moved to the front. `groups` is by index."""
    if not len(order):
        return order
    groups, positions = groups[order], torch.arange(len(order), device=order.device)
    firsts = positions.new_full((int(groups.max()) + 1,), len(order))
    is_first = firsts.scatter_reduce_(0, groups, positions, "amin")[groups] == positions
    return torch.cat([order[is_first], order[~is_first]])


def rank(magnitudes: Tensor, rows: Tensor, scores: Tensor | None = None) -> Tensor:
    """Indices of blocks, from the first to keep to the first to drop. Every argument is `[blocks]`.

    The best block of each block row comes before all others, because the outputs of an empty row
    do not depend on the input. `scores` decide if they are given, and `magnitudes` break ties.
    """
    order = descending(magnitudes)
    if scores is not None:
        return one_of_each_first(order[descending(scores[order])], rows)
    # A row of zeros must not displace a non-zero block, or a model pruned elsewhere would change.
    order = one_of_each_first(order, rows)
    is_zero = magnitudes[order] == 0
    return torch.cat([order[~is_zero], order[is_zero]])


def mask_of(indices: Tensor, size: int) -> Tensor:
    """Bool `[size]`, True at `indices`."""
    return indices.new_zeros(size, dtype=torch.bool).index_fill_(0, indices, True)


def kept_elements(matrix: Tensor, block: Pair, density: float | None) -> Tensor:
    """Bool `[M, N]`: the blocks that `rank` puts first or, with no density, the non-zero ones."""
    blocks = split(matrix, block)
    if density is None:
        kept = blocks.any(-1).any(-1)
    else:
        shape, size = blocks.shape[:2], blocks.shape[:2].numel()
        block_rows = torch.arange(shape[0], device=matrix.device).repeat_interleave(shape[1])
        order = rank(norms(blocks).flatten(), block_rows)
        kept = mask_of(order[: count(density, size)], size).view(shape)
    rows, cols = (torch.arange(n, device=kept.device) // b for n, b in zip(matrix.shape, block))
    return kept[:, cols][rows]
