"""Checks and broadcasts the operands of the products into the backends' four dimensions."""

from __future__ import annotations

import math
from typing import Sequence

from torch import SymInt, Tensor

from .. import _backends
from .._compat import autocast, tracing
from .._compat.tracing import contiguous_if_symbolic, is_one
from .._utils import checks
from ..layout import Layout
from . import dispatch
from . import matmul as products


def leading_shape(names: str, first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(first), len(second))
    result = []
    for a, b in zip(_padded(first, rank), _padded(second, rank)):
        if is_one(a) or is_one(b):
            result.append(b if is_one(a) else a)
        elif a == b or a == 1 or b == 1:
            result.append(a if a == b or b == 1 else b)
        else:
            raise ValueError(
                f"the leading dimensions of {names} must broadcast, "
                f"got {tuple(first)} and {tuple(second)}"
            )
    return tuple(result)


def _padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def check_values(values: Tensor, layout: Layout) -> None:
    """Checks the values' shape. Pruning or loading resizes a weight in place, so every use must."""
    if tuple(values.shape)[-3:] != (layout.num_blocks, *layout.block):  # a Size is slow to slice
        raise ValueError(
            f"values must be [..., {layout.num_blocks}, {layout.block[0]}, {layout.block[1]}] "
            f"for this layout, got shape {tuple(values.shape)}"
        )


def batch_shape(name: str, dense: Tensor, layout: Layout) -> tuple[int, ...]:
    """The dimensions of a dense operand that come before its groups and its matrix."""
    if not layout.grouped:
        return tuple(dense.shape[:-2])
    if dense.dim() > 2 and dense.shape[-3] not in (1, layout.groups):
        raise ValueError(
            f"dimension -3 of {name} must be 1 or the layout's {layout.groups} groups, "
            f"got shape {tuple(dense.shape)}"
        )
    return tuple(dense.shape[:-3])


def _stack(dense: Tensor, batch: tuple[int, ...], layout: Layout) -> Tensor:
    """Broadcasts `dense` to `batch`, and flattens it to `[batch, groups, rows, columns]`."""
    matrix = dense.shape[-2:]
    groups = (layout.groups,) if layout.grouped else ()
    return dense.expand(*batch, *groups, *matrix).reshape(math.prod(batch), layout.groups, *matrix)


def _takes_plain_matrices(like: Tensor) -> bool:
    """The CPU kernels need no batch or groups. Adding those takes a third of a tiny call."""
    return not tracing.is_compiling() and _backends.name_for(like) == "cpu"


def spmm(
    values: Tensor, dense: Tensor, layout: Layout, transpose: bool, dense_first: bool
) -> Tensor:
    """`values` is `[..., blocks, height, width]`; `dense` is a vector or `[..., rows, columns]`."""
    check_values(values, layout)
    checks.tensor("the dense operand", dense)
    if autocast.is_on_anywhere():
        values, dense = autocast.cast(values, dense)
    checks.floating("the sparse operand", values)
    checks.alike("the dense operand", dense, "the sparse one", values)
    rows, cols = layout.shape[::-1] if transpose else layout.shape
    shape = dense.shape
    rank, inner = len(shape), rows if dense_first else cols
    if rank == 0 or shape[-1 if dense_first or rank == 1 else -2] != inner:
        left, right = (tuple(shape), (rows, cols)) if dense_first else ((rows, cols), tuple(shape))
        raise ValueError(f"cannot multiply shapes {left} and {right}: the inner sizes differ")
    outer_axis = -2 if dense_first else -1
    dense = dense.unsqueeze(outer_axis) if rank == 1 else dense

    if values.dim() > 3 or layout.grouped or (rank > 2 and not dense_first):
        out = _batched_matmul(values, dense, layout, transpose, dense_first)
    # From here on there is one matrix, as in a linear layer: a dense batch is just more rows.
    elif not _takes_plain_matrices(dense):
        leading = dense.shape[:-1]
        stacked = dense.reshape(1, 1, math.prod(leading), dense.shape[-1])
        out = products.spmm(values.unsqueeze(0), stacked, layout, transpose, dense_first)
        out = out.view(*leading, cols) if dense_first else out.view(rows, dense.shape[-1])
    elif dispatch.is_one_matrix(shape) and not dispatch.needs_grad(values, dense):
        out = _backends.load("cpu").spmm(values, layout._index, dense, transpose, dense_first)
    elif rank > 2:
        out = products.spmm(values, dense.flatten(0, -2), layout, transpose, dense_first, "cpu")
        out = out.view(*tuple(shape)[:-1], cols)
    else:
        out = products.spmm(values, dense, layout, transpose, dense_first, "cpu")
    return out.squeeze(outer_axis) if rank == 1 else out


def _batched_matmul(
    values: Tensor, dense: Tensor, layout: Layout, transpose: bool, dense_first: bool
) -> Tensor:
    """`spmm` for a `dense` of two dimensions or more, whose leading ones broadcast."""
    own_batch = batch_shape("the dense operand", dense, layout)
    batch = leading_shape("the sparse and dense operands", values.shape[:-3], own_batch)
    count, blocks = math.prod(batch), values.shape[-3:]
    stacked = _stack(dense, batch, layout)
    if math.prod(values.shape[:-3]) == 1 and (isinstance(count, SymInt) or count > 1):
        # Fold the batch into the dense operand's outer dimension, so that the values' gradient
        # is computed once and not for each batch element. A dynamic batch is always folded.
        outer = 2 if dense_first else 3
        folded = contiguous_if_symbolic(stacked.movedim(0, outer - 1)).flatten(outer - 1, outer)
        out = products.spmm(
            values.reshape(1, *blocks), folded[None], layout, transpose, dense_first
        )
        out = out[0].unflatten(outer - 1, (count, stacked.shape[outer]))
        out = contiguous_if_symbolic(out.movedim(outer - 1, 0)).contiguous()
    else:
        values = values.expand(*batch, *blocks).reshape(count, *blocks)
        out = products.spmm(values, stacked, layout, transpose, dense_first)
    return out.reshape(*batch, *out.shape[1 if layout.grouped else 2 :])


def sddmm(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    """The values, `[..., blocks, height, width]`, of `[..., rows, K]` times `[..., K, columns]`."""
    checks.tensor("a", a)
    checks.tensor("b", b)
    if autocast.is_on_anywhere():
        a, b = autocast.cast(a, b)
    checks.floating("a", a)
    checks.alike("b", b, "a", a)
    rows, cols = layout.shape
    if min(a.dim(), b.dim()) < 2 or (a.shape[-2], *b.shape[-2:]) != (rows, a.shape[-1], cols):
        raise ValueError(
            f"a and b must be [..., {rows}, K] and [..., K, {cols}] for this layout, "
            f"got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if a.dim() == b.dim() == 2 and not layout.grouped and _takes_plain_matrices(a):
        return products.sddmm(a, b, layout, "cpu")
    batch = leading_shape("a and b", batch_shape("a", a, layout), batch_shape("b", b, layout))
    values = products.sddmm(_stack(a, batch, layout), _stack(b, batch, layout), layout)
    return values.reshape(*batch, *values.shape[1:])
