"""Times contenders in turn in one process, so that noise falls on all alike."""

from __future__ import annotations

import statistics
import time
from typing import Any, Callable, NamedTuple, Sequence

import torch

Run = Callable[[], Any]

_BURST_SECONDS = 0.02
_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Peer(NamedTuple):
    name: str
    run: Run | Sequence[Run]  # given several settings of a peer, the fastest counts
    same_result: bool = True  # False if it does other work, such as plain causal attention


class Contest(NamedTuple):
    """Each run returns a tensor or a tuple of them."""

    ours: Run
    peers: Sequence[Peer]
    flops: float = 0  # the useful arithmetic, to report as a share of the machine's peak
    expected: Run | None = None  # an untimed reference, for when no peer gives the same result
    comparable: Callable[[Any], Any] = lambda result: result  # applied, untimed, before checking


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Contest]


class Result(NamedTuple):
    seconds: float
    peer_seconds: dict[str, float]
    flops: float
    difference: float  # the largest found between results, relative to their largest magnitude


def _burst(run: Run, calls: int, device: str) -> float:
    """Seconds for one call."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def medians(runs: Sequence[Run], rounds: int, device: str = "cpu") -> list[float]:
    """Quick runs are timed in bursts, after a call that warms the caches."""
    calls = []
    for run in runs:
        run()
        calls.append(max(1, int(_BURST_SECONDS / _burst(run, 1, device))))
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, count, own in zip(runs, calls, times):
            if count > 1:
                run()
            own.append(_burst(run, count, device))
    return [statistics.median(own) for own in times]


def _difference(name: str, ours: Any, theirs: Any) -> float:
    if not isinstance(ours, torch.Tensor):
        return max(_difference(name, a, b) for a, b in zip(ours, theirs))
    expected = theirs.detach().float()
    difference = float((ours.detach() - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not difference <= _TOLERANCE.get(ours.dtype, 1e-4):
        raise RuntimeError(f"our result differs from that of {name} by {difference:.2g}")
    return difference


def hold(contest: Contest, rounds: int, device: str = "cpu") -> Result:
    entries = [
        (peer, run)
        for peer in contest.peers
        for run in ([peer.run] if callable(peer.run) else peer.run)
    ]
    references = [(peer.name, run) for peer, run in entries if peer.same_result]
    if contest.expected is not None:
        references.append(("the reference", contest.expected))
    ours = contest.comparable(contest.ours())
    difference = max(_difference(name, ours, contest.comparable(run())) for name, run in references)
    del ours
    seconds, *others = medians([contest.ours, *(run for _, run in entries)], rounds, device)
    peer_seconds: dict[str, float] = {}
    for (peer, _), taken in zip(entries, others):
        peer_seconds[peer.name] = min(taken, peer_seconds.get(peer.name, taken))
    return Result(seconds, peer_seconds, contest.flops, difference)
