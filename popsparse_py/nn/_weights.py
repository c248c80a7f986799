"""Ranks the blocks of a weight matrix."""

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
    """Block rows and columns. A block past the limits is refused, before it is padded for."""
    geometry = Geometry((shape[0], shape[1]), block)
    geometry.check()
    return geometry.grid


def count(density: float, blocks: int) -> int:
    """`ceil(density * blocks)`, but not misled by rounding: 0.07 * 100 is a hair above 7."""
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


def largest(scores: Tensor, number: int) -> Tensor:
    """Bool, True at the `number` largest scores. Ties go to the first, on every device."""
    order = scores.flatten().argsort(descending=True, stable=True)
    chosen = torch.zeros_like(order, dtype=torch.bool)
    chosen[order[:number]] = True
    return chosen.view(scores.shape)


def kept_elements(matrix: Tensor, block: Pair, density: float | None) -> Tensor:
    """Bool `[M, N]`: the blocks of largest norm or, with no density, those with a non-zero."""
    blocks = split(matrix, block)
    if density is None:
        kept = blocks.any(-1).any(-1)
    else:
        scores = norms(blocks)
        kept = largest(scores, count(density, scores.numel()))
    rows, cols = (torch.arange(n, device=kept.device) // b for n, b in zip(matrix.shape, block))
    return kept[:, cols][rows]
