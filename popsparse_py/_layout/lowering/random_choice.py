"""The random blocks of `random_blocks` and `bigbird`.

Each row has its own stream of numbers, so any rows can be drawn without the others. It does not use
NumPy's generators, since a seed must give the same pattern on every platform and in every release.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..index import Geometry
from .spec import Spec


def mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step, from 64-bit integers to uint64."""
    x = x.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draw(rows: np.ndarray, choices: np.ndarray, count: int, seed: int) -> np.ndarray:
    """int64 `[n, count]`: distinct numbers below `choices` `[n]`, for each of `rows` `[n]`.

    A row with fewer than `count` choices gets them all, and negative numbers in its other places.

    This is Floyd's method. Each step tries a number up to its `highest`, which grows by one each
    time. If that number is already taken, the step takes its `highest`, which cannot be.
    """
    steps = np.arange(count)
    highest = (choices - count)[:, None] + steps
    streams = mix(mix(np.array([seed], np.uint64)) + rows.astype(np.uint64))
    hashes = mix(streams[:, None] + steps.astype(np.uint64))
    tried = (hashes % np.maximum(highest + 1, 1).astype(np.uint64)).astype(np.int64)
    takes_all = (choices <= count)[:, None]
    return np.where(takes_all | _already_taken(tried, highest[:, :1]), highest, tried)


def _already_taken(tried: np.ndarray, first_highest: np.ndarray) -> np.ndarray:
    """Bool `[n, count]`, like `tried`, for all steps at once. `first_highest` is `[n, 1]`."""
    count = tried.shape[1]
    steps, taken = np.arange(count), np.zeros(tried.shape, bool)
    # A number is taken if an earlier step tried it...
    number, step = np.divmod(np.sort(tried * count + steps), max(count, 1))
    row, place = np.nonzero(number[:, 1:] == number[:, :-1])
    taken[row, step[row, place + 1]] = True
    # ...or if it is the `highest` of an earlier step that fell back on it.
    earlier = tried - first_highest
    row, step = np.nonzero(~taken & (earlier >= 0) & (earlier < steps))
    while (follows := taken[row, earlier[row, step]]).any():
        taken[row[follows], step[follows]] = True
        row, step = row[~follows], step[~follows]
    return taken


class CellsOfBlock(NamedTuple):
    """A model of the random blocks, or cells, in one block of a layout: independent coin flips."""

    total: int
    most_drawn: int
    chance: float

    @staticmethod
    def of(spec: Spec, geometry: Geometry) -> CellsOfBlock:
        length, size, *_, per_row, _ = spec.arguments
        down, across = (max(min(x) // size, 1) for x in zip(geometry.block, geometry.shape))
        chance = min(per_row / max(-(-length // size), 1), 1)
        return CellsOfBlock(down * across, down * min(per_row, across), chance)

    def expected_distinct(self, blocks: int) -> float:
        """The expected number of distinct tiles among so many blocks."""
        n, p, tiles = self.total, self.chance, 0.0
        spread = 6 * math.sqrt(n * p * (1 - p)) + 8
        most = min(int(n * p + spread), self.most_drawn, n)
        likely = range(max(int(n * p - spread), 0), most + 1)
        for k in likely if 0 < p < 1 else ():  # the tiles with k drawn cells
            log_tiles = math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
            log_chance = k * math.log(p) + (n - k) * math.log1p(-p)
            uses = max(blocks * math.exp(log_chance), 1e-12)  # of each such tile, on average
            tiles += blocks * math.exp(log_tiles + log_chance) * -math.expm1(-uses) / uses
        return tiles
