"""Everything that the public operations ask of a layout's contents or of a back end.

Operands arrive checked, and shaped as `_backends/interface.py` says.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
from torch import Tensor

from . import _backends, _compat, _lowering
from ._backends import blocks
from ._backends.interface import AttentionOptions
from ._checks import Pair
from ._compile.switch import traced_as
from .layout import Layout
from .patterns import Pattern


def takes_plain_matrices(like: Tensor) -> bool:
    """Whether `matmul` and `sampled` accept operands with no batch and no groups.

    The views that add and remove those dimensions are a third of a small call's time.
    """
    return not _compat.is_compiling() and _backends.name_for(like) == "cpu"


@traced_as("matmul")
def matmul(
    values: Tensor, layout: Layout, dense: Tensor, transpose: bool, dense_first: bool
) -> Tensor:
    return _backends.select(dense).matmul(values, layout._index, dense, transpose, dense_first)


@traced_as("sampled")
def sampled(a: Tensor, b: Tensor, layout: Layout) -> Tensor:
    return _backends.select(a).sampled(a, b, layout._index)


@traced_as("softmax")
def softmax(values: Tensor, layout: Layout) -> Tensor:
    return _backends.select(values).softmax(values, layout._index)


@traced_as("attention")
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern],
    offset: Pair,
    options: AttentionOptions,
) -> Tensor:
    backend = _backends.select(q)
    if isinstance(mask, Layout):
        index = mask._index
    else:
        shape = q.shape[2], k.shape[2]
        index = _lowering.lower_cached(mask, shape, backend.pattern_block(q, k), offset)
    return backend.attention(q, k, v, index, options)


@traced_as("clear")
def clear(values: Tensor, layout: Layout) -> Tensor:
    """With zeros in the slots outside the mask."""
    return blocks.fill_masked(values, layout._index)


@traced_as("from_dense")
def from_dense(dense: Tensor, layout: Layout) -> Tensor:
    """`dense` may have one group for all."""
    return clear(
        blocks.gather(dense, layout._index).expand(-1, -1, *layout.block), layout
    ).contiguous()


@traced_as("to_dense")
def to_dense(values: Tensor, layout: Layout) -> Tensor:
    return blocks.scatter(values, layout._index)


@traced_as("column_order")
def column_order(layout: Layout, like: Tensor) -> Tensor:
    """Where each block of the transposed layout is stored."""
    return blocks.table(
        layout._index,
        "column order",
        lambda index: index.transposition.order.astype(np.int64),
        like,
    )
