"""The top-k budget of `optimize(keys="auto")`, which follows each query's position."""

from __future__ import annotations

import functools
import itertools

from ...selection import TopK

AUTO = "auto"
# The budget changes at multiples of this position. Before the first, selection would not pay.
STEP = 2048
# The last queries of a prompt ask the question, so they attend to every key.
TAIL = 64


@functools.lru_cache(64)
def selector(step: int, score: str = "mean") -> TopK | None:
    """For the queries from position `step * STEP`. None means exact attention."""
    return TopK(max(1024, (step + 1) * STEP * 3 // 16), score=score) if step > 0 else None


def for_decoding(position: int, group: int) -> TopK | None:
    """Exact attention reads each key once for a GQA `group`, but a selection once for each head."""
    # A step that copies from the prompt needs one key, which a block's mean would hide.
    select = selector(position // STEP, "bound")
    return select if select is not None and position > (group + 1) * select.keys else None


def runs(first: int, count: int, drafts: int, group: int) -> list[tuple[int, TopK | None]]:
    """Splits `count` queries from position `first` into runs: each one's length and selector.

    The last `drafts`, and a single query before them, attend as they would in decoding steps.
    """
    end = first + count
    decoded = end - drafts if count - drafts > 1 else first
    tail = max(decoded - TAIL, first)
    edges = sorted({first, tail, *range(first - first % STEP + STEP, tail, STEP)})
    pieces = [(stop - start, selector(start // STEP)) for start, stop in zip(edges, edges[1:])]
    pieces += [(decoded - tail, None), *((1, for_decoding(n, group)) for n in range(decoded, end))]
    groups = itertools.groupby((x for x in pieces if x[0]), lambda piece: piece[1])
    return [(sum(length for length, _ in same), select) for select, same in groups]
