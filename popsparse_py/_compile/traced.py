"""The functions of `_dispatch`, as the compiler traces them. None looks inside a layout."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from .._backends import gradients, name_for
from .._backends.interface import AttentionOptions
from .._checks import Pair
from ..layout import Layout
from ..patterns import Pattern
from . import autograd, ops, specs  # noqa: F401  (autograd registers the gradients)


def _sizes(layout: Layout) -> list[int]:
    return [layout.groups, *layout.shape, layout.num_blocks, *layout.block]


def _layout(handle: Tensor, like: Layout, shape: Pair, block: Pair) -> Layout:
    """A layout whose index exists only once the graph has run."""
    result = object.__new__(Layout)
    members = {"groups": like.groups, "grouped": like.grouped, "num_blocks": like.num_blocks}
    for name, value in dict(members, shape=shape, block=block, _handle=handle).items():
        object.__setattr__(result, name, value)
    return result


def matmul(
    values: Tensor, layout: Layout, dense: Tensor, transpose: bool, dense_first: bool
) -> Tensor:
    backend = name_for(dense)
    return ops.matmul(
        values, dense, layout._handle, _sizes(layout), backend, transpose, dense_first
    )


def sampled(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    return ops.sampled(a, b, layout._handle, _sizes(layout), name_for(a))


def softmax(values: Tensor, layout: Layout) -> Tensor:
    return ops.softmax(values, layout._handle, name_for(values))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern],
    offset: Pair,
    options: AttentionOptions,
) -> Tensor:
    backend = name_for(q)
    if isinstance(mask, Layout):
        layout = mask._handle
    else:
        layout = ops.lower(q.detach(), k.detach(), *specs.flatten(mask), *offset, backend)
    seed = gradients.dropout_seed(q, options)
    settings = options.scale, options.dropout_p, gradients.learns_bias(options), backend
    return ops.attention(q, k, v, layout, seed, *options[2:], *settings)[0]


def clear(values: Tensor, layout: Layout) -> Tensor:
    return values.masked_fill(ops.hidden_slots(layout._handle, _sizes(layout), values.device), 0)


def from_dense(dense: Tensor, layout: Layout) -> Tensor:
    return ops.from_dense(dense, layout._handle, _sizes(layout))


def to_dense(values: Tensor, layout: Layout) -> Tensor:
    return ops.to_dense(values, layout._handle, _sizes(layout))


def column_order(layout: Layout, like: Tensor) -> Tensor:
    return ops.column_order(layout._handle, _sizes(layout), like.device)


def transposed(layout: Layout) -> Layout:
    return _layout(ops.transposed(layout._handle), layout, layout.shape[::-1], layout.block[::-1])


def common(left: Layout, right: Layout) -> Layout:
    return _layout(ops.common(left._handle, right._handle), left, left.shape, left.block)
