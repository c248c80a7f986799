"""The meaning of each named pattern, in terms of predicates."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

import numpy as np

from .. import arithmetic, limits
from . import random_choice
from .neighborhood import neighborhood
from .predicates import And, Boxes, Not, Predicate, Shifted, any_of
from .primitives import Band, Cells, Coarse, Documents, Function, Lines, Strided
from .spec import RANDOM, Spec

_FAR = 4 * limits.MAX_POSITION  # past any `i - j`
_DRAWS_AT_ONCE = 2**16


class Region(NamedTuple):
    """A rectangle of positions on which a predicate will be evaluated."""

    rows: range
    cols: range


def predicate_for(spec: Spec, regions: Sequence[Region]) -> Predicate:
    """Returns the predicate of a pattern, which is valid only inside these regions."""
    if spec.name in RANDOM:
        length, block = spec.arguments[:2]
        side = -(-length // block)
        in_blocks = {Region(*(_blocks_of(run, block, side) for run in both)) for both in regions}
        return _random(spec, side, frozenset(in_blocks))
    if spec.name == "shifted":
        (n,) = spec.arguments
        regions = [Region(*(_shifted_back(run, n) for run in both)) for both in regions]
    parts = (predicate_for(part, regions) for part in spec.parts)
    return _PREDICATES[spec.name](*spec.arguments, *parts)


def columns_in_use(specs: Sequence[Spec], first_row: int, cols: np.ndarray) -> np.ndarray:
    """Bool like the sorted `cols`. False where no row from `first_row` on can keep that column."""
    in_use = np.zeros(len(cols), bool)
    if len(cols):
        rows = range(first_row, limits.MAX_POSITION)
        boxes = Boxes(np.full_like(cols, rows[0]), np.full_like(cols, rows[-1]), cols, cols)
        region = Region(rows, range(cols[0], cols[-1] + 1))
        for spec in set(specs):
            in_use |= predicate_for(spec, [region]).judge(boxes).some
    return in_use


def _shifted_back(positions: range, n: int) -> range:
    return range(max(positions.start - n, 0), max(positions.stop - n, 0))


def _blocks_of(positions: range, block: int, side: int) -> range:
    """The blocks, among the first `side`, that hold these positions."""
    start = min(max(positions.start // block, 0), side)
    return range(start, min(max(-(-positions.stop // block), start), side))


def _band(lower: int, upper: int) -> Predicate:
    return Band(-_FAR if upper < 0 else -min(upper, _FAR), _FAR if lower < 0 else min(lower, _FAR))


def _global_lines(tokens: int | tuple[int, ...]) -> list[Predicate]:
    def among_first(x: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(x, tokens), 0)

    below = among_first if isinstance(tokens, int) else np.array(tokens, np.int64).searchsorted
    return [Lines(0, below), Lines(1, below)]


def _fixed(stride: int, summary: int) -> Predicate:
    def summaries_below(x: np.ndarray) -> np.ndarray:
        return x // stride * summary + np.maximum(x % stride - (stride - summary), 0)

    seen = any_of([Coarse(Band(0, 0), stride), Lines(1, summaries_below)])
    return And([_band(-1, 0), seen])


def _longformer(window: int, tokens: int | tuple[int, ...], dilation: int) -> Predicate:
    reach = window // 2 * dilation
    return any_of([And([_band(reach, reach), Strided(dilation)]), *_global_lines(tokens)])


@functools.lru_cache(maxsize=8)  # decoding asks for the same blocks many times in a row
def _random(spec: Spec, side: int, regions: frozenset[Region]) -> Predicate:
    """`bigbird`, or `random_blocks`, which is that without a window and global blocks.

    `side` and `regions` count the pattern's own blocks. Only the regions' rows are drawn.
    """
    _, block, *fixed, count, seed = spec.arguments
    window, leading = fixed or (0, 0)
    reach, first_free, count = window // 2, min(leading, side), min(count, side)
    cells, next_row = [np.zeros(0, np.int64)], 0
    left = min(region.cols.start for region in regions)
    right = max(region.cols.stop for region in regions)
    for run in sorted((region.rows for region in regions), key=lambda run: run.start):
        new_rows = range(max(run.start, next_row), run.stop if count and left < right else 0)
        next_row = max(next_row, run.stop)
        for part in arithmetic.slices(len(new_rows), max(1, _DRAWS_AT_ONCE // max(count, 1))):
            rows = np.arange(new_rows[part].start, new_rows[part].stop)
            # Draw among the columns that are neither global nor in the window.
            start = np.clip(rows - reach, first_free, side)
            size = np.clip(rows - reach + window, first_free, side) - start
            cols = random_choice.draw(rows, side - first_free - size, count, seed) + first_free
            if window:
                cols += np.where(cols >= start[:, None], size[:, None], 0)
            kept = (cols >= max(left, first_free)) & (cols < right)
            cells.append(np.sort((rows[:, None] * side + cols)[kept]))
    drawn = Cells(np.concatenate(cells), side)
    if not window:
        return Coarse(drawn, block)
    return any_of([Coarse(x, block) for x in [Band(-reach, reach), *_global_lines(leading), drawn]])


_PREDICATES: dict[str, Callable[..., Predicate]] = {
    "&": lambda *parts: And(parts),
    "|": lambda *parts: any_of(parts),
    "~": Not,
    "band": _band,
    "block_diagonal": lambda size: Coarse(Band(0, 0), size),
    "causal": lambda: _band(-1, 0),
    "documents": Documents,
    "fixed": _fixed,
    "from_function": Function,
    "full": lambda: _band(-1, -1),
    "global_tokens": lambda tokens: any_of(_global_lines(tokens)),
    "longformer": _longformer,
    "nearly_diagonal": lambda n: _band(n // 2, n // 2) if n > 0 else Band(1, 0),
    "neighborhood_2d": neighborhood,
    "neighborhood_3d": neighborhood,
    "prefix_lm": lambda n: any_of([_band(-1, 0), Lines(1, lambda x: np.minimum(x, n))]),
    "shifted": Shifted,
    "sliding_window": lambda size: Band(0, size - 1),
    "strided": Strided,
}
