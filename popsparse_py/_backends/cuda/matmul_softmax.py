"""Allocates the results of SpMM, SDDMM and softmax, and launches their kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._layout.index import BlockIndex
from . import tables, tuning
from .arguments import Matrices, Walk, matrices
from .kernels import matmul_softmax as kernels
from .launch import launch


def _launch_on_lines(
    kernel: Any, config: tuning.KernelConfig, count: int, walk: Walk, *operands: Matrices
) -> None:
    """Runs a kernel on every line of `count` matrices."""
    lines, device = count * walk.lines, operands[0].data.device
    launch(kernel, config, device, lambda t: lines * (t.height // t.rows), *operands, walk)


def _softmax(kernel: Any, index: BlockIndex, *operands: Tensor) -> Tensor:
    out = operands[0].new_empty(operands[0].shape)
    config, walk = tuning.elementwise(index.block), tables.walk(index, out.device)
    _launch_on_lines(
        kernel, config, len(out) * index.groups, walk, *map(matrices, (*operands, out))
    )
    return out


def _cleared(values: Tensor, index: BlockIndex) -> Tensor:
    """Copies the values with zeros in masked slots; only once if the batch shares them."""
    if not len(index.tiles):
        return values
    distinct = values if values.stride(0) else values[:1]
    out = values.new_empty(distinct.shape)
    launch(
        kernels.clear,
        tuning.elementwise(index.block),
        out.device,
        lambda tiling: out.numel() // (tiling.rows * tiling.step),
        *map(matrices, (distinct, out)),
        index.num_blocks,
        tables.walk(index, out.device),
    )
    return out.expand(values.shape)


def spmm(
    values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
) -> Tensor:
    # `dense @ S` is the transpose of `S.mT @ dense.mT`, and a transpose is a matter of strides.
    by_columns = transpose != dense_first
    values, dense = _cleared(values, index), dense.mT if dense_first else dense
    batch, groups, _, columns = dense.shape
    shape = index.outer_size(transpose, dense_first), columns
    out = dense.new_empty((batch, groups, *(shape[::-1] if dense_first else shape)))
    block = index.block[::-1] if by_columns else index.block
    config = tuning.spmm(block, tuning.precision_of(dense.dtype), columns)
    _launch_on_lines(
        kernels.spmm,
        config,
        batch * groups * -(-columns // config.tiling.depth),
        tables.walk(index, dense.device, by_columns),
        matrices(values.mT if by_columns else values),
        matrices(dense),
        matrices(out.mT if dense_first else out),
    )
    return out


def sddmm(a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
    out = a.new_empty((len(a), index.num_blocks, *index.block))
    launch(
        kernels.sddmm,
        tuning.sddmm(index.block, tuning.precision_of(a.dtype), a.shape[3]),
        out.device,
        lambda tiling: out.numel() // (tiling.rows * tiling.step),
        *map(matrices, (a, b, out)),
        tables.stacked_rows(index, a.device),
        index.num_blocks,
        tables.walk(index, a.device),
    )
    return out


def softmax(values: Tensor, index: BlockIndex) -> Tensor:
    return _softmax(kernels.softmax, index, values)


def softmax_grad(probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
    return _softmax(kernels.softmax_grad, index, probabilities, grad)
