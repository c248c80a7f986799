"""The base class of predicates on positions, and their combinations: `&`, `|`, `~` and shifts."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from .. import bitmask
from ..arithmetic import Pair


class Verdict(NamedTuple):
    """What the bounds of boxes show, as bool `[boxes]`."""

    some: np.ndarray  # the box may hold a kept element
    every: np.ndarray  # all of its elements are certainly kept


class Boxes(NamedTuple):
    """Rectangles of positions, with inclusive bounds: int64 `[boxes]` each."""

    top: np.ndarray
    bottom: np.ndarray
    left: np.ndarray
    right: np.ndarray

    def take(self, which: np.ndarray) -> Boxes:
        return Boxes(self.top[which], self.bottom[which], self.left[which], self.right[which])


class Predicate:
    """A set of positions `(i, j)`. A subclass defines `judge`, and `keeps` or `tiles`."""

    calls_function = False  # whether it calls a user's function, which is slow

    def judge(self, boxes: Boxes) -> Verdict:
        """Classifies boxes from their bounds. Leaving a box undecided is safe, and costs time."""
        raise NotImplementedError

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Bool, in a shape that broadcasts with the int64 positions `i` and `j`."""
        raise NotImplementedError

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        """Packed, uint8 `[boxes, bytes]`. Bits beyond a box smaller than `block` are arbitrary."""
        i = np.minimum(boxes.top[:, None] + np.arange(block[0]), boxes.bottom[:, None])
        j = np.minimum(boxes.left[:, None] + np.arange(block[1]), boxes.right[:, None])
        kept = self.keeps(i[:, :, None], j[:, None, :])
        return bitmask.pack(np.broadcast_to(kept, (len(i), *block)))


class Not(Predicate):
    def __init__(self, part: Predicate) -> None:
        self.part = part
        self.calls_function = part.calls_function

    def judge(self, boxes: Boxes) -> Verdict:
        some, every = self.part.judge(boxes)
        return Verdict(~every, ~some)

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        return ~self.part.tiles(boxes, block)


class And(Predicate):
    def __init__(self, parts: Sequence[Predicate]) -> None:
        # Users' functions go last, so that they skip the blocks that the other parts decide.
        self.parts = sorted(parts, key=lambda part: part.calls_function)
        self.calls_function = self.parts[-1].calls_function

    def judge(self, boxes: Boxes) -> Verdict:
        some, every = self.parts[0].judge(boxes)
        for part in self.parts[1:]:
            part_some, part_every = part.judge(boxes)
            some, every = some & part_some, every & part_every
        return Verdict(some, every)

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        tiles = np.repeat(bitmask.full(block), len(boxes.top), axis=0)
        for part in self.parts:
            matters = ~part.judge(boxes).every
            if part.calls_function:
                matters &= tiles.any(axis=1)
            if matters.all():
                tiles &= part.tiles(boxes, block)
            elif matters.any():
                tiles[matters] &= part.tiles(boxes.take(matters), block)
        return tiles


class Shifted(Predicate):
    """`part` at `(i - n, j - n)`, where neither is negative."""

    def __init__(self, n: int, part: Predicate) -> None:
        self.n, self.part = n, part
        self.calls_function = part.calls_function

    def _for_part(self, boxes: Boxes) -> Boxes:
        return Boxes(*(np.maximum(bound - self.n, 0) for bound in boxes))

    def _reaches(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        return np.minimum(i, j) >= self.n

    def judge(self, boxes: Boxes) -> Verdict:
        some, every = self.part.judge(self._for_part(boxes))
        return Verdict(
            some & self._reaches(boxes.bottom, boxes.right),
            every & self._reaches(boxes.top, boxes.left),
        )

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        tiles = np.zeros((len(boxes.top), bitmask.byte_count(block)), np.uint8)
        reached = self._reaches(boxes.bottom, boxes.right)
        if reached.any():
            tiles[reached] = self.part.tiles(self._for_part(boxes.take(reached)), block)
        # The tile of a box that was cut off starts at the cut, so move it into place.
        cut = np.flatnonzero(reached & ~self._reaches(boxes.top, boxes.left))
        i = np.arange(block[0])[:, None] - np.maximum(self.n - boxes.top[cut, None, None], 0)
        j = np.arange(block[1]) - np.maximum(self.n - boxes.left[cut, None, None], 0)
        moved = bitmask.unpack(tiles[cut], block)[np.arange(len(cut))[:, None, None], i, j]
        tiles[cut] = bitmask.pack(moved & (i >= 0) & (j >= 0))
        return tiles


def any_of(parts: Sequence[Predicate]) -> Predicate:
    return Not(And([Not(part) for part in parts]))
