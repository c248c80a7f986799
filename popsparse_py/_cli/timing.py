"""Holds a contest: checks that the contenders agree, then measures their time and memory."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import torch

from . import clock, heats, memory
from .clock import Run

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Peer(NamedTuple):
    name: str
    run: Run | Sequence[Run]  # given several settings of a peer, the fastest counts
    same_result: bool = True  # False if it does other work, such as plain causal attention
    is_dense: bool = False  # whether it can be named as the best dense form
    weight_bytes: int | None = None


class Contest(NamedTuple):
    """Each run returns a tensor or a tuple of them."""

    ours: Run
    peers: Sequence[Peer]
    flops: float = 0  # the useful arithmetic, to report as a share of the machine's float32 peak
    expected: Run | None = None  # an untimed reference, for when no peer gives the exact result
    comparable: Callable[[Any], Any] = lambda result: result  # applied, untimed, before checking
    dense: heats.Field | None = None  # the fastest of these joins the peers
    weight_bytes: int | None = None
    tolerance: float | None = None  # by default, what suits the dtype of our result


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Contest]
    rounds: int = 11  # unless the user asks for another number


class Memory(NamedTuple):
    peak_bytes: int | None
    weight_bytes: int | None


class Result(NamedTuple):
    seconds: float
    peer_seconds: dict[str, float]
    flops: float
    difference: float  # the largest found between results, relative to their largest magnitude
    memory: Memory
    peer_memory: dict[str, Memory]
    best_dense: str | None  # one of the peers
    dense_forms: dict[str, float | None]  # their seconds in the heat


def _difference(name: str, ours: Any, theirs: Any, tolerance: float | None) -> float:
    if not isinstance(ours, torch.Tensor):
        return max(_difference(name, a, b, tolerance) for a, b in zip(ours, theirs))
    expected = theirs.detach().float()
    difference = float((ours.detach() - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not difference <= (tolerance or _TOLERANCE.get(ours.dtype, 1e-4)):
        raise RuntimeError(f"our result differs from that of {name} by {difference:.2g}")
    return difference


def _checked(contest: Contest, entries: Sequence[tuple[Peer, Run]]) -> float:
    """Calls every contender once, which also warms it up."""
    ours = contest.comparable(contest.ours())
    if contest.expected is not None:
        entries = [*entries, (Peer("the reference", contest.expected), contest.expected)]
    differences = []
    for peer, run in entries:
        if peer.same_result:
            theirs = contest.comparable(run())
            differences.append(_difference(peer.name, ours, theirs, contest.tolerance))
        else:
            run()
    return max(differences)


def hold(
    contest: Contest,
    rounds: int,
    device: str = "cpu",
    past_heats: dict[Hashable, heats.Heat] | None = None,
    with_memory: bool = False,
) -> Result:
    """`past_heats` is filled as it goes, so that rows of the same dense work share one heat."""
    peak_bytes = memory.peak_bytes if with_memory else lambda run: None
    peers, apart, peaks = list(contest.peers), [], {}
    dense_forms: dict[str, float | None] = {}
    if contest.dense is not None:
        field, past_heats = contest.dense, {} if past_heats is None else past_heats
        if field.work not in past_heats:
            past_heats[field.work] = heats.run(field)
        winner, dense_forms = past_heats[field.work]
        form = next(form for form in field.forms if form.name == winner)
        call = form.build()
        peaks[winner] = peak_bytes(call)  # now, before it has a pool to draw on
        peers.append(Peer(winner, call, field.same_result, True, form.weight_bytes))
        if form.own_threads:
            apart.append(call)
    entries = [
        (peer, run) for peer in peers for run in ([peer.run] if callable(peer.run) else peer.run)
    ]
    difference = _checked(contest, entries)
    if apart:
        clock.settle()
    times = clock.in_turn([contest.ours, *(run for _, run in entries)], rounds, device, apart)
    seconds, *others = map(statistics.median, times)
    peer_seconds, peer_memory = {}, {}
    for peer in peers:
        settings = [(taken, run) for taken, (own, run) in zip(others, entries) if own is peer]
        peer_seconds[peer.name], fastest = min(settings, key=lambda setting: setting[0])
        peak = peaks[peer.name] if peer.name in peaks else peak_bytes(fastest)
        peer_memory[peer.name] = Memory(peak, peer.weight_bytes)
    dense = [peer.name for peer in peers if peer.is_dense]
    return Result(
        seconds,
        peer_seconds,
        contest.flops,
        difference,
        Memory(peak_bytes(contest.ours), contest.weight_bytes),
        peer_memory,
        min(dense, key=peer_seconds.__getitem__, default=None),
        dense_forms,
    )
