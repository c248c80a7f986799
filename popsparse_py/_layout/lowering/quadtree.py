"""Finds a pattern's blocks by quartering the grid until the bounds decide each square."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np
from numpy.random import RandomState

from .. import arithmetic, bitmask, limits
from ..arithmetic import Pair
from ..builder import IndexBuilder
from ..index import BlockIndex, Geometry
from .predicates import Boxes
from .registry import Region, rule_for
from .spec import Spec

_FIRST_SQUARES = 2**10  # starting finer than one square saves small grids most of the levels
_SQUARES_AT_ONCE = 2**14
_ELEMENTS_AT_ONCE = 2**22
_SQUARES_SAMPLED = 2**10
_SUSPICIOUS_POOL_BYTES = 2**24  # ordinary patterns have a few tiles, and are spared the count
_LEAST_OUTLINED = 2**12  # elements; a smaller block's outline costs nearly as much as its tile


class Offset(NamedTuple):
    """The position of a matrix's element `(0, 0)`."""

    row: int
    col: int


def lower(specs: Sequence[Spec], geometry: Geometry, offsets: Sequence[Offset]) -> BlockIndex:
    """One group for each spec at each offset. `offsets` has an entry for each sample.

    The first sample's groups come first, and `geometry.groups` counts those of all samples.
    """
    builder = IndexBuilder(geometry)
    searches = [_Search(spec, geometry, offsets) for spec in specs]
    # Both estimates refuse now what the builder would refuse only after minutes and gigabytes.
    if geometry.grid_blocks > limits.MAX_BLOCKS:
        limits.check_blocks(sum(search.estimate_blocks() for search in searches))
    tiles_counted = False
    for number, search in enumerate(searches):
        for found in search.blocks():
            groups = found.blocks.samples * len(specs) + number
            found.add_to(builder, groups)
            if not tiles_counted and builder.pool_bytes > _SUSPICIOUS_POOL_BYTES:
                outlines = (batch for each in searches for batch in each.outlines())
                _check_distinct(outlines, bitmask.byte_count(geometry.block))
                tiles_counted = True
    index = builder.finish()
    index.samples = len(offsets)
    return index


def _check_distinct(outlines: Iterator[list[int]], tile_bytes: int) -> None:
    """Tiles whose outlines differ are distinct, so the outlines give the least size of the pool."""
    seen: set[int] = set()
    for batch in outlines:
        seen.update(batch)
        limits.check_tile_bytes((len(seen) - 2) * tile_bytes)  # two may be the empty and the full


class _Squares(NamedTuple):
    """Squares of `span` x `span` blocks, each named by its sample and its first block."""

    samples: int | np.ndarray  # [squares]; just 0 if there is one sample, which is quicker
    rows: np.ndarray  # int64 [squares]
    cols: np.ndarray  # int64 [squares]
    span: int

    def take(self, which: np.ndarray | slice) -> _Squares:
        samples = self.samples if isinstance(self.samples, int) else self.samples[which]
        return _Squares(samples, self.rows[which], self.cols[which], self.span)

    def in_pieces(self, size: int) -> Iterator[_Squares]:
        return map(self.take, arithmetic.slices(len(self.rows), size))


class _Found(NamedTuple):
    """Single blocks, and what they keep."""

    blocks: _Squares
    tiles: np.ndarray | None = None  # packed; None if the blocks are full
    tile_ids: np.ndarray | None = None  # [blocks]: rows of `tiles`; None if each has its own

    def add_to(self, builder: IndexBuilder, groups: int | np.ndarray) -> None:
        rows, cols = self.blocks.rows, self.blocks.cols
        if self.tiles is None:
            builder.add_full(groups, rows, cols)
        elif self.tile_ids is None:
            builder.add_tiles(groups, rows, cols, self.tiles)
        else:
            builder.add_pooled(groups, rows, cols, self.tile_ids, self.tiles)


class _Search:
    """Searches all samples together, since the cost of a small search is that of its calls."""

    def __init__(self, spec: Spec, geometry: Geometry, offsets: Sequence[Offset]) -> None:
        rows, cols = geometry.shape
        regions = [
            Region(range(top, top + rows), range(left, left + cols)) for top, left in offsets
        ]
        self.spec, self.rule, self.geometry = spec, rule_for(spec, regions), geometry
        self.offsets = np.array(offsets, np.int64).T  # [2, samples]: of rows, then of columns

    def blocks(self) -> Iterator[_Found]:
        """Every block that the bounds do not rule out, in batches."""
        step = max(1, _ELEMENTS_AT_ONCE // self.geometry.block_elements)
        for full, undecided in self._walk():
            if len(full.rows):
                yield _Found(self._blocks_of(full))
            if len(undecided.rows) > step and self.spec.is_diagonal():
                yield from self._by_diagonals(undecided, step)
                continue
            for blocks in undecided.in_pieces(step):
                yield _Found(blocks, self.rule.tiles(self._boxes(blocks), self.geometry.block))

    def outlines(self) -> Iterator[list[int]]:
        """A hash of the four edges of each undecided block: far less work than its whole tile."""
        (height, width), shape = self.geometry.block, self.geometry.shape
        if self.geometry.block_elements < _LEAST_OUTLINED:
            return
        for _, blocks in self._walk():
            whole = (blocks.rows < shape[0] // height) & (blocks.cols < shape[1] // width)
            for piece in blocks.take(whole).in_pieces(max(1, 2**20 // max(height, width))):
                top, bottom, left, right = self._boxes(piece)
                edges = [self._line(Boxes(i, i, left, right), (1, width)) for i in (top, bottom)]
                edges += [self._line(Boxes(top, bottom, j, j), (height, 1)) for j in (left, right)]
                yield list(map(hash, bitmask.as_bytes(np.hstack(edges))))

    def _line(self, boxes: Boxes, size: Pair) -> np.ndarray:
        return self.rule.tiles(boxes, size) & bitmask.full(size)

    def _walk(self) -> Iterator[tuple[_Squares, _Squares]]:
        """Batches of squares that are full, each with single blocks that stay undecided."""
        pending = [self._first_squares()]
        while pending:
            squares = pending.pop()
            some, every = self.rule.judge(self._boxes(squares))
            undecided = squares.take(some & ~every)
            if squares.span > 1:
                pending.extend(self._quarters(undecided).in_pieces(_SQUARES_AT_ONCE))
                undecided = undecided.take(slice(0))
            yield squares.take(every), undecided

    def _by_diagonals(self, blocks: _Squares, step: int) -> Iterator[_Found]:
        """For a rule of `i - j` alone: makes one tile for each diagonal, `step` at a time."""
        boxes, (height, width) = self._boxes(blocks), self.geometry.block
        diagonals, which = np.unique(boxes.top - boxes.left, return_inverse=True)
        for part in arithmetic.slices(len(diagonals), step):
            top, left = diagonals[part], np.zeros_like(diagonals[part])
            whole = Boxes(top, top + height - 1, left, left + width - 1)
            chosen = (which >= part.start) & (which < part.stop)
            tiles = self.rule.tiles(whole, (height, width))
            yield _Found(blocks.take(chosen), tiles, which[chosen] - part.start)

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
        """The positions that each square covers inside the shape."""
        bounds = []
        lines = squares.rows, squares.cols
        axes = zip(lines, self.geometry.block, self.geometry.shape, self.offsets)
        for line, block, size, offsets in axes:
            offset = offsets[squares.samples]
            first = line * block + offset
            bounds += [first, np.minimum(first + (squares.span * block - 1), offset + (size - 1))]
        return Boxes(*bounds)

    def _blocks_of(self, squares: _Squares) -> _Squares:
        """The single blocks that make up these squares."""
        if squares.span == 1:
            return squares
        heights, widths = self._extents(squares)
        square, down = arithmetic.spread(heights)
        line, across = arithmetic.spread(widths[square])
        corners = squares.take(square[line])
        return _Squares(corners.samples, corners.rows + down[line], corners.cols + across, 1)
