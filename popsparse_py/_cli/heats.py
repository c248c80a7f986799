"""Finds the fastest of several dense forms of the same work, which then goes on to meet ours."""

from __future__ import annotations

import math
import statistics
from typing import Callable, Hashable, NamedTuple, Sequence

from . import clock
from .clock import Run

SAMPLE = 32  # a form's sample is about this many times less work
_DECIDING_ROUNDS = 5
_FIRST_CALL_SECONDS = 0.25  # allowed for what only a first call does, such as generating code


class Form(NamedTuple):
    name: str
    build: Callable[[], Run]  # does all that a user could do beforehand, such as packing weights
    build_sample: Callable[[], Run]
    weight_bytes: int | None = None
    own_threads: bool = False


class Field(NamedTuple):
    work: Hashable  # equal for fields that take the same time: sizes and types, but no values
    forms: Sequence[Form]  # the first is called in full, so it must not be a hopeless one
    same_result: bool = True


class Heat(NamedTuple):
    winner: str
    seconds: dict[str, float | None]  # None for a form that was dropped on its sample


def _fails_on_sample(form: Form, best: float) -> bool:
    """Where the processor lacks a form's instructions, one whole call can take a minute."""
    sample, limit = form.build_sample(), 8 * best / SAMPLE + 0.02
    clock.settle()
    return all(clock.seconds(sample) > limit for _ in range(2))


def run(field: Field) -> Heat:
    """Drops the hopeless forms at a first trial and the slow ones after two rounds."""
    seconds: dict[str, float | None] = {form.name: None for form in field.forms}
    standing: dict[str, Run] = {}
    best = math.inf
    for form in field.forms:
        if standing and _fails_on_sample(form, best):
            continue
        call = form.build()
        clock.settle()
        first = seconds[form.name] = clock.seconds(call)
        if first < 3 * best + _FIRST_CALL_SECONDS:
            standing[form.name], best = call, min(best, first)
    clock.settle()
    apart = [standing[x.name] for x in field.forms if x.own_threads and x.name in standing]
    times = dict(zip(standing, clock.in_turn(list(standing.values()), 2, apart=apart)))
    best = min(map(min, times.values()))
    close = [name for name in standing if min(times[name]) < 1.5 * best]
    if len(close) > 1:
        later = clock.in_turn([standing[name] for name in close], _DECIDING_ROUNDS, apart=apart)
        for name, more in zip(close, later):
            times[name] += more
    medians = {name: statistics.median(own) for name, own in times.items()}
    return Heat(min(close, key=medians.__getitem__), {**seconds, **medians})
