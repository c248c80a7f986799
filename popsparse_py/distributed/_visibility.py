"""Which keys of the whole sequence a rank's queries see."""

from __future__ import annotations

import functools
from typing import NamedTuple, Sequence

import numpy as np

from .._layout import bitmask
from .._ops.attention.pattern_queries import calls_function
from ..layout import Layout
from ..patterns import Pattern

_BLOCK = 64


class Visible(NamedTuple):
    foreign: np.ndarray  # int64, rising: the positions of the keys that it sees on other ranks
    spans: list[range]  # of positions: at least one, and together they hold all that it sees


def find(patterns: Sequence[Pattern], own: range, length: int) -> Visible:
    """`own` are the positions of the rank's piece, in a sequence of `length`."""
    # A function may answer differently next time.
    search = _search if any(map(calls_function, patterns)) else _remembered_search
    return search(tuple(patterns), own, length)


def _search(patterns: tuple[Pattern, ...], own: range, length: int) -> Visible:
    layout = Layout.from_pattern(patterns, (len(own), length), _BLOCK, row_offset=own.start)
    seen = _kept_columns(layout)
    foreign = seen[(seen < own.start) | (seen >= own.stop)]
    if not len(seen):
        return Visible(foreign, [range(own.start, own.start)])
    # A gap within a span is filled with zeros, which costs less than one more call and merge
    # unless it is longer than the piece.
    cuts = np.flatnonzero(np.diff(seen) > len(own) + _BLOCK) + 1
    return Visible(foreign, [range(int(run[0]), int(run[-1]) + 1) for run in np.split(seen, cuts)])


_remembered_search = functools.lru_cache(16)(_search)


def _kept_columns(layout: Layout) -> np.ndarray:
    """int64, rising: the columns in which any row of any group keeps an element."""
    index = layout._index
    is_full = index.tile_ids == bitmask.FULL
    kept = np.zeros((index.grid[1], _BLOCK), bool)
    kept[index.cols[is_full]] = True
    of_tiles = np.asarray(bitmask.unpack(index.tiles, index.block).any(axis=1))
    np.logical_or.at(kept, index.cols[~is_full], of_tiles[index.tile_ids[~is_full]])
    return np.flatnonzero(kept)
