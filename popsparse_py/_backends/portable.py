"""Plain torch, for any device. It uses only ops that PopTorch lowers; autograd does the rest."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _arrays
from .._checks import Pair
from .._index import BlockIndex
from . import blocks, stepwise
from .interface import AttentionOptions, accumulator

_GATHERED_AT_ONCE = 2**25  # elements; each block takes its own copy of a dense operand


def _passes(index: BlockIndex, batch: int, depth: int) -> list[slice]:
    step = max(1, _GATHERED_AT_ONCE // max(1, batch * depth * max(index.block)))
    return list(_arrays.slices(max(1, index.num_blocks), step))


class Portable:
    def matmul(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        if dense_first:
            product = self.matmul(values, index, dense.transpose(2, 3), not transpose, False)
            return product.transpose(2, 3).contiguous()
        outer, inner = (1, 0) if transpose else (0, 1)
        batch, groups, _, n = dense.shape
        wide = accumulator(dense.dtype)
        weights = blocks.fill_masked(values, index).to(wide)
        weights = weights.transpose(2, 3) if transpose else weights
        rows = blocks.split_rows(dense.to(wide), index.block[inner])
        source, target = blocks.lines(index, inner, dense), blocks.lines(index, outer, dense)
        total = rows.new_zeros(batch, groups * index.grid[outer], index.block[outer], n)
        for part in _passes(index, batch, n):
            products = weights[:, part] @ rows.index_select(1, source[part])
            total = blocks.sum_into(total, target[part], products)
        padded = total.reshape(batch, groups, index.grid[outer] * index.block[outer], n)
        return padded[:, :, : index.shape[outer]].to(dense.dtype).contiguous()

    def sampled(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        wide = accumulator(a.dtype)
        left = blocks.split_rows(a.to(wide), index.block[0])
        right = blocks.split_rows(b.to(wide).transpose(2, 3), index.block[1])
        rows, cols = blocks.lines(index, 0, a), blocks.lines(index, 1, a)
        parts = [
            left.index_select(1, rows[part]) @ right.index_select(1, cols[part]).transpose(2, 3)
            for part in _passes(index, len(a), a.shape[3])
        ]
        return blocks.fill_masked(torch.cat(parts, dim=1), index).to(a.dtype)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        scores = blocks.fill_masked(values.to(accumulator(values.dtype)), index, -float("inf"))
        rows = blocks.lines(index, 0, values)
        row_shape = (len(values), index.groups * index.grid[0], index.block[0], 1)
        # Starting from the lowest finite value spares an empty row the NaN of inf - inf.
        lowest = scores.new_full(row_shape, torch.finfo(scores.dtype).min)
        peaks = scores.detach().amax(dim=3, keepdim=True)
        peaks = lowest.scatter_reduce(1, rows.view(1, -1, 1, 1).expand(peaks.shape), peaks, "amax")
        weights = (scores - peaks.index_select(1, rows)).exp()
        sums = blocks.sum_into(scores.new_zeros(row_shape), rows, weights.sum(dim=3, keepdim=True))
        sums = sums.masked_fill(sums == 0, 1)
        return blocks.fill_masked(weights / sums.index_select(1, rows), index).to(values.dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> Tensor:
        return stepwise.attention(self, q, k, v, index, options, accumulator(q.dtype))

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        return max(1, min(64, q.shape[2])), max(1, min(64, k.shape[2]))


BACKEND = Portable()
