"""Allocates the results of SpMM, SDDMM and softmax, and launches their kernels."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._layout.index import BlockIndex
from . import tables, tuning
from .arguments import Walk, matrices
from .kernels import matmul_softmax as kernels
from .launch import launch


def _launch_on_lines(
    kernel: Any, config: tuning.KernelConfig, count: int, walk: Walk, *operands: Tensor
) -> None:
    """Runs a kernel on every line of `count` matrices."""
    lines, arguments = count * walk.lines, (*map(matrices, operands), walk)
    launch(kernel, config, operands[0].device, lambda t: lines * (t.height // t.rows), *arguments)


def _launch_on_values(
    kernel: Any, config: tuning.KernelConfig, index: BlockIndex, out: Tensor, *arguments: Any
) -> None:
    """Runs a kernel on every window of the sparse values `out`."""
    last = index.num_blocks, tables.walk(index, out.device)
    launch(
        kernel, config, out.device, lambda t: out.numel() // (t.rows * t.step), *arguments, *last
    )


def _cleared(values: Tensor, index: BlockIndex) -> Tensor:
    """Copies the values with zeros in masked slots; only once if the batch shares them."""
    if not len(index.tiles):
        return values
    distinct = values if values.stride(0) else values[:1]
    out, config = values.new_empty(distinct.shape), tuning.elementwise(index.block)
    _launch_on_values(kernels.clear, config, index, out, matrices(distinct), matrices(out))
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
    operands = values.mT if by_columns else values, dense, out.mT if dense_first else out
    panels = batch * groups * -(-columns // config.tiling.dim)
    walk = tables.walk(index, dense.device, by_columns)
    _launch_on_lines(kernels.spmm, config, panels, walk, *operands)
    return out


def sddmm(a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
    out = a.new_empty((len(a), index.num_blocks, *index.block))
    config = tuning.sddmm(index.block, tuning.precision_of(a.dtype), a.shape[3])
    rows = tables.stacked_rows(index, a.device)
    _launch_on_values(kernels.sddmm, config, index, out, *map(matrices, (a, b, out)), rows)
    return out


def softmax(values: Tensor, index: BlockIndex, grad: Tensor | None = None) -> Tensor:
    """With `grad`, the backward pass: `values` are then the probabilities."""
    out = values.new_empty(values.shape)
    kernel = kernels.softmax if grad is None else kernels.softmax_grad
    operands = (values, out) if grad is None else (values, grad, out)
    config, walk = tuning.elementwise(index.block), tables.walk(index, out.device)
    _launch_on_lines(kernel, config, len(out) * index.groups, walk, *operands)
    return out


def softmax_grad(probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
    return softmax(probabilities, index, grad)
