"""The meaning of each named pattern, in terms of predicates."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple, Sequence

import numpy as np

from .. import arithmetic, limits
from . import random_choice
from .neighborhood import neighborhood
from .predicates import And, Boxes, Not, Predicate, any_of
from .primitives import Band, Cells, Coarse, Documents, Function, Lines, Strided
from .spec import Spec

_FAR = 4 * limits.MAX_POSITION  # past any `i - j`
_DRAWS_AT_ONCE = 2**16


class Region(NamedTuple):
    """A rectangle of positions on which a predicate will be evaluated."""

    rows: range
    cols: range


def predicate_for(spec: Spec, regions: Sequence[Region]) -> Predicate:
    """Returns the predicate of a pattern, which is valid only inside these regions."""
    if spec.name in _RANDOM_PREDICATES:
        length, block, *others = spec.arguments
        side = -(-length // block)
        in_blocks = {Region(*(_blocks_of(run, block, side) for run in both)) for both in regions}
        return _RANDOM_PREDICATES[spec.name](frozenset(in_blocks), side, block, *others)
    return _PREDICATES[spec.name](
        *spec.arguments, *(predicate_for(part, regions) for part in spec.parts)
    )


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


def _drawn_cells(
    regions: frozenset[Region], side: int, count: int, draw: Callable[[np.ndarray], np.ndarray]
) -> Predicate:
    """`draw` gives `[n, count]` columns for `[n]` rows. Negative ones stand for none."""
    cells, next_row = [np.zeros(0, np.int64)], 0
    left = min(region.cols.start for region in regions)
    right = max(region.cols.stop for region in regions)
    for run in sorted((region.rows for region in regions), key=lambda run: run.start):
        new_rows = range(max(run.start, next_row), run.stop if count and left < right else 0)
        next_row = max(next_row, run.stop)
        for part in arithmetic.slices(len(new_rows), max(1, _DRAWS_AT_ONCE // max(count, 1))):
            rows = np.arange(new_rows[part].start, new_rows[part].stop)
            cols = draw(rows)
            cells.append(np.sort((rows[:, None] * side + cols)[(cols >= left) & (cols < right)]))
    return Cells(np.concatenate(cells), side)


@functools.lru_cache(maxsize=8)  # decoding asks for the same blocks many times in a row
def _random_blocks(
    regions: frozenset[Region], side: int, block: int, count: int, seed: int
) -> Predicate:
    count = min(count, side)

    def draw(rows: np.ndarray) -> np.ndarray:
        return random_choice.draw(rows, np.full(len(rows), side), count, seed)

    return Coarse(_drawn_cells(regions, side, count, draw), block)


@functools.lru_cache(maxsize=8)
def _bigbird(
    regions: frozenset[Region],
    side: int,
    block: int,
    window: int,
    leading: int,
    count: int,
    seed: int,
) -> Predicate:
    reach, first_free, count = window // 2, min(leading, side), min(count, side)

    def draw(rows: np.ndarray) -> np.ndarray:
        """Numbers the columns that are neither global nor in the window, and draws from those."""
        window_start = np.clip(rows - reach, first_free, side)
        window_size = np.clip(rows + reach + 1, first_free, side) - window_start
        drawn = random_choice.draw(rows, side - first_free - window_size, count, seed)
        cols = drawn + first_free
        cols += np.where(cols >= window_start[:, None], window_size[:, None], 0)
        return np.where(drawn < 0, -1, cols)

    parts = [Band(-reach, reach), *_global_lines(leading), _drawn_cells(regions, side, count, draw)]
    return any_of([Coarse(part, block) for part in parts])


# These take the regions and the length, both counted in blocks, and then the other arguments.
_RANDOM_PREDICATES: dict[str, Callable[..., Predicate]] = {
    "bigbird": _bigbird,
    "random_blocks": _random_blocks,
}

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
    "neighborhood_2d": lambda height, width, kernel: neighborhood((height, width), kernel),
    "neighborhood_3d": lambda frames, height, width, kernel: neighborhood(
        (frames, height, width), kernel
    ),
    "prefix_lm": lambda n: any_of([_band(-1, 0), Lines(1, lambda x: np.minimum(x, n))]),
    "sliding_window": lambda size: Band(0, size - 1),
    "strided": Strided,
}
