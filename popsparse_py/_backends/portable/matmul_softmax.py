"""SpMM, SDDMM, softmax and the int8 product, as gathers, batched products and sums."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from ..._compat import autocast, tracing
from ..._compat.tracing import contiguous_if_symbolic
from ..._layout import arithmetic
from ..._layout.arithmetic import Pair
from ..._layout.index import BlockIndex
from ..interface import INT8_LARGEST, acc_dtype
from . import blocks, non_finite, rotation
from .blocks import COLUMNS, ROWS

_CHUNK_ELEMENTS = 2**25  # each block takes its own copy of a dense operand
_ASSUMED_VECTORS = 2**10
_EXACT_WIDTH = 2**10  # float32 holds the sum of so many products of int8 exactly
_ROUNDER = 1.5 * 2**23  # near this, float32 has only whole numbers


def _chunks(index: BlockIndex, vectors: int) -> list[slice]:
    """The chunks of blocks, if each block multiplies this many vectors of a dense operand."""
    if isinstance(vectors, torch.SymInt):  # an exported program has the same chunks at every size
        vectors = _ASSUMED_VECTORS
    step = max(1, _CHUNK_ELEMENTS // max(1, vectors * max(index.block)))
    return list(arithmetic.slices(max(1, index.num_blocks), step))


def _exponentials(values: Tensor, index: BlockIndex) -> tuple[Tensor, Tensor, Tensor]:
    """`exp(value - its row's maximum)`, and each row's maximum and sum of those.

    The last two are `[batch, groups * block rows, height, 1]`. The maxima have no gradient.
    """
    scores = blocks.fill_masked(values.to(acc_dtype(values.dtype)), index, -float("inf"))
    rows = blocks.lines(index, ROWS, values)
    row_shape = (values.shape[0], index.groups * index.grid[ROWS], index.block[ROWS], 1)
    # The lowest finite maximum avoids inf - inf in an empty row.
    lowest = scores.new_full(row_shape, torch.finfo(scores.dtype).min)
    maxima = scores.detach().amax(dim=3, keepdim=True)
    maxima = lowest.scatter_reduce(1, rows.view(1, -1, 1, 1).expand(maxima.shape), maxima, "amax")
    weights = (scores - maxima.index_select(1, rows)).exp()
    sums = blocks.sum_into(scores.new_zeros(row_shape), rows, weights.sum(dim=3, keepdim=True))
    return weights, maxima, sums


def logsumexp(values: Tensor, index: BlockIndex) -> Tensor:
    """Of each row's kept elements, as `[batch, groups, rows, 1]`; `-inf` for an empty row."""
    _, maxima, sums = _exponentials(values, index)
    is_empty = sums == 0
    result = (maxima + sums.masked_fill(is_empty, 1).log()).masked_fill(is_empty, -float("inf"))
    return blocks.join_rows(result, index.groups, index.shape[ROWS])


class Portable:
    """The products also take plain matrices, with values that have no batch."""

    fill_masked = staticmethod(blocks.fill_masked)

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        if dense.dim() == 2:
            return self.spmm(values[None], index, dense[None, None], transpose, dense_first)[0, 0]
        multiply = functools.partial(self._spmm_of_whole_blocks, index, transpose, dense_first)
        out = multiply(values, dense)
        if not len(index.tiles) or not non_finite.can_branch(out) or non_finite.is_finite(out):
            return out
        # A masked slot is a zero, which lets a NaN or an infinity of `dense` through.
        is_bad = ~dense.isfinite()
        reached = multiply(torch.ones_like(values), is_bad.to(dense.dtype)) > 0
        return torch.where(reached, out, multiply(values, dense.masked_fill(is_bad, 0)))

    def _spmm_of_whole_blocks(
        self, index: BlockIndex, transpose: bool, dense_first: bool, values: Tensor, dense: Tensor
    ) -> Tensor:
        if dense_first:  # `dense @ S` is the transpose of `S.mT @ dense.mT`
            dense, transpose = dense.transpose(2, 3), not transpose
        outer, inner = (COLUMNS, ROWS) if transpose else (ROWS, COLUMNS)
        batch, groups, _, n = dense.shape
        dtype = acc_dtype(dense.dtype)
        weights = blocks.fill_masked(values, index).to(dtype)
        weights = weights.transpose(2, 3) if transpose else weights
        rows = blocks.split_rows(contiguous_if_symbolic(dense.to(dtype)), index.block[inner])
        source, target = blocks.lines(index, inner, dense), blocks.lines(index, outer, dense)
        total = rows.new_zeros(batch, groups * index.grid[outer], index.block[outer], n)
        with autocast.off(dense):
            for part in _chunks(index, batch * n):
                # Not a slice, which `is_grads_batched` refuses when it is the whole.
                own = weights.narrow(1, part.start, len(source[part]))
                products = own @ rows.index_select(1, source[part])
                total = blocks.sum_into(total, target[part], products)
        out = blocks.join_rows(total, groups, index.shape[outer]).to(dense.dtype)
        return contiguous_if_symbolic(out.transpose(2, 3) if dense_first else out).contiguous()

    def quantized_linear(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None, index: BlockIndex, input: Tensor
    ) -> Tensor:
        # Not every device multiplies integer matrices, so a block's own sums are taken in floats.
        exact = torch.float32 if index.block[COLUMNS] <= _EXACT_WIDTH else torch.float64
        summed = _sum_dtype(index)
        integers, row_scales = quantized_rows(rotation.rotate(input.float(), index.rotation))
        columns = contiguous_if_symbolic(integers.to(exact).transpose(0, 1))[None, None]
        columns, n = blocks.split_rows(columns, index.block[COLUMNS]), input.shape[0]
        source, target = blocks.lines(index, COLUMNS, input), blocks.lines(index, ROWS, input)
        total = columns.new_zeros(1, index.grid[ROWS], index.block[ROWS], n, dtype=summed)
        with autocast.off(input):
            for part in _chunks(index, n):
                products = weight[None, part].to(exact) @ columns.index_select(1, source[part])
                total = blocks.sum_into(total, target[part], products.to(summed))
        sums = blocks.join_rows(total, 1, index.shape[ROWS])[0, 0]
        out = contiguous_if_symbolic(sums.transpose(0, 1)).float() * scale * row_scales
        if bias is not None:
            out = out + bias.float()
        return out.to(input.dtype).contiguous()

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        if a.dim() == 2:
            return self.sddmm(a[None, None], b[None, None], index)[0]
        dtype = acc_dtype(a.dtype)
        left = blocks.split_rows(a.to(dtype), index.block[ROWS])
        right = blocks.split_rows(b.to(dtype).transpose(2, 3), index.block[COLUMNS])
        rows, cols = blocks.lines(index, ROWS, a), blocks.lines(index, COLUMNS, a)
        with autocast.off(a):
            parts = [
                left.index_select(1, rows[part]) @ right.index_select(1, cols[part]).transpose(2, 3)
                for part in _chunks(index, a.shape[0] * a.shape[3])
            ]
        return blocks.fill_masked(torch.cat(parts, dim=1), index).to(a.dtype)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        weights, _, sums = _exponentials(values, index)
        sums = sums.masked_fill(sums == 0, 1).index_select(1, blocks.lines(index, ROWS, values))
        return blocks.fill_masked(weights / sums, index).to(values.dtype)

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        dtype, rows = acc_dtype(grad.dtype), blocks.lines(index, ROWS, grad)
        probabilities = probabilities.to(dtype)
        weighted = probabilities * blocks.fill_masked(grad.to(dtype), index)
        row_shape = (grad.shape[0], index.groups * index.grid[ROWS], index.block[ROWS], 1)
        means = blocks.sum_into(weighted.new_zeros(row_shape), rows, weighted.sum(3, keepdim=True))
        return (weighted - probabilities * means.index_select(1, rows)).to(grad.dtype)

    def supports_fused_attention(self, *_: object) -> bool:
        return False

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        # In an export the lengths may be symbols, though lowering has already fixed their values.
        return max(1, min(64, int(q.shape[2]))), max(1, min(64, int(k.shape[2])))


def _sum_dtype(index: BlockIndex) -> torch.dtype:
    """Holds a row's sum exactly. An exported program needs floats, for gradients to pass."""
    if not tracing.is_recorded():
        return torch.int32
    longest_row = int(np.diff(index.row_offsets).max(initial=0)) * index.block[COLUMNS]
    return torch.float32 if longest_row <= _EXACT_WIDTH else torch.float64


def quantized_rows(input: Tensor) -> tuple[Tensor, Tensor]:
    """`[rows, inputs]` as whole numbers in float32, and each row's scale: `[rows, 1]`.

    An exported program cannot refuse a backward pass, so there the gradient passes straight through
    the rounding. That is written without `detach`, which `run_decompositions` removes.
    """
    x, is_exported = input.float(), tracing.is_recorded()
    maxima = x.abs().amax(1, keepdim=True) if x.shape[1] else x.new_zeros(x.shape[0], 1)
    if is_exported:
        constant = (maxima * 2.0**60).round() * 2.0**-60  # no gradient; equal unless extreme
        maxima = torch.where(constant == maxima, constant, maxima)
        maxima = maxima.masked_fill(maxima == 0, 1)  # or a zero row's gradient would underflow
    # By a tensor, since CUDA would multiply by the rounded reciprocal of a number.
    scales = (maxima / x.new_full((), INT8_LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
    is_not_finite, integers = ~maxima.isfinite(), x * scales.reciprocal()
    integers = (integers + _ROUNDER) - _ROUNDER if is_exported else integers.round()
    return integers.masked_fill(is_not_finite, 0), scales.masked_fill(is_not_finite, blocks.nan(x))
