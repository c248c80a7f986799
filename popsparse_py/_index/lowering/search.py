"""Finds a pattern's blocks by quartering the grid until the bounds decide each square."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np
from numpy.random import RandomState

from .. import arithmetic, limits
from ..building import IndexBuilder
from ..index import BlockIndex, Geometry
from .catalogue import rule_for
from .rule import Boxes, Rule
from .spec import Spec

_FIRST_SQUARES = 2**10  # starting finer than one square saves small grids most of the levels
_SQUARES_AT_ONCE = 2**14
_ELEMENTS_AT_ONCE = 2**22
_SQUARES_SAMPLED = 2**10


class Offset(NamedTuple):
    """The position of a matrix's element `(0, 0)`."""

    row: int
    col: int


def lower(specs: Sequence[Spec], geometry: Geometry, offsets: Sequence[Offset]) -> BlockIndex:
    """One group for each spec at each offset. `offsets` has an entry for each sample."""
    builder = IndexBuilder(geometry)
    searches = [_Search(rule_for(spec), geometry, offsets) for spec in specs]
    if geometry.groups * geometry.grid[0] * geometry.grid[1] > limits.MAX_BLOCKS:
        # Refuse now what the builder would refuse only after minutes and gigabytes.
        limits.check_blocks(sum(search.estimate_blocks() for search in searches))
    for number, search in enumerate(searches):
        search.add_blocks(builder, number, len(specs))
    index = builder.finish()
    index.samples = len(offsets)
    return index


class _Squares(NamedTuple):
    """Squares of `span` x `span` blocks, each named by its sample and its first block."""

    samples: int | np.ndarray  # 0 if there is only one, which spares each step an array
    rows: np.ndarray
    cols: np.ndarray
    span: int

    def take(self, which: np.ndarray | slice) -> _Squares:
        samples = self.samples if isinstance(self.samples, int) else self.samples[which]
        return _Squares(samples, self.rows[which], self.cols[which], self.span)

    def in_pieces(self, size: int) -> Iterator[_Squares]:
        return map(self.take, arithmetic.slices(len(self.rows), size))


class _Search:
    """Searches all samples together, since the cost of a small search is that of its calls."""

    def __init__(self, rule: Rule, geometry: Geometry, offsets: Sequence[Offset]) -> None:
        self.rule, self.geometry, self.offsets = rule, geometry, np.array(offsets, np.int64).T

    def add_blocks(self, builder: IndexBuilder, group: int, groups_per_sample: int) -> None:
        step = max(1, _ELEMENTS_AT_ONCE // self.geometry.block_elements)
        pending = [self._first_squares()]
        while pending:
            squares = pending.pop()
            some, every = self.rule.judge(self._boxes(squares))
            full, undecided = self._blocks_of(squares.take(every)), squares.take(some & ~every)
            builder.add_full(full.samples * groups_per_sample + group, full.rows, full.cols)
            if squares.span > 1:
                pending.extend(self._quarters(undecided).in_pieces(_SQUARES_AT_ONCE))
                continue
            for blocks in undecided.in_pieces(step):
                tiles = self.rule.tiles(self._boxes(blocks), self.geometry.block)
                groups = blocks.samples * groups_per_sample + group
                builder.add_tiles(groups, blocks.rows, blocks.cols, tiles)

    def estimate_blocks(self) -> int:
        """About how many blocks the bounds leave in, from a few squares of each level."""
        random, total, weight = RandomState(0), 0.0, 1.0
        squares = self._first_squares()
        while len(squares.rows):
            some, every = self.rule.judge(self._boxes(squares))
            counted = some if squares.span == 1 else every
            heights, widths = self._extents(squares.take(counted))
            total += weight * int(heights @ widths)
            undecided = np.nonzero(some & ~counted)[0]
            if len(undecided) > _SQUARES_SAMPLED:
                weight *= len(undecided) / _SQUARES_SAMPLED
                undecided = random.choice(undecided, _SQUARES_SAMPLED, replace=False)
            squares = self._quarters(squares.take(undecided))
        return int(total)

    def _first_squares(self) -> _Squares:
        (height, width), count = self.geometry.grid, self.offsets.shape[1]
        span = 1
        while -(-height // span) * -(-width // span) > _FIRST_SQUARES:
            span *= 2
        down, across = -(-height // span), -(-width // span)
        rows, cols = np.divmod(np.arange(count * down * across), across)
        samples, rows = (0, rows) if count == 1 else np.divmod(rows, down)
        return _Squares(samples, rows * span, cols * span, span)

    def _quarters(self, squares: _Squares) -> _Squares:
        samples, span = squares.samples, squares.span // 2
        rows = (squares.rows[:, None] + [0, 0, span, span]).ravel()
        cols = (squares.cols[:, None] + [0, span, 0, span]).ravel()
        inside = (rows < self.geometry.grid[0]) & (cols < self.geometry.grid[1])
        samples = samples if isinstance(samples, int) else samples.repeat(4)
        return _Squares(samples, rows, cols, span).take(inside)

    def _extents(self, squares: _Squares) -> tuple[np.ndarray, np.ndarray]:
        """How many block rows, and block columns, of each square lie inside the grid."""
        (height, width), span = self.geometry.grid, squares.span
        return np.minimum(span, height - squares.rows), np.minimum(span, width - squares.cols)

    def _boxes(self, squares: _Squares) -> Boxes:
        bounds = []
        lines = squares.rows, squares.cols
        axes = zip(lines, self.geometry.block, self.geometry.shape, self.offsets)
        for line, block, size, offsets in axes:
            offset = offsets[squares.samples]
            first = line * block + offset
            bounds += [first, np.minimum(first + (squares.span * block - 1), offset + (size - 1))]
        return Boxes(*bounds)

    def _blocks_of(self, squares: _Squares) -> _Squares:
        if squares.span == 1:
            return squares
        heights, widths = self._extents(squares)
        square, down = arithmetic.spread(heights)
        line, across = arithmetic.spread(widths[square])
        corners = squares.take(square[line])
        return _Squares(corners.samples, corners.rows + down[line], corners.cols + across, 1)
