"""Builds the index of sequences that lie end to end, in which each row keeps one run of columns."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from . import arithmetic, bitmask, limits
from .builder import IndexBuilder
from .index import BlockIndex, Geometry

_SLOTS_AT_ONCE = 2**22


class Intervals(NamedTuple):
    """int64 `[rows]` each, for the first rows of all groups. Within a sequence, none falls."""

    sequence: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def to_index(
    rows: Intervals, geometry: Geometry, place: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> BlockIndex:
    """`place(sequences, block columns)` gives the block columns at which those really lie.

    It must keep those of one sequence distinct.
    """
    builder, (height, width) = IndexBuilder(geometry), geometry.block
    group, within = np.divmod(np.arange(len(rows.sequence)), max(geometry.shape[0], 1))
    lines = group * geometry.grid[0] + within // height
    # A strip is the rows of one sequence in one block row.
    firsts = np.flatnonzero(np.diff(lines, prepend=-1) | np.diff(rows.sequence, prepend=-1))
    lasts = np.append(firsts[1:], len(lines))[: len(firsts)] - 1
    lefts, is_empty = rows.starts[firsts] // width, rows.stops[lasts] <= rows.starts[firsts]
    counts = np.where(is_empty, 0, -(-rows.stops[lasts] // width) - lefts)
    limits.check_blocks(int(counts.sum()))
    strip, rank = arithmetic.spread(counts)
    first, last, col = firsts[strip], lasts[strip], lefts[strip] + rank
    keys = lines[first] * geometry.grid[1] + place(rows.sequence[first], col)

    def coordinates(own: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        groups, rows, cols = np.unravel_index(own, (geometry.groups, *geometry.grid))
        return groups, rows, cols

    left = col * width
    covers = (rows.starts[last] <= left) & (rows.stops[first] >= left + width)
    is_full = covers & (last - first == height - 1)
    if is_full.any():
        builder.add_full(*coordinates(keys[is_full]))
    # Several sequences may share a block, so those of one block are joined.
    partial = np.flatnonzero(~is_full)
    partial = partial[keys[partial].argsort(kind="stable")]
    borders = np.append(np.flatnonzero(np.diff(keys[partial], prepend=-1)), len(partial))
    prefixes = _prefixes(width)
    step = max(1, _SLOTS_AT_ONCE // geometry.block_elements)
    for start in range(0, len(borders) - 1, step):
        own = borders[start : start + step + 1]
        at = partial[own[0] : own[-1], None]
        row = first[at] - within[first[at]] % height + np.arange(height)
        inside = row.clip(first[at], last[at])
        low, high = ((x[inside] - left[at]).clip(0, width) for x in (rows.starts, rows.stops))
        kept = prefixes[np.where(row == inside, high, 0)] & ~prefixes[low]
        tiles = np.bitwise_or.reduceat(bitmask.pack(kept), own[:-1] - own[0])
        builder.add_tiles(*coordinates(keys[partial[own[:-1]]]), tiles)
    return builder.finish()


def _prefixes(width: int) -> np.ndarray:
    """Bool `[width + 1, width]`, whose row `n` keeps the first `n` columns."""
    return np.tri(width + 1, width, -1, dtype=bool)
