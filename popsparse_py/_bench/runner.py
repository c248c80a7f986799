"""Runs a benchmark: checks that all results agree, then measures time and memory."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Hashable, NamedTuple, Sequence

import torch

from . import baseline_selection, memory, timing
from .timing import Run

_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Baseline(NamedTuple):
    name: str
    run: Run | Sequence[Run]  # given several settings of a peer, the fastest counts
    same_result: bool = True  # False if it does other work, such as plain causal attention
    is_dense: bool = False  # whether it can be named as the best dense variant
    weight_bytes: int | None = None


class Benchmark(NamedTuple):
    """Each run returns a tensor or a tuple of them."""

    ours: Run
    peers: Sequence[Baseline]
    flops: float = 0  # the useful arithmetic, to report as a share of the machine's float32 peak
    expected: Run | None = None  # an untimed reference, for when no peer gives the exact result
    comparable: Callable[[Any], Any] = lambda result: result  # applied, untimed, before checking
    dense: baseline_selection.Candidates | None = None  # the fastest of these becomes a baseline
    weight_bytes: int | None = None
    tolerance: float | None = None  # by default, what suits the dtype of our result


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Benchmark]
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
    dense_forms: dict[str, float | None]  # the seconds of each dense variant


def _difference(name: str, ours: Any, theirs: Any, tolerance: float | None) -> float:
    if not isinstance(ours, torch.Tensor):
        return max(_difference(name, a, b, tolerance) for a, b in zip(ours, theirs))
    expected = theirs.detach().float()
    difference = float((ours.detach() - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not difference <= (tolerance or _TOLERANCE.get(ours.dtype, 1e-4)):
        raise RuntimeError(f"our result differs from that of {name} by {difference:.2g}")
    return difference


def _checked(benchmark: Benchmark, entries: Sequence[tuple[Baseline, Run]]) -> float:
    """Returns the largest difference between results. This also warms every call up."""
    ours = benchmark.comparable(benchmark.ours())
    if benchmark.expected is not None:
        entries = [*entries, (Baseline("the reference", benchmark.expected), benchmark.expected)]
    differences = []
    for peer, call in entries:
        if peer.same_result:
            theirs = benchmark.comparable(call())
            differences.append(_difference(peer.name, ours, theirs, benchmark.tolerance))
        else:
            call()
    return max(differences)


def run(
    benchmark: Benchmark,
    rounds: int,
    device: str = "cpu",
    selections: dict[Hashable, baseline_selection.BaselineTimes] | None = None,
    with_memory: bool = False,
) -> Result:
    """`selections` caches the choice of dense variant among rows with the same dense work."""
    peak_bytes = memory.peak_bytes if with_memory else lambda call: None
    peers, apart, peaks = list(benchmark.peers), [], {}
    dense_forms: dict[str, float | None] = {}
    if benchmark.dense is not None:
        candidates, selections = benchmark.dense, {} if selections is None else selections
        if candidates.work not in selections:
            selections[candidates.work] = baseline_selection.run(candidates)
        winner, dense_forms = selections[candidates.work]
        variant = next(variant for variant in candidates.variants if variant.name == winner)
        call = variant.build()
        peaks[winner] = peak_bytes(call)  # now, before its memory pool has grown
        peers.append(Baseline(winner, call, candidates.same_result, True, variant.weight_bytes))
        if variant.own_threads:
            apart.append(call)
    entries = [
        (peer, call) for peer in peers for call in ([peer.run] if callable(peer.run) else peer.run)
    ]
    difference = _checked(benchmark, entries)
    if apart:
        timing.settle()
    times = timing.interleaved(
        [benchmark.ours, *(call for _, call in entries)], rounds, device, apart
    )
    seconds, *others = map(statistics.median, times)
    peer_seconds, peer_memory = {}, {}
    for peer in peers:
        settings = [(taken, call) for taken, (own, call) in zip(others, entries) if own is peer]
        peer_seconds[peer.name], fastest = min(settings, key=lambda setting: setting[0])
        peak = peaks[peer.name] if peer.name in peaks else peak_bytes(fastest)
        peer_memory[peer.name] = Memory(peak, peer.weight_bytes)
    dense = [peer.name for peer in peers if peer.is_dense]
    return Result(
        seconds,
        peer_seconds,
        benchmark.flops,
        difference,
        Memory(peak_bytes(benchmark.ours), benchmark.weight_bytes),
        peer_memory,
        min(dense, key=peer_seconds.__getitem__, default=None),
        dense_forms,
    )
