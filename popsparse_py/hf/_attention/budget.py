"""The top-k budget of `select="auto"`, which follows each query's position."""

from __future__ import annotations

import functools
import itertools

from ...selection import TopK

AUTO = "auto"
# The budget changes at multiples of this position. Before the first, selection would not pay.
STEP = 2048
# The last queries of a call ask the question, and decoded ones answer it, so they get more keys.
TAIL = 64


@functools.lru_cache(64)
def selector(step: int, in_tail: bool) -> TopK | None:
    """For the queries from position `step * STEP`. None means exact attention."""
    keys = max(1024, (step + 1) * STEP // 8)
    if in_tail:
        keys *= 2
    return None if step * STEP < 2 * keys else TopK(keys, shared=in_tail)


def runs(first: int, count: int, tail: int) -> list[tuple[int, TopK | None]]:
    """Splits `count` queries from position `first` into runs: each one's length and selector."""
    end = first + count
    edges = {first, max(end - tail, first), end, *range(first - first % STEP + STEP, end, STEP)}
    starts = sorted(edges)
    pieces = [
        (stop - start, selector(max(start, 0) // STEP, start >= end - tail))
        for start, stop in zip(starts, starts[1:])
    ]
    groups = itertools.groupby(pieces, lambda piece: piece[1])
    return [(sum(length for length, _ in group), select) for select, group in groups]
