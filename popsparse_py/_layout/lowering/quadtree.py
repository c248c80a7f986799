"""Finds a pattern's blocks by quartering the grid until the bounds decide each square."""

from __future__ import annotations

from typing import Iterator, NamedTuple, Sequence

import numpy as np
from numpy.random import RandomState

from .. import arithmetic, bitmask
from ..builder import IndexBuilder
from ..index import Geometry
from .predicates import Boxes, Predicate
from .random_choice import mix
from .registry import Region, predicate_for
from .spec import Spec

_FIRST_SQUARES = 2**10  # starting finer than one square saves small grids most of the levels
_SQUARES_AT_ONCE = 2**14
_ELEMENTS_AT_ONCE = 2**22


class Offset(NamedTuple):
    """The position of a matrix's element `(0, 0)`."""

    row: int
    col: int


class Squares(NamedTuple):
    """Squares of `span` x `span` blocks, each given by its batch element and first block."""

    batch: int | np.ndarray  # [squares]; the int 0 for a batch of one, which is quicker
    rows: np.ndarray  # int64 [squares]
    cols: np.ndarray  # int64 [squares]
    span: int

    def take(self, which: np.ndarray | slice) -> Squares:
        batch = self.batch if isinstance(self.batch, int) else self.batch[which]
        return Squares(batch, self.rows[which], self.cols[which], self.span)

    def place(self, group: int, groups: int) -> tuple[int | np.ndarray, np.ndarray, np.ndarray]:
        return self.batch * groups + group, self.rows, self.cols

    def chunks(self, size: int) -> Iterator[Squares]:
        return map(self.take, arithmetic.slices(len(self.rows), size))


class Sample(NamedTuple):
    """The estimated numbers of full and undecided blocks, and a random choice of the latter."""

    full: int
    undecided: int
    blocks: Squares


class Search:
    """Searches a whole batch at once, since NumPy's call overhead dominates a small search."""

    def __init__(
        self,
        spec: Spec,
        geometry: Geometry,
        offsets: Sequence[Offset],
        predicate: Predicate | None = None,
    ) -> None:
        (rows, cols), self.spec, self.geometry = geometry.shape, spec, geometry
        self.predicate = predicate or predicate_for(
            spec, [Region(range(i, i + rows), range(j, j + cols)) for i, j in offsets]
        )
        self.offsets = np.array(offsets, np.int64).T  # [2, batch]: of rows, then of columns
        self.tiles_at_once = max(1, _ELEMENTS_AT_ONCE // geometry.block_elements)

    def fill(self, builder: IndexBuilder, group: int, groups: int) -> Iterator[None]:
        """Adds the kept blocks to one of each batch element's `groups`. Yields after each chunk."""
        step, block = self.tiles_at_once, self.geometry.block
        for full, undecided in self.walk():
            if len(full.rows):
                builder.add_full(*self._blocks_of(full).place(group, groups))
            if len(undecided.rows) <= step or not self.spec.is_diagonal():
                for blocks in undecided.chunks(step):
                    tiles = self.predicate.tiles(self.boxes(blocks), block)
                    builder.add_tiles(*blocks.place(group, groups), tiles)
                    yield
                continue
            # The tile depends on `i - j` alone, so evaluate one for each diagonal.
            boxes = self.boxes(undecided)
            diagonals, which = np.unique(boxes.top - boxes.left, return_inverse=True)
            for part in arithmetic.slices(len(diagonals), step):
                top, left = diagonals[part], np.zeros_like(diagonals[part])
                whole = Boxes(top, top + block[0] - 1, left, left + block[1] - 1)
                chosen = (which >= part.start) & (which < part.stop)
                place, ids = undecided.take(chosen).place(group, groups), which[chosen] - part.start
                builder.add_pooled(*place, ids, self.predicate.tiles(whole, block))
                yield

    def hash_contents(self, blocks: Squares) -> list[int] | None:
        """Hashes each whole block's tile by searching within it, unless bounds decide too little.

        A hash is the sum of `a[i] * b[j] * weight` over small leaves `(i, j)`, where an empty leaf
        weighs 0 and a full one 1. Given prefix sums of `a` and `b`, a full square adds one product.
        """
        height, width = (min(side, 16) for side in self.geometry.block)
        shape = self.geometry.block[0] // height * height, self.geometry.block[1] // width * width
        leaves, (top, _, left, _) = Geometry(shape, (height, width)), self.boxes(blocks)
        corners = list(map(Offset, top.tolist(), left.tolist()))
        inner, found = Search(self.spec, leaves, corners, self.predicate), []
        budget = len(corners) * leaves.grid_blocks // 32
        for full, undecided in inner.walk(first_squares=1):
            found.append((full, undecided))
            budget -= len(undecided.rows)
            if budget < 0:
                return None
        hashes, ones = np.zeros(len(corners), np.uint64), bitmask.full(leaves.block)
        known = {bytes(ones.size): 0, ones.tobytes(): 1}

        def add(squares: Squares, weights: list[int]) -> None:
            heights, widths = inner._extents(squares)
            rows, cols = squares.rows, squares.cols + 2**32  # so that `b` differs from `a`
            terms = (mix(rows + heights) - mix(rows)) * (mix(cols + widths) - mix(cols))
            terms *= np.array(weights).view(np.uint64)
            np.add.at(hashes, np.broadcast_to(squares.batch, len(terms)), terms)

        for full, undecided in found:
            add(full, [1])
            if len(undecided.rows):
                tiles = self.predicate.tiles(inner.boxes(undecided), leaves.block) & ones
                add(undecided, [known.get(x, hash(x)) for x in bitmask.as_bytes(tiles)])
        return hashes.tolist()

    def hash_outlines(self, blocks: Squares) -> list[int]:
        """Hashes the four edges of each whole block's tile."""
        (height, width), (top, bottom, left, right) = self.geometry.block, self.boxes(blocks)
        lines = [(Boxes(i, i, left, right), (1, width)) for i in (top, bottom)]
        lines += [(Boxes(top, bottom, j, j), (height, 1)) for j in (left, right)]
        edges = [self.predicate.tiles(boxes, size) & bitmask.full(size) for boxes, size in lines]
        return list(map(hash, bitmask.as_bytes(np.hstack(edges))))

    def walk(self, first_squares: int = 0) -> Iterator[tuple[Squares, Squares]]:
        """Yields chunks of squares that are full, each with single blocks that stay undecided."""
        pending = [self._first_squares(first_squares or _FIRST_SQUARES)]
        while pending:
            squares = pending.pop()
            some, every = self.predicate.judge(self.boxes(squares))
            undecided = squares.take(some & ~every)
            if squares.span > 1:
                pending.extend(self._quarters(undecided).chunks(_SQUARES_AT_ONCE))
                undecided = undecided.take(slice(0))
            yield squares.take(every), undecided

    def sample(self, size: int = 2**10) -> Sample:
        """Descends into at most `size` random squares of each level, and scales up the counts."""
        random, full, weight = RandomState(0), 0.0, 1.0
        squares = self._first_squares(_FIRST_SQUARES)
        while True:
            some, every = self.predicate.judge(self.boxes(squares))
            heights, widths = self._extents(squares.take(every))
            full += weight * int(heights @ widths)
            undecided = random.permutation(np.flatnonzero(some & ~every))
            if squares.span == 1:
                return Sample(int(full), int(weight * len(undecided)), squares.take(undecided))
            weight *= max(len(undecided) / size, 1)
            squares = self._quarters(squares.take(undecided[:size]))

    def kept_shares(self, blocks: Squares) -> np.ndarray:
        """Estimates the share of each block that is kept, from 256 random elements."""
        random, (top, bottom, left, right) = RandomState(0), self.boxes(blocks)
        i, j = (
            random.randint(first, last + 1, (256, len(top)), np.int64).ravel()
            for first, last in ((top, bottom), (left, right))
        )
        return (self.predicate.tiles(Boxes(i, i, j, j), (1, 1))[:, 0] & 1).reshape(256, -1).mean(0)

    def _first_squares(self, most: int) -> Squares:
        (height, width), count = self.geometry.grid, self.offsets.shape[1]
        span = 1
        while -(-height // span) * -(-width // span) > most:
            span *= 2
        down, across = -(-height // span), -(-width // span)
        rows, cols = np.divmod(np.arange(count * down * across), across)
        batch, rows = (0, rows) if count == 1 else np.divmod(rows, down)
        return Squares(batch, rows * span, cols * span, span)

    def _quarters(self, squares: Squares) -> Squares:
        batch, span = squares.batch, squares.span // 2
        rows = (squares.rows[:, None] + [0, 0, span, span]).ravel()
        cols = (squares.cols[:, None] + [0, span, 0, span]).ravel()
        inside = (rows < self.geometry.grid[0]) & (cols < self.geometry.grid[1])
        batch = batch if isinstance(batch, int) else batch.repeat(4)
        return Squares(batch, rows, cols, span).take(inside)

    def _extents(self, squares: Squares) -> tuple[np.ndarray, np.ndarray]:
        """How many block rows, and block columns, of each square lie inside the grid."""
        (height, width), span = self.geometry.grid, squares.span
        return np.minimum(span, height - squares.rows), np.minimum(span, width - squares.cols)

    def boxes(self, squares: Squares) -> Boxes:
        """The positions that each square covers inside the shape."""
        bounds = []
        lines = squares.rows, squares.cols
        axes = zip(lines, self.geometry.block, self.geometry.shape, self.offsets)
        for line, block, size, offsets in axes:
            offset = offsets[squares.batch]
            first = line * block + offset
            bounds += [first, np.minimum(first + (squares.span * block - 1), offset + (size - 1))]
        return Boxes(*bounds)

    def _blocks_of(self, squares: Squares) -> Squares:
        """The single blocks that make up these squares."""
        if squares.span == 1:
            return squares
        heights, widths = self._extents(squares)
        square, down = arithmetic.spread(heights)
        line, across = arithmetic.spread(widths[square])
        corners = squares.take(square[line])
        return Squares(corners.batch, corners.rows + down[line], corners.cols + across, 1)
