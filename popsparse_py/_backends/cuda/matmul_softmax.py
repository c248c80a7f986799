"""Allocates the results of the products and of softmax, and launches their kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._layout.index import BlockIndex
from . import tables, tuning
from .arguments import Matrices, Walk, matrices
from .kernels import matmul_softmax
from .launch import launch


def _launch_on_lines(
    kernel: Any, plan: tuning.Plan, count: int, walk: Walk, *operands: Matrices
) -> None:
    """Runs a kernel on every line of `count` matrices."""
    lines, device = count * walk.lines, operands[0].data.device
    launch(kernel, plan, device, lambda t: lines * (t.height // t.rows), *operands, walk)


def _softmax(kernel: Any, index: BlockIndex, *operands: Tensor) -> Tensor:
    out = operands[0].new_empty(operands[0].shape)
    plan, walk = tuning.elementwise(index.block), tables.walk(index, out.device)
    _launch_on_lines(kernel, plan, len(out) * index.groups, walk, *map(matrices, (*operands, out)))
    return out


def _cleared(values: Tensor, index: BlockIndex) -> Tensor:
    """With zeros in the masked slots. Values that the batch shares are copied once."""
    if not len(index.tiles):
        return values
    distinct = values if values.stride(0) else values[:1]
    out = values.new_empty(distinct.shape)
    launch(
        matmul_softmax.clear,
        tuning.elementwise(index.block),
        out.device,
        lambda tiling: out.numel() // (tiling.rows * tiling.step),
        *map(matrices, (distinct, out)),
        index.num_blocks,
        tables.walk(index, out.device),
    )
    return out.expand(values.shape)


class TritonSteps:
    """For blocks whose sides are multiples of 16."""

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        # `dense @ S` is the transpose of `S.mT @ dense.mT`, and a transpose is a matter of strides.
        by_columns = transpose != dense_first
        values, dense = _cleared(values, index), dense.mT if dense_first else dense
        batch, groups, _, columns = dense.shape
        shape = index.outer_size(transpose, dense_first), columns
        out = dense.new_empty((batch, groups, *(shape[::-1] if dense_first else shape)))
        block = index.block[::-1] if by_columns else index.block
        plan = tuning.spmm(block, tuning.numbers(dense.dtype), columns)
        _launch_on_lines(
            matmul_softmax.spmm,
            plan,
            batch * groups * -(-columns // plan.tiling.depth),
            tables.walk(index, dense.device, by_columns),
            matrices(values.mT if by_columns else values),
            matrices(dense),
            matrices(out.mT if dense_first else out),
        )
        return out

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        out = a.new_empty((len(a), index.num_blocks, *index.block))
        launch(
            matmul_softmax.sddmm,
            tuning.sddmm(index.block, tuning.numbers(a.dtype), a.shape[3]),
            out.device,
            lambda tiling: out.numel() // (tiling.rows * tiling.step),
            *map(matrices, (a, b, out)),
            tables.stacked_rows(index, a.device),
            index.num_blocks,
            tables.walk(index, a.device),
        )
        return out

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        return _softmax(matmul_softmax.softmax, index, values)

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        return _softmax(matmul_softmax.softmax_grad, index, probabilities, grad)
