"""Runs a benchmark: checks that all results agree, then measures time and memory."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Dict, Hashable, NamedTuple, Sequence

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


Rows = Dict[str, Callable[[], Benchmark]]  # by name


def _difference(name: str, ours: Any, theirs: Any, tolerance: float | None) -> float:
    if not isinstance(ours, torch.Tensor):
        return max(_difference(name, a, b, tolerance) for a, b in zip(ours, theirs))
    expected = theirs.detach().float()
    difference = float((ours.detach() - expected).abs().max() / expected.abs().max().clamp(min=1))
    if not difference <= (tolerance or _TOLERANCE.get(ours.dtype, 1e-4)):
        raise RuntimeError(f"our result differs from that of {name} by {difference:.2g}")
    return difference


def _checked(benchmark: Benchmark, entries: Sequence[tuple[Baseline, Run]]) -> float:
    """Warms every call up. Returns the largest difference, relative to the largest magnitude."""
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
    selections: dict[Hashable, Any] | None = None,
    peak_flops: float | None = None,
    with_memory: bool = False,
) -> dict[str, Any]:
    """Returns a row of `popsparse bench --json`, without its name.

    `selections` caches the choice of dense variant among rows with the same dense work.
    """
    peak_bytes = memory.peak_bytes if with_memory else lambda call: None
    peers, apart, peaks, dense_forms = list(benchmark.peers), [], {}, {}
    if benchmark.dense is not None:
        candidates, selections = benchmark.dense, {} if selections is None else selections
        if candidates.work not in selections:
            selections[candidates.work] = baseline_selection.run(candidates)
        winner, dense_forms = selections[candidates.work]
        variant = next(variant for variant in candidates.variants if variant.name == winner)
        call = variant.build()
        peaks[winner] = peak_bytes(call)  # now, before its memory pool has grown
        peers.append(Baseline(winner, call, candidates.same_result, True, variant.weight_bytes))
        apart = [call] if variant.own_threads else []
    entries = [(x, call) for x in peers for call in ([x.run] if callable(x.run) else x.run)]
    difference = _checked(benchmark, entries)
    if apart:
        timing.settle()
    calls = [benchmark.ours, *(call for _, call in entries)]
    seconds, *others = map(statistics.median, timing.interleaved(calls, rounds, device, apart))
    measured: dict[str, Any] = {}
    for peer in peers:
        settings = [(taken, call) for taken, (own, call) in zip(others, entries) if own is peer]
        taken, fastest = min(settings, key=lambda setting: setting[0])
        measured[peer.name] = {
            "seconds": taken,
            "speedup": taken / seconds,
            "peak_bytes": peaks[peer.name] if peer.name in peaks else peak_bytes(fastest),
            "weight_bytes": peer.weight_bytes,
        }
    dense, flops = [peer.name for peer in peers if peer.is_dense], benchmark.flops
    return {
        "seconds": seconds,
        "share_of_peak": flops / seconds / peak_flops if flops and peak_flops else None,
        "difference": difference,
        "peers": measured,
        "peak_bytes": peak_bytes(benchmark.ours),
        "weight_bytes": benchmark.weight_bytes,
        "best_dense": min(dense, key=lambda name: measured[name]["seconds"], default=None),
        "dense_forms": dense_forms,
    }
