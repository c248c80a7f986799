"""Plans chunks of attention of bounded size, whose rows hold about equally many blocks."""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

import numpy as np

from ..._layout import arithmetic
from ..._layout.arithmetic import Pair

_CHUNK_ELEMENTS = 2**27
_NEGLIGIBLE = 2**-5  # of a chunk: this much padding costs less than another chunk would
_MOST_PADDED = 1.5  # beyond that, as a multiple of the blocks without padding


class RowLengths(NamedTuple):
    """How many blocks each block row gathers."""

    each: np.ndarray  # [B or 1, H or 1, rows]
    least: int
    most: int


class ChunkSpec(NamedTuple):
    """Block rows of some heads and batch elements. The heads are whole GQA groups, or in one."""

    batch: Any  # a range, or None in a trace, whose batch may be dynamic and is never split
    heads: range
    rows: range  # or, with an `order`, positions in it that name rising rows
    order: np.ndarray | None  # depends only on the lengths of these batch elements and heads
    length: int  # in blocks, to which each row is padded
    is_padded: bool


def plan(
    lengths: RowLengths, batch: range, heads: range, gqa_size: int, cost: Callable[..., Pair]
) -> list[ChunkSpec]:
    """`cost(batch, heads)` gives the elements that a row needs, and those per block of it.

    The smallest chunk is one block row of one head of one batch element.
    """
    (per_row, per_block), rows = cost(batch, heads), range(lengths.each.shape[2])
    if len(rows) * (per_row + lengths.most * per_block) <= _NEGLIGIBLE * _CHUNK_ELEMENTS:
        return [ChunkSpec(batch, heads, rows, None, lengths.most, lengths.least < lengths.most)]
    own = lengths.each
    own = own[batch.start : batch.stop] if own.shape[0] > 1 else own
    own = own[:, heads.start : heads.stop] if own.shape[1] > 1 else own
    needed = np.maximum(own, 1)
    longest = needed.max((0, 1))
    if _is_wasteful(longest.sum(), needed.mean((0, 1)).sum(), per_block):
        by_heads = own.shape[1] > 1
    elif per_row + int(longest.max()) * per_block > _CHUNK_ELEMENTS and (
        len(batch) > 1 or len(heads) > 1
    ):
        by_heads = len(heads) > gqa_size or len(batch) == 1  # GQA groups are split last
    else:
        return list(_split_rows(batch, heads, longest, own.min((0, 1)), per_row, per_block))
    if by_heads:
        parts = [(batch, x) for x in _halves(heads, gqa_size if len(heads) > gqa_size else 1)]
    else:
        parts = [(x, heads) for x in _halves(batch, 1)]
    return [spec for part in parts for spec in plan(lengths, *part, gqa_size, cost)]


def plan_for_trace(rows: int, heads: int, length: int, per_row: int) -> list[ChunkSpec]:
    """Splits only the rows, each of which needs `per_row` elements."""
    parts = arithmetic.slices(rows, max(1, _CHUNK_ELEMENTS // 2 // per_row))
    return [ChunkSpec(None, range(heads), range(rows)[x], None, length, False) for x in parts]


def _is_wasteful(padded: float, needed: float, per_block: int) -> bool:
    return (padded - _MOST_PADDED * needed) * per_block > _NEGLIGIBLE * _CHUNK_ELEMENTS


def _halves(whole: range, unit: int) -> tuple[range, range]:
    middle = len(whole) // unit // 2 * unit
    return whole[:middle], whole[middle:]


def _split_rows(
    batch: range,
    heads: range,
    longest: np.ndarray,
    shortest: np.ndarray,
    per_row: int,
    per_block: int,
) -> Iterator[ChunkSpec]:
    """Uneven rows go together only if their lengths lie between the same powers of two."""
    if not _is_wasteful(len(longest) * int(longest.max()), longest.sum(), per_block):
        order, ends = np.arange(len(longest)), [len(longest)]
    else:
        powers = np.frexp(longest - 1)[1]
        order = powers.argsort(kind="stable")
        ends = np.unique(powers, return_counts=True)[1].cumsum().tolist()
    for start, end in zip([0, *ends], ends):
        most = int(longest[order[start:end]].max())
        step = max(1, _CHUNK_ELEMENTS // (per_row + most * per_block))
        for part in arithmetic.slices(end - start, step):
            positions = range(start, end)[part]
            rows = order[positions.start : positions.stop]
            count = int(longest[rows].max())
            is_padded = bool(shortest[rows].min() < count)
            if rows[-1] - rows[0] < len(rows):
                yield ChunkSpec(batch, heads, range(rows[0], rows[-1] + 1), None, count, is_padded)
            else:
                yield ChunkSpec(batch, heads, positions, order, count, is_padded)
