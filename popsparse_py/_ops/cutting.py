"""Cuts attention into pieces of bounded size, in which each row lists about as many blocks."""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple

import numpy as np

from .._layout import arithmetic
from .._layout.arithmetic import Pair

_ELEMENTS_AT_ONCE = 2**27
_NEGLIGIBLE = 2**-5  # of those: padding that costs less than another piece would
_MOST_PADDED = 1.5  # beyond that, as a multiple of the blocks that are listed


class Lengths(NamedTuple):
    """How many blocks the rows list."""

    each: np.ndarray  # [B or 1, H or 1, rows]
    least: int
    most: int


class Cut(NamedTuple):
    """Some rows of some heads of some samples. The heads are whole key heads, or part of one."""

    samples: range
    heads: range
    rows: range  # of `order`, if there is one. The rows that they name rise.
    order: np.ndarray | None  # it depends on nothing but these samples' and heads' lengths
    length: int  # in blocks, to which each list is padded
    is_padded: bool


def cuts(
    lengths: Lengths, samples: range, heads: range, sharing: int, cost: Callable[..., Pair]
) -> list[Cut]:
    """`cost(samples, heads)` gives the elements that a row needs, and those for each of its blocks.

    `sharing` heads have one key head. No piece is less than one row of one head of one sample.
    """
    (per_row, per_block), rows = cost(samples, heads), range(lengths.each.shape[2])
    if len(rows) * (per_row + lengths.most * per_block) <= _NEGLIGIBLE * _ELEMENTS_AT_ONCE:
        return [Cut(samples, heads, rows, None, lengths.most, lengths.least < lengths.most)]
    own = lengths.each
    own = own[samples.start : samples.stop] if own.shape[0] > 1 else own
    own = own[:, heads.start : heads.stop] if own.shape[1] > 1 else own
    listed = np.maximum(own, 1)
    longest = listed.max((0, 1))
    if _is_wasteful(longest.sum(), listed.mean((0, 1)).sum(), per_block):
        by_heads = own.shape[1] > 1
    elif per_row + int(longest.max()) * per_block > _ELEMENTS_AT_ONCE and (
        len(samples) > 1 or len(heads) > 1
    ):
        by_heads = len(heads) > sharing or len(samples) == 1  # shared keys are parted last
    else:
        return list(_of_rows(samples, heads, longest, own.min((0, 1)), per_row, per_block))
    if by_heads:
        parts = [(samples, x) for x in _halves(heads, sharing if len(heads) > sharing else 1)]
    else:
        parts = [(x, heads) for x in _halves(samples, 1)]
    return [cut for part in parts for cut in cuts(lengths, *part, sharing, cost)]


def _is_wasteful(padded: float, listed: float, per_block: int) -> bool:
    return (padded - _MOST_PADDED * listed) * per_block > _NEGLIGIBLE * _ELEMENTS_AT_ONCE


def _halves(whole: range, unit: int) -> tuple[range, range]:
    middle = len(whole) // unit // 2 * unit
    return whole[:middle], whole[middle:]


def _of_rows(
    samples: range,
    heads: range,
    longest: np.ndarray,
    shortest: np.ndarray,
    per_row: int,
    per_block: int,
) -> Iterator[Cut]:
    """Uneven rows go together only if their lengths lie between the same powers of two."""
    if not _is_wasteful(len(longest) * int(longest.max()), longest.sum(), per_block):
        order, ends = np.arange(len(longest)), [len(longest)]
    else:
        powers = np.frexp(longest - 1)[1]
        order = powers.argsort(kind="stable")
        ends = np.unique(powers, return_counts=True)[1].cumsum().tolist()
    for start, end in zip([0, *ends], ends):
        most = int(longest[order[start:end]].max())
        step = max(1, _ELEMENTS_AT_ONCE // (per_row + most * per_block))
        for part in arithmetic.slices(end - start, step):
            places = range(start, end)[part]
            rows = order[places.start : places.stop]
            count = int(longest[rows].max())
            is_padded = bool(shortest[rows].min() < count)
            if rows[-1] - rows[0] < len(rows):
                yield Cut(samples, heads, range(rows[0], rows[-1] + 1), None, count, is_padded)
            else:
                yield Cut(samples, heads, places, order, count, is_padded)
