"""Finds a pattern's blocks by quartering the grid until the bounds decide each square."""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from .. import _arrays, _limits
from .._builder import IndexBuilder
from .._checks import Pair
from .._index import BlockIndex, Geometry
from ..patterns import Pattern
from .catalogue import rule_for
from .rule import Boxes, Rule

_FIRST_SQUARES = 2**10  # starting finer than one square saves small grids most of the levels
_SQUARES_AT_ONCE = 2**14
_ELEMENTS_AT_ONCE = 2**22
_SAMPLES = 2**10


def lower(patterns: Sequence[Pattern], geometry: Geometry, offset: Pair) -> BlockIndex:
    """One group for each pattern. Element `(0, 0)` is at position `offset`."""
    builder = IndexBuilder(geometry)
    searches = [_Search(rule_for(pattern._spec), geometry, offset) for pattern in patterns]
    if geometry.groups * geometry.grid[0] * geometry.grid[1] > _limits.MAX_BLOCKS:
        # Refuse now what the builder would refuse only after minutes and gigabytes.
        _limits.check_blocks(sum(search.estimate_blocks() for search in searches))
    for group, search in enumerate(searches):
        search.add_blocks(builder, group)
    return builder.finish()


class _Search:
    """A square is `span` x `span` blocks, named by its first block row and block column."""

    def __init__(self, rule: Rule, geometry: Geometry, offset: Pair) -> None:
        self.rule, self.geometry, self.offset = rule, geometry, offset

    def add_blocks(self, builder: IndexBuilder, group: int) -> None:
        for rows, cols, span, certain in self._squares():
            if certain:
                builder.add_full(group, *self._blocks_of(rows, cols, span))
                continue
            step = max(1, _ELEMENTS_AT_ONCE // self.geometry.block_elements)
            for part in _arrays.slices(len(rows), step):
                tiles = self.rule.tiles(self._boxes(rows[part], cols[part], 1), self.geometry.block)
                builder.add_tiles(group, rows[part], cols[part], tiles)

    def estimate_blocks(self) -> int:
        """About how many blocks the bounds leave in, from a sample at each level of the search."""
        random, total, weight = np.random.RandomState(0), 0.0, 1.0
        rows, cols, span = self._first_squares()
        while len(rows):
            some, every = self.rule.judge(self._boxes(rows, cols, span))
            counted = some if span == 1 else every
            heights, widths = self._extents(rows[counted], cols[counted], span)
            total += weight * int(heights @ widths)
            undecided = np.nonzero(some & ~counted)[0]
            if len(undecided) > _SAMPLES:
                weight *= len(undecided) / _SAMPLES
                undecided = random.choice(undecided, _SAMPLES, replace=False)
            rows, cols, span = self._quarters(rows[undecided], cols[undecided], span)
        return int(total)

    def _first_squares(self) -> tuple[np.ndarray, np.ndarray, int]:
        height, width = self.geometry.grid
        span = 1
        while -(-height // span) * -(-width // span) > _FIRST_SQUARES:
            span *= 2
        rows, cols = np.divmod(np.arange(-(-height // span) * -(-width // span)), -(-width // span))
        return rows * span, cols * span, span

    def _quarters(
        self, rows: np.ndarray, cols: np.ndarray, span: int
    ) -> tuple[np.ndarray, np.ndarray, int]:
        span //= 2
        rows = (rows[:, None] + [0, 0, span, span]).ravel()
        cols = (cols[:, None] + [0, span, 0, span]).ravel()
        inside = (rows < self.geometry.grid[0]) & (cols < self.geometry.grid[1])
        return rows[inside], cols[inside], span

    def _extents(
        self, rows: np.ndarray, cols: np.ndarray, span: int
    ) -> tuple[np.ndarray, np.ndarray]:
        height, width = self.geometry.grid
        return np.minimum(span, height - rows), np.minimum(span, width - cols)

    def _squares(self) -> Iterator[tuple[np.ndarray, np.ndarray, int, bool]]:
        """Squares that are certainly full, and single blocks that the bounds leave open."""
        pending = [self._first_squares()]
        while pending:
            rows, cols, span = pending.pop()
            some, every = self.rule.judge(self._boxes(rows, cols, span))
            yield rows[every], cols[every], span, True
            undecided = some & ~every
            rows, cols = rows[undecided], cols[undecided]
            if span == 1:
                yield rows, cols, 1, False
                continue
            rows, cols, span = self._quarters(rows, cols, span)
            for part in _arrays.slices(len(rows), _SQUARES_AT_ONCE):
                pending.append((rows[part], cols[part], span))

    def _boxes(self, rows: np.ndarray, cols: np.ndarray, span: int) -> Boxes:
        bounds = []
        axes = zip((rows, cols), self.geometry.block, self.geometry.shape, self.offset)
        for line, block, size, offset in axes:
            first = line * block + offset
            bounds += [first, np.minimum(first + (span * block - 1), offset + size - 1)]
        return Boxes(*bounds)

    def _blocks_of(
        self, rows: np.ndarray, cols: np.ndarray, span: int
    ) -> tuple[np.ndarray, np.ndarray]:
        if span == 1:
            return rows, cols
        heights, widths = self._extents(rows, cols, span)
        square, down = _arrays.spread(heights)
        line, across = _arrays.spread(widths[square])
        return (rows[square] + down)[line], cols[square][line] + across
