"""The meaning of each named pattern, in terms of rules."""

from __future__ import annotations

import functools
from typing import Callable

import numpy as np

from .. import limits
from .rule import And, Not, Rule, any_of
from .shapes import Band, Cells, Coarse, Documents, Function, Lines, Neighborhood, Strided
from .spec import Spec

_FAR = 4 * limits.MAX_POSITION


def rule_for(spec: Spec) -> Rule:
    return _RULES[spec.name](*spec.arguments, *map(rule_for, spec.parts))


def _band(lower: int, upper: int) -> Rule:
    return Band(-_FAR if upper < 0 else -min(upper, _FAR), _FAR if lower < 0 else min(lower, _FAR))


def _first(count: int, rows: bool) -> Rule:
    return Lines(lambda x: np.maximum(np.minimum(x, count), 0), rows)


def _global_tokens(tokens: int | tuple[int, ...]) -> Rule:
    if isinstance(tokens, int):
        return any_of([_first(tokens, rows=True), _first(tokens, rows=False)])
    below = np.array(tokens, np.int64).searchsorted
    return any_of([Lines(below, rows=True), Lines(below, rows=False)])


def _fixed(stride: int, summary: int) -> Rule:
    def summaries_below(x: np.ndarray) -> np.ndarray:
        return x // stride * summary + np.maximum(x % stride - (stride - summary), 0)

    seen = any_of([Coarse(Band(0, 0), stride), Lines(summaries_below, rows=False)])
    return And([_band(-1, 0), seen])


def _longformer(window: int, tokens: int | tuple[int, ...], dilation: int) -> Rule:
    reach = window // 2 * dilation
    return any_of([And([_band(reach, reach), Strided(dilation)]), _global_tokens(tokens)])


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step. The same on every platform and version, unlike library generators."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _draw(choices: np.ndarray, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to `count` distinct numbers below `choices[row]` for each row, by Floyd's method."""
    count = min(count, int(choices.max(initial=0)))
    streams = _mix(_mix(np.array([seed], np.uint64)) + np.arange(len(choices), dtype=np.uint64))
    picks = np.empty((count, len(choices)), np.int64)
    for step in range(count):
        highest = choices - count + step
        spread = np.maximum(highest + 1, 1).astype(np.uint64)
        pick = (_mix(streams + np.uint64(step)) % spread).astype(np.int64)
        taken = (picks[:step] == pick).any(axis=0)
        picks[step] = np.where(taken | (highest < 0), highest, pick)
    steps, rows = np.nonzero(picks >= 0)
    return rows, picks[steps, rows]


@functools.lru_cache(maxsize=8)
def _random_blocks(length: int, block: int, per_row: int, seed: int) -> Rule:
    side = -(-length // block)
    rows, cols = _draw(np.full(side, side), per_row, seed)
    return Coarse(Cells(np.sort(rows * side + cols), side), block)


@functools.lru_cache(maxsize=8)
def _bigbird(length: int, block: int, window: int, leading: int, count: int, seed: int) -> Rule:
    side, reach = -(-length // block), window // 2
    leading_inside = min(leading, side)
    window_start = np.clip(np.arange(side) - reach, leading_inside, side)
    window_size = np.clip(np.arange(side) + reach + 1, leading_inside, side) - window_start
    rows, cols = _draw(side - leading_inside - window_size, count, seed)
    cols += leading_inside
    cols += np.where(cols >= window_start[rows], window_size[rows], 0)
    parts = [
        Band(-reach, reach),
        _first(leading, rows=True),
        _first(leading, rows=False),
        Cells(np.sort(rows * side + cols), side),
    ]
    return any_of([Coarse(part, block) for part in parts])


_RULES: dict[str, Callable[..., Rule]] = {
    "&": lambda *parts: And(parts),
    "|": lambda *parts: any_of(parts),
    "~": Not,
    "band": _band,
    "bigbird": _bigbird,
    "block_diagonal": lambda size: Coarse(Band(0, 0), size),
    "causal": lambda: _band(-1, 0),
    "documents": Documents,
    "fixed": _fixed,
    "from_function": Function,
    "full": lambda: _band(-1, -1),
    "global_tokens": _global_tokens,
    "longformer": _longformer,
    "nearly_diagonal": lambda n: _band(n // 2, n // 2) if n > 0 else Band(1, 0),
    "neighborhood_2d": Neighborhood,
    "prefix_lm": lambda n: any_of([_band(-1, 0), Lines(lambda x: np.minimum(x, n), rows=False)]),
    "random_blocks": _random_blocks,
    "sliding_window": lambda size: Band(0, size - 1),
    "strided": Strided,
}
