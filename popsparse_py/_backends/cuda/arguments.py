"""The named tuples in which kernels take their arguments."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor


class Matrices(NamedTuple):
    """A `[batch, groups, rows, cols]` tensor. The groups of sparse values are their blocks."""

    data: Any
    batch_stride: int
    group_stride: int
    row_stride: int
    col_stride: int
    rows: int
    cols: int


def matrices(tensor: Tensor) -> Matrices:
    _, _, rows, cols = tensor.shape
    batch_stride, group_stride, row_stride, col_stride = tensor.stride()
    return Matrices(tensor, batch_stride, group_stride, row_stride, col_stride, rows, cols)


class Walk(NamedTuple):
    """A layout's block CSR on a device, or that of its transpose. A line is one block row of it."""

    schedule: Any  # [lines]: the longest lines come first, so that none is left running alone
    offsets: Any  # [groups * lines + 1]
    cols: Any  # [blocks]
    stored: Any  # [blocks]: where a block's values are; None if they are in this order
    tile_ids: Any  # [blocks]
    tiles: Any  # the bit-packed pool; None if every block is full
    groups: int
    lines: int


class Tiling(NamedTuple):
    """Compile-time constants. A program takes `rows` of a line, `step` columns at a time."""

    height: int  # of a block, as the walk sees it
    width: int
    rows: int  # divides the height
    step: int  # divides the width; at most 64, so that one integer holds a row of its mask
    depth: int  # how much of the dense operands' other dimension is held at once
    value_depth: int  # the same for attention's values
    precision: str  # of float32 products


class Scoring(NamedTuple):
    """What turns attention's products into weights. Absent parts are None, and compile away."""

    scale: float
    key_mask: Any  # these three are Matrices [B, 1, 1, length]
    row_segments: Any
    col_segments: Any
    bias: Any  # Matrices [B, H, rows, cols], as the walk sees them
    seed: Any
    dropout_p: float
    survivor_scale: float
    # Triton 3.6 loses an inner tuple's constants, such as a stride of 1, unless a constant follows.
    end: None = None
