"""The named tuples in which kernels take their arguments.

A kernel is compiled for the `Specialization` of each `Matrices`, the fields that are None, and its
`Tiling`: never for the value of a number. Any other tensor is contiguous, and has a fixed dtype.
Integers outside a `Matrices` have 32 bits.

A *line* is a block row, or a block column when going by keys. A *window* is the tile that a program
holds at once. A *team* is the query heads that share keys and a mask (GQA), and so a window. A
*part* is one split of a line's keys, as in flash decoding.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

VECTOR_BYTES = 16


@dataclasses.dataclass(frozen=True, eq=False)  # interned, so that it hashes by identity
class Specialization:
    dtype: torch.dtype
    unit_stride: str | None  # the name of a stride that is 1
    whole_vectors: tuple[str, ...]  # the fields that are multiples of `VECTOR_BYTES`
    is_long: bool  # whether its numbers need 64 bits


_specialization = functools.lru_cache(maxsize=None)(Specialization)


class Matrices(NamedTuple):
    """A `[batch, groups, rows, cols]` tensor. The groups of sparse values are their blocks.

    A batch or groups of 1 broadcast.
    """

    data: Any
    batch_stride: int
    group_stride: int
    row_stride: int
    col_stride: int
    rows: int
    cols: int
    spec: Specialization


@functools.lru_cache(maxsize=1024)
def _described(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_aligned: bool
) -> tuple[Any, ...]:
    """The fields of `Matrices` after the first."""
    numbers = [stride if size > 1 else 0 for size, stride in zip(shape, strides)] + [*shape[2:]]
    fields = dict(zip(Matrices._fields[1:], numbers))
    unit_stride = None
    whole_vectors: tuple[str, ...] = ()
    for along, across in [("col", "row"), ("row", "col")]:
        if unit_stride is None and fields[f"{along}_stride"] == 1:
            unit_stride = f"{along}_stride"
            names: Any = "batch_stride", "group_stride", f"{across}_stride", f"{along}s"
            if is_aligned and not any(fields[x] * dtype.itemsize % VECTOR_BYTES for x in names):
                whole_vectors = ("data", *names)
    return (*numbers, _specialization(dtype, unit_stride, whole_vectors, max(numbers) >= 2**31))


def matrices(tensor: Tensor) -> Matrices:
    is_aligned = not tensor.data_ptr() % VECTOR_BYTES
    rest = _described(tensor.shape, tensor.stride(), tensor.dtype, is_aligned)
    return tuple.__new__(Matrices, (tensor, *rest))


def per_token(tensor: Tensor | None) -> Matrices | None:
    """`[batch, length]` as `[batch, 1, length, 1]`, with one specialization for every length."""
    if tensor is None:
        return None
    (batch, length), (batch_stride, stride) = tensor.shape, tensor.stride()
    spec = _specialization(tensor.dtype, None, (), max(batch_stride, stride) >= 2**31)
    return Matrices(tensor, batch_stride if batch > 1 else 0, 0, stride, 0, length, 1, spec)


class Walk(NamedTuple):
    """A layout's block CSR on a device, or that of its transpose. A line is one block row of it."""

    schedule: Any  # [lines]: the longest lines come first, so that none is left running alone
    offsets: Any  # [groups * lines + 1]
    cols: Any  # [blocks]
    stored: Any  # [blocks]: where a block's values are; None if they are in this order
    tile_ids: Any  # [blocks]
    tiles: Any  # the bit-packed pool
    groups: int
    lines: int


class Narrowed(NamedTuple):
    """The blocks that each batch element's masks leave, moved to the front of their part."""

    cols: Any  # [batch, blocks]
    tile_ids: Any  # [batch, blocks]: `FULL` only where those masks keep everything too
    counts: Any  # [batch, groups of one element, lines, parts]
    batch_stride: int  # 0 if each batch element has its own groups, and so its own blocks


class Lists(NamedTuple):
    """A selection: the key blocks of each row, or the rows that list each key block.

    Both are in rising order, so a repeat follows its first. A line is one of these lists.
    """

    entries: Any  # [batch, groups, rows * length]
    offsets: Any  # [batch, groups, blocks + 1], for the lists of key blocks; else None
    batch: int  # 1 or the batch
    groups: int
    rows: int
    length: int  # of a row's list, with the entries that name no block
    blocks: int


class Lookup(NamedTuple):
    """A layout as a dense grid of tile ids, for random access."""

    tile_ids: Any  # [groups, rows, cols], with `ABSENT` where there is no block
    tiles: Any  # the bit-packed pool
    rows: int
    cols: int
    height: int
    width: int


ABSENT = -2


class KeySource(NamedTuple):
    """The keys of each query: those of `walk`, or those of `lists` that `lookup` keeps."""

    batch: int
    key_batch: int  # the same, or 1
    heads: int
    sharing: int  # the query heads of one key head
    queries: int
    keys: int
    groups: int  # of the layout, for one batch element
    group_stride: int  # from one batch element's groups to the next's
    parts: int  # into which each line is split
    walk: Any = None
    narrowed: Any = None
    lists: Any = None
    lookup: Any = None
    # Triton 3.6 loses an inner tuple's constants, such as a stride of 1, unless a constant follows.
    end: None = None


class Scoring(NamedTuple):
    """The score modifications and dropout. Absent parts are None, and compile away."""

    scale: float
    scale_tensor: Any
    softcap: float | None
    relative_bias: Any  # Matrices [H, 1, 2R + 1, 1]
    distance: int
    distances: Any  # one for each batch element, in place of `distance`
    bias: Any  # Matrices [B, H, Lq, Lk]
    key_mask: Any  # these three are Matrices [B, 1, length, 1]
    q_segments: Any
    k_segments: Any
    sinks: Any
    seed: Any
    dropout_p: float
    survivor_scale: float
    end: None = None  # as in `KeySource`


class Tiling(NamedTuple):
    """Compile-time constants. A program takes `rows` of a line, `step` columns at a time."""

    height: int  # of a block, as the walk or the lists see it
    width: int
    rows: int  # divides a walk's height
    step: int  # divides a walk's width; at most 64, so that one integer holds a row of its mask
    dim: int  # the head dimension, padded; in SpMM and SDDMM, the dense columns held at once
    value_dim: int  # the same for attention's values
    precision: str  # of float32 products
    by_keys: bool = False  # whether attention's rows are keys, and its columns queries
    listed: bool = False  # whether it follows a selection's lists, or else a walk
    team: int = 0  # so many query heads share a window; 0 if it is one head's part of a block
