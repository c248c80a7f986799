"""Checks and broadcasts the operands of the products into the back ends' four dimensions."""

from __future__ import annotations

import math
from typing import Sequence

from torch import Tensor

from . import _checks, _dispatch
from .layout import Layout


def _broadcast(names: str, first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(first), len(second))
    result = []
    for a, b in zip(_padded(first, rank), _padded(second, rank)):
        if a != b and a != 1 and b != 1:
            raise ValueError(
                f"the leading dimensions of {names} must broadcast, "
                f"got {tuple(first)} and {tuple(second)}"
            )
        result.append(b if a == 1 else a)
    return tuple(result)


def _padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _batch_shape(name: str, dense: Tensor, layout: Layout) -> tuple[int, ...]:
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
    matrix = dense.shape[-2:]
    groups = (layout.groups,) if layout.grouped else ()
    return dense.expand(*batch, *groups, *matrix).reshape(math.prod(batch), layout.groups, *matrix)


def matmul(
    values: Tensor, dense: Tensor, layout: Layout, transpose: bool, dense_first: bool
) -> Tensor:
    _checks.floating("the sparse operand", values)
    _checks.alike("the dense operand", dense, "the sparse one", values)
    shape, rank = dense.shape, dense.dim()
    inner = layout.shape[transpose == dense_first]
    if rank == 0 or shape[-1 if dense_first or rank == 1 else -2] != inner:
        matrix = layout.shape[::-1] if transpose else layout.shape
        left, right = (tuple(shape), matrix) if dense_first else (matrix, tuple(shape))
        raise ValueError(f"cannot multiply shapes {left} and {right}: the inner sizes differ")
    if rank == 1:
        axis = -2 if dense_first else -1
        return matmul(values, dense.unsqueeze(axis), layout, transpose, dense_first).squeeze(axis)

    if values.dim() == 3 and not layout.grouped and (dense_first or rank == 2):
        if rank == 2 and _dispatch.takes_plain_matrices(dense):
            return _dispatch.matmul(values, layout, dense, transpose, dense_first)
        # One matrix, as in a linear layer: the dense side's batch is just more rows.
        stacked = dense.reshape(1, 1, math.prod(shape[:-1]), shape[-1])
        out = _dispatch.matmul(values.unsqueeze(0), layout, stacked, transpose, dense_first)
        _, _, rows, cols = out.shape
        return out.view(*shape[:-1], cols) if dense_first else out.view(rows, cols)

    own_batch = _batch_shape("the dense operand", dense, layout)
    batch = _broadcast("the sparse and dense operands", values.shape[:-3], own_batch)
    count, blocks = math.prod(batch), values.shape[-3:]
    stacked = _stack(dense, batch, layout)
    if math.prod(values.shape[:-3]) == 1 and count > 1:
        # Folding the batch into the free dimension keeps the values' gradient from being
        # made once for each sample.
        axis = 2 if dense_first else 3
        free = stacked.shape[axis]
        folded = stacked.movedim(0, axis - 1).flatten(axis - 1, axis)[None]
        out = _dispatch.matmul(values.reshape(1, *blocks), layout, folded, transpose, dense_first)
        out = out[0].unflatten(axis - 1, (count, free)).movedim(axis - 1, 0).contiguous()
    else:
        values = values.expand(*batch, *blocks).reshape(count, *blocks)
        out = _dispatch.matmul(values, layout, stacked, transpose, dense_first)
    return out.reshape(*batch, *out.shape[1 if layout.grouped else 2 :])


def sampled(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    _checks.floating("a", a)
    _checks.alike("b", b, "a", a)
    rows, cols = layout.shape
    if min(a.dim(), b.dim()) < 2 or (a.shape[-2], *b.shape[-2:]) != (rows, a.shape[-1], cols):
        raise ValueError(
            f"a and b must be [..., {rows}, K] and [..., K, {cols}] for this layout, "
            f"got shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )
    if a.dim() == b.dim() == 2 and not layout.grouped and _dispatch.takes_plain_matrices(a):
        return _dispatch.sampled(a, b, layout)
    batch = _broadcast("a and b", _batch_shape("a", a, layout), _batch_shape("b", b, layout))
    a, b = _stack(a, batch, layout), _stack(b, batch, layout)
    values = _dispatch.sampled(a, b, layout)
    return values.reshape(*batch, *values.shape[1:])
