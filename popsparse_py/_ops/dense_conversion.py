"""Moves values between dense and block form, and clears their slots outside the mask.

These are plain torch ops on every backend, so only `torch.compile` needs the `Function`s.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from .. import _backends
from .._backends.ipu.ops import via_int32, zeros
from .._backends.portable import blocks
from .._compat import handles, tracing
from .._compat.custom_op import custom_op
from .._layout.index import BlockIndex
from ..layout import Layout
from . import dispatch


def clear(values: Tensor, layout: Layout, same_as: Layout | None = None) -> Tensor:
    """Zeroes the slots outside the mask, after checking that `same_as` equals `layout`."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(clear, values, layout, same_as)
    if tracing.is_compiling():
        other = None if same_as is None else same_as._handle
        sizes = [layout.num_blocks, *layout.block]
        return values.masked_fill(_hidden_operator(layout._handle, other, sizes, values.device), 0)
    if same_as is not None:
        require_equal(layout, same_as)
    if _is_empty_on_ipu(values):
        return values.new_zeros(values.shape)
    return via_int32(lambda x: _clear(x, layout._index), values)


def require_equal(left: Layout, right: Layout) -> None:
    if left != right:
        raise ValueError(
            f"sparse tensors must keep the same elements to be added, got {left} and {right}"
        )


def elementwise(operation: Callable[..., Tensor], values: Tensor, other: Any) -> Tensor:
    """`operation(values, other)`, where `other` is a scalar, or values that broadcast."""
    are_values = isinstance(other, Tensor) and other.dim() > 0
    if _is_empty_on_ipu(values) or (are_values and _is_empty_on_ipu(other)):
        shape = np.broadcast_shapes(values.shape, other.shape) if are_values else values.shape
        one = other.new_ones(1) if are_values else other
        return via_int32(operation, values.new_ones(1), one).new_zeros(shape)
    return via_int32(operation, values, other)


def sum_into_slots(terms: Tensor, slots: np.ndarray, count: int) -> Tensor:
    """`[..., entries]` as `[..., count]`, with each entry added to its slot."""
    shape = (*terms.shape[:-1], count)
    if _is_empty_on_ipu(terms):
        return terms.new_zeros(shape)
    targets = torch.from_numpy(slots).to(terms.device).expand(terms.shape)
    return via_int32(lambda x: x.new_zeros(shape).scatter_add_(-1, targets, x), terms)


def from_dense(dense: Tensor, layout: Layout) -> Tensor:
    """`[batch, groups or 1, rows, columns]` as `[batch, blocks, height, width]`."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(from_dense, dense, layout)
    return dispatch.runner(_FromDense, "portable", dense)(dense, layout)


def to_dense(values: Tensor, layout: Layout) -> Tensor:
    """`[batch, blocks, height, width]` as `[batch, groups, rows, columns]`."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(to_dense, values, layout)
    if _is_empty_on_ipu(values):
        return zeros((len(values), layout.groups, *layout.shape), [values])
    return dispatch.runner(_ToDense, "portable", values)(values, layout)


def in_column_order(values: Tensor, layout: Layout) -> Tensor:
    """`[..., blocks, height, width]` with its blocks in the order of the transposed layout's."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(in_column_order, values, layout)
    if _is_empty_on_ipu(values):
        return values.new_zeros(values.shape)
    if tracing.is_compiling():
        order = _column_order_operator(layout._handle, layout.num_blocks, values.device)
    else:
        order = blocks.table(layout._index, _column_order, _column_order, values)
    return via_int32(lambda x: x.index_select(-3, order), values)


class _FromDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, layout: Layout) -> Tensor:
        if ctx is not None:
            ctx.call = dispatch.for_backward(layout), dense.shape[1]
        if tracing.is_compiling():
            return _from_dense_operator(dense, layout._handle, dispatch.sizes_of(layout))
        return via_int32(lambda x: _gather(x, layout._index), dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout, groups = ctx.call
        dense = to_dense(grad, layout)
        return dense.sum(1, keepdim=True) if groups == 1 else dense, None


class _ToDense(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout) -> Tensor:
        if ctx is not None:
            ctx.layout = dispatch.for_backward(layout)
        if tracing.is_compiling():
            return _to_dense_operator(values, layout._handle, dispatch.sizes_of(layout))
        return via_int32(lambda x: _scatter(x, layout._index), values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return from_dense(grad, ctx.layout), None


def _is_empty_on_ipu(values: Tensor) -> bool:
    """No IPU op may get an empty tensor: PopTorch fails on some, and PopART misreads others."""
    return tracing.running_on_ipu() and not values.numel()


def _clear(values: Tensor, index: BlockIndex) -> Tensor:
    return _backends.load("ipu" if _backends.ipu_chosen() else "portable").fill_masked(
        values, index
    )


def _gather(dense: Tensor, index: BlockIndex) -> Tensor:
    return _clear(blocks.gather(dense, index).expand(-1, -1, *index.block), index).contiguous()


def _scatter(values: Tensor, index: BlockIndex) -> Tensor:
    return blocks.scatter(_clear(values, index), index)


def _column_order(index: BlockIndex) -> np.ndarray:
    return index.transposition.order.astype(np.int64)


@custom_op(
    lambda layout, same_as, sizes, device: layout.new_empty(sizes, dtype=bool, device=device)
)
def _hidden_operator(
    layout: Tensor, same_as: Tensor | None, sizes: list[int], device: torch.device
) -> Tensor:
    """Bool `[blocks, height, width]`: the slots outside the mask."""
    if same_as is not None:
        require_equal(Layout._of_handle(layout), Layout._of_handle(same_as))
    nowhere = torch.zeros(sizes, dtype=torch.bool, device=device)
    return blocks.fill_masked(nowhere, handles.resolve(layout), True)


@custom_op(lambda layout, count, device: layout.new_empty(count, device=device))
def _column_order_operator(layout: Tensor, count: int, device: torch.device) -> Tensor:
    return torch.from_numpy(_column_order(handles.resolve(layout))).to(device)


@custom_op(lambda dense, layout, sizes: dense.new_empty((dense.shape[0], *sizes[3:])))
def _from_dense_operator(dense: Tensor, layout: Tensor, sizes: list[int]) -> Tensor:
    return _gather(dense, handles.resolve(layout))


@custom_op(lambda values, layout, sizes: values.new_empty((values.shape[0], *sizes[:3])))
def _to_dense_operator(values: Tensor, layout: Tensor, sizes: list[int]) -> Tensor:
    return _scatter(values, handles.resolve(layout))
