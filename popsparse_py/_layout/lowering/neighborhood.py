"""Neighborhoods in a grid of any number of axes, flattened with the last axis running fastest."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import bitmask
from ..arithmetic import Pair
from .predicates import And, Boxes, Predicate, Verdict
from .primitives import Documents


def neighborhood(*arguments: Any) -> Predicate:
    *sides, kernel = arguments
    windows = [
        _Window(side, math.prod(sides[axis + 1 :]), size)
        for axis, (side, size) in enumerate(zip(sides, kernel))
        if size < side
    ]
    return And([Documents([math.prod(sides)]), *windows])  # nothing is kept past the grid


class _Window(Predicate):
    """Along one axis, the key is among the `size` coordinates nearest to the query's.

    The axis has `side` coordinates, and a step along it is `stride` positions.
    """

    def __init__(self, side: int, stride: int, size: int) -> None:
        self.side, self.stride, self.size = side, stride, size
        self.period = side * stride

    def _coordinate(self, position: np.ndarray) -> np.ndarray:
        return position // self.stride % self.side

    def _start(self, center: np.ndarray) -> np.ndarray:
        """The first coordinate of the window, which shifts inwards at a border."""
        return np.minimum(np.maximum(center - self.size // 2, 0), self.side - self.size)

    def _span(self, first: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest coordinate in each run of positions."""
        wraps = first // self.period != last // self.period
        least = np.where(wraps, 0, self._coordinate(first))
        return least, np.where(wraps, self.side - 1, self._coordinate(last))

    def judge(self, boxes: Boxes) -> Verdict:
        earliest, latest = map(self._start, self._span(boxes.top, boxes.bottom))
        first_key, last_key = self._span(boxes.left, boxes.right)
        return Verdict(
            some=(last_key >= earliest) & (first_key < latest + self.size),
            every=(first_key >= latest) & (last_key < earliest + self.size),
        )

    def keeps(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        start, key = self._start(self._coordinate(i)), self._coordinate(j)
        return (key >= start) & (key < start + self.size)

    def tiles(self, boxes: Boxes, block: Pair) -> np.ndarray:
        """Looks up whole rows of bits, which is many times quicker than judging each element.

        Every query's row is the same repeating sequence, shifted to the start of its window.
        """
        height, width = block
        if width % 8 or 2 * self.period > len(boxes.top) * height:  # a table would not pay
            return super().tiles(boxes, block)
        sequence = np.arange(-self.period, self.period + width) % self.period
        rows = sliding_window_view(sequence < self.size * self.stride, width)
        table = np.packbits(rows, axis=1, bitorder="little")
        tops, which = np.unique(boxes.top, return_inverse=True)
        starts = self._start(self._coordinate(tops[:, None] + np.arange(height))) * self.stride
        shifts = (boxes.left % self.period + self.period)[:, None] - starts[which]
        tiles = np.zeros((len(shifts), bitmask.byte_count(block)), np.uint8)
        tiles[:, : height * width // 8] = table.take(shifts, axis=0).reshape(len(shifts), -1)
        return tiles
