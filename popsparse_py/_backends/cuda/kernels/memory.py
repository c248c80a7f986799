"""Device functions that read and write operands and follow a layout.

Every memory offset is 64 bits wide. Reads outside an operand give zero, and writes are dropped.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ...._layout import bitmask
from ..arguments import Matrices, Walk

FULL = tl.constexpr(bitmask.FULL)
LOG2_E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(-float("inf"))
# A running maximum that starts here avoids inf - inf, which is NaN, in an empty row.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _origin(x: Matrices, at: tl.tuple) -> tl.tensor:
    return x.data + (
        tl.cast(at[0], tl.int64) * x.batch_stride
        + tl.cast(at[1], tl.int64) * x.group_stride
        + tl.cast(at[2], tl.int64) * x.row_stride
        + tl.cast(at[3], tl.int64) * x.col_stride
    )


@triton.jit
def _window(x: Matrices, at: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tuple:
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    offsets = rows.to(tl.int64) * x.row_stride + cols.to(tl.int64) * x.col_stride
    return _origin(x, at) + offsets, (rows < x.rows - at[2]) & (cols < x.cols - at[3])


@triton.jit
def load(x: Matrices, at: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """The window whose corner is `at`: batch, group, row, column."""
    pointers, inside = _window(x, at, ROWS, COLS)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(x: Matrices, at: tl.tuple, window: tl.tensor) -> None:
    pointers, inside = _window(x, at, window.shape[0], window.shape[1])
    tl.store(pointers, window.to(x.data.dtype.element_ty), inside)


@triton.jit
def assignment(walk: Walk, T: tl.constexpr) -> tl.tuple:
    """This program's matrix, its line, and its first row within the line.

    Neighbouring programs share a matrix, so that its dense operands stay in the L2 cache.
    """
    slot = tl.program_id(0) // (T.height // T.rows)
    top = tl.program_id(0) % (T.height // T.rows) * T.rows
    return slot // walk.lines, tl.load(walk.schedule + slot % walk.lines), top


@triton.jit
def span(walk: Walk, group: tl.tensor, line: tl.tensor) -> tl.tuple:
    """The first block of a line, and how many it has."""
    offsets = walk.offsets + (group * walk.lines + line)
    first = tl.load(offsets)
    return first, tl.load(offsets + 1) - first


@triton.jit
def cursor_at(
    cols: tl.tensor,
    labels: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    step: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """`labels` is a second table by block: the tile ids, or where the values are stored."""
    block = first + step // (T.width // T.step)
    label, col = tl.load(labels + block, step < steps), tl.load(cols + block, step < steps)
    return cols, labels, first, steps, block, label, col


@triton.jit
def begin(walk: Walk, group: tl.tensor, line: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The number of steps along a line, and a cursor for `advance`."""
    first, count = span(walk, group, line)
    steps = count * (T.width // T.step)
    labels = walk.tile_ids if walk.stored is None else walk.stored
    return steps, cursor_at(walk.cols, labels, first, steps, 0, T)


@triton.jit
def advance(cursor: tl.tuple, step: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """The next cursor; this step's block and label; its first column in the block and the matrix.

    The cursor reads the tables one step ahead. Were they read in the step that needs them, Triton
    would pipeline those reads too, and waiting for them would drain the operands' pipeline.
    """
    cols, labels, first, steps, block, label, col = cursor
    left = step % (T.width // T.step) * T.step
    following = cursor_at(cols, labels, first, steps, step + 1, T)
    return following, block, label, left, col * T.width + left


@triton.jit
def fill_masked(
    window: tl.tensor,
    FILL: tl.constexpr,
    tiles: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    left: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """Fills the masked slots of a window: these `rows` of a block, from the column `left`."""
    if tile >= 0:
        WORD: tl.constexpr = tl.int64 if T.step == 64 else tl.int32 if T.step == 32 else tl.int16
        first = (tile.to(tl.int64) * (T.height * T.width) + left) // T.step
        bits = tl.load(tiles.to(tl.pointer_type(WORD)) + first + rows * (T.width // T.step))
        # In a tensor core's result, only the last three bits of a column differ between
        # threads. Shifting by them first leaves constants, where masks would fill registers.
        cols = tl.arange(0, T.step)[None, :]
        kept = (bits[:, None] >> (cols & 7) >> (cols & 56)).to(tl.int32) & 1
        window = tl.where(kept != 0, window, tl.full((), FILL, tl.float32).to(window.dtype))
    return window
