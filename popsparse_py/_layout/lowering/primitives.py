"""The predicates from which every pattern is made."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from .. import bitmask
from ..arithmetic import Pair
from .predicates import Boxes, Predicate, Verdict


class _Diagonals(Predicate):
    """Depends on `i - j` alone, so boxes at one offset share a tile, as in bsCreateMaskTensor."""

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        offsets, which = boxes.top - boxes.left, None
        if len(offsets) > 4:  # or looking for repeats costs more than it saves
            offsets, which = np.unique(offsets, return_inverse=True)
        zeros = np.zeros_like(offsets)
        tiles = super().tiles(Boxes(offsets, offsets + block[0], zeros, zeros + block[1]), block)
        return tiles if which is None else tiles[which]


class Band(_Diagonals):
    """`low <= i - j <= high`."""

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high

    def judge(self, boxes: Boxes) -> Verdict:
        least, most = boxes.top - boxes.right, boxes.bottom - boxes.left
        some = np.maximum(least, self.low) <= np.minimum(most, self.high)
        return Verdict(some, (least >= self.low) & (most <= self.high))

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return (j <= i - self.low) & (j >= i - self.high)


class Strided(_Diagonals):
    """`i - j` is a multiple of `stride`."""

    def __init__(self, stride: int) -> None:
        self.stride = stride

    def judge(self, boxes: Boxes) -> Verdict:
        least, most = boxes.top - boxes.right, boxes.bottom - boxes.left
        multiples = most // self.stride - (least - 1) // self.stride
        return Verdict(multiples > 0, multiples == most - least + 1)

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return i % self.stride == j % self.stride


class Lines(Predicate):
    """Whole rows (axis 0) or columns (axis 1). `below(x)` counts the kept ones before each `x`."""

    def __init__(self, axis: int, below: Callable[[np.ndarray], np.ndarray]) -> None:
        self.axis, self.below = axis, below

    def judge(self, boxes: Boxes) -> Verdict:
        first, last = boxes[2:] if self.axis else boxes[:2]
        kept = self.below(last + 1) - self.below(first)
        return Verdict(kept > 0, kept == last - first + 1)

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        line = j if self.axis else i
        return self.below(line + 1) > self.below(line)


class Documents(Predicate):
    """`i` and `j` lie in the same one of consecutive runs of these lengths."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.starts = np.cumsum([0, *lengths], dtype=np.int64)

    def _number(self, position: np.ndarray) -> np.ndarray:
        """Each position's document, from 1. It is 0 before them all, and `len(starts)` after."""
        return np.searchsorted(self.starts, position, side="right").astype(np.int32)

    def judge(self, boxes: Boxes) -> Verdict:
        top, bottom, left, right = map(self._number, boxes)
        first = np.maximum(np.maximum(top, left), 1)
        some = first <= np.minimum(np.minimum(bottom, right), len(self.starts) - 1)
        return Verdict(some, some & (top == bottom) & (left == right))

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        document = self._number(i)
        outside = (document == 0) | (document == len(self.starts))
        return np.where(outside, -1, document) == self._number(j)


class Coarse(Predicate):
    """Another predicate, applied to `i // size` and `j // size`."""

    def __init__(self, part: Predicate, size: int) -> None:
        self.part, self.size = part, size

    def judge(self, boxes: Boxes) -> Verdict:
        return self.part.judge(Boxes(*(bound // self.size for bound in boxes)))

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return self.part.keeps(i // self.size, j // self.size)

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        if not isinstance(self.part, Cells) or min(self.size, max(block)) < 4:
            return super().tiles(boxes, block)
        # Looking a cell up is slow, so look each up once and repeat the result.
        i = (boxes.top[:, None] + np.arange(block[0])) // self.size
        j = (boxes.left[:, None] + np.arange(block[1])) // self.size
        down, across = (np.arange((side + self.size - 2) // self.size + 1) for side in block)
        cells = self.part.keeps(i[:, :1, None] + down[:, None], j[:, None, :1] + across)
        rows = np.take_along_axis(cells, (j - j[:, :1])[:, None], axis=2)
        return bitmask.pack(rows[np.arange(len(i))[:, None], i - i[:, :1]])


class Cells(Predicate):
    """Listed cells of a square grid, as sorted values of `row * side + column`."""

    def __init__(self, cells: np.ndarray, side: int) -> None:
        self.side = side
        self._levels = {0: cells}  # at level n, the occupied squares of 2**n cells a side

    def _count(
        self, level: int, row: np.ndarray, left: np.ndarray, right: np.ndarray
    ) -> np.ndarray:
        """How many occupied squares of this level each run `left` to `right` of `row` touches."""
        if level not in self._levels:
            rows, cols = np.divmod(self._levels[0], max(self.side, 1))
            squares = np.sort((rows >> level) * self.side + (cols >> level))
            self._levels[level] = squares[np.diff(squares, prepend=-1) > 0]  # np.unique is slower
        cells, start = self._levels[level], np.clip(row >> level, -1, self.side) * self.side
        end = np.searchsorted(cells, start + np.clip((right >> level) + 1, 0, self.side))
        return end - np.searchsorted(cells, start + np.clip(left >> level, 0, self.side))

    def judge(self, boxes: Boxes) -> Verdict:
        top, bottom, left, right = boxes
        # The finest level at which each box lies within two rows of squares.
        span = int((bottom - top).max(initial=0))
        level = max(span - 1, 0).bit_length()
        upper = self._count(level, top, left, right)
        lower = self._count(level, bottom, left, right) if span else upper
        every = np.zeros(len(top), bool) if level else np.minimum(upper, lower) > right - left
        return Verdict(upper + lower > 0, every)

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return self._count(0, i, j, j) > 0


class Function(Predicate):
    """A user's function of `i` and `j`, which bounds never decide."""

    calls_function = True

    def __init__(self, fn: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> None:
        self.fn = fn

    def judge(self, boxes: Boxes) -> Verdict:
        return Verdict(np.ones(len(boxes.top), bool), np.zeros(len(boxes.top), bool))

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        kept = self.fn(i, j)
        if kept.dtype.kind not in "biu":
            raise TypeError(f"from_function's fn must return booleans, got {kept.dtype}")
        if kept.dtype.kind == "i" and kept.min(initial=0) < 0:
            raise ValueError(
                f"from_function's fn must return True or 1 to keep, got {kept.min()}: "
                "pass an additive mask as bias"
            )
        shape = np.broadcast_shapes(i.shape, j.shape)
        try:
            return np.broadcast_to(kept.astype(bool, copy=False), shape)
        except ValueError:
            raise ValueError(
                f"from_function's fn must return a shape that broadcasts to {shape}, "
                f"that of i and j together, got {kept.shape}"
            ) from None
