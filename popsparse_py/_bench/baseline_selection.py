"""Finds the fastest of several dense implementations, to serve as a baseline."""

from __future__ import annotations

import math
import statistics
from typing import Callable, Hashable, NamedTuple, Sequence

from . import timing
from .timing import Run

SAMPLE = 32  # a variant's sample is about this many times less work
_DECIDING_ROUNDS = 5
_FIRST_CALL_SECONDS = 0.25  # allowed for what only a first call does, such as generating code


class Variant(NamedTuple):
    name: str
    build: Callable[[], Run]  # does all that a user could do beforehand, such as packing weights
    build_sample: Callable[[], Run]
    weight_bytes: int | None = None
    own_threads: bool = False


class Candidates(NamedTuple):
    work: Hashable  # the cache key: sizes and dtypes, but no values
    variants: Sequence[Variant]  # the first runs in full, so it must not be a very slow one
    same_result: bool = True


def _fails_on_sample(variant: Variant, best: float) -> bool:
    """Without the instructions that a variant needs, one full-size call can take a minute."""
    sample, limit = variant.build_sample(), 8 * best / SAMPLE + 0.02
    timing.settle()
    return all(timing.seconds(sample) > limit for _ in range(2))


def run(candidates: Candidates) -> tuple[str, dict[str, float | None]]:
    """Returns the winner, and each variant's seconds: None if it was dropped on its sample.

    Very slow variants are dropped after one trial, and slow ones after two rounds.
    """
    seconds: dict[str, float | None] = {variant.name: None for variant in candidates.variants}
    remaining: dict[str, Run] = {}
    best, apart = math.inf, []
    for variant in candidates.variants:
        if remaining and _fails_on_sample(variant, best):
            continue
        call = variant.build()
        timing.settle()
        first = seconds[variant.name] = timing.seconds(call)
        if first < 3 * best + _FIRST_CALL_SECONDS:
            remaining[variant.name], best = call, min(best, first)
            apart += [call] if variant.own_threads else []
    timing.settle()
    times = dict(zip(remaining, timing.interleaved(list(remaining.values()), 2, apart=apart)))
    best = min(map(min, times.values()))
    close = [name for name in remaining if min(times[name]) < 1.5 * best]
    if len(close) > 1:
        later = timing.interleaved([remaining[x] for x in close], _DECIDING_ROUNDS, apart=apart)
        for name, more in zip(close, later):
            times[name] += more
    medians = {name: statistics.median(own) for name, own in times.items()}
    return min(close, key=medians.__getitem__), {**seconds, **medians}
