"""`popsparse bench`."""

from __future__ import annotations

import argparse
import json
from typing import Any, Hashable

import torch

from .._bench import SUITES, baseline_selection, baselines, machine, runner
from .arguments import positive


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="run only the rows whose name has all of these")
    parser.add_argument(
        "--all", action="store_true", help="add the long sweeps over sizes and densities"
    )
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=positive, help="default: torch's")
    parser.add_argument(
        "--rounds",
        type=positive,
        help="timings of each implementation; default: 11, or 5 for density",
    )


def _cases(arguments: argparse.Namespace) -> list[runner.Case]:
    cases = [
        case._replace(name=f"{name}: {case.name}")
        for name, suite in SUITES.items()
        if suite.device == arguments.device and (arguments.all or arguments.words or not suite.slow)
        for case in suite.cases
    ]
    words = [word.lower() for word in arguments.words]
    chosen = [case for case in cases if all(word in case.name.lower() for word in words)]
    if not chosen:
        raise ValueError(f"no row has all of {arguments.words} in its name; see --list")
    return chosen


def _row(name: str, result: runner.Result, peak: float | None) -> dict[str, Any]:
    return {
        "name": name,
        "seconds": result.seconds,
        "share_of_peak": result.flops / result.seconds / peak if peak and result.flops else None,
        "difference": result.difference,
        "peers": {
            peer: {
                "seconds": seconds,
                "speedup": seconds / result.seconds,
                **result.peer_memory[peer]._asdict(),
            }
            for peer, seconds in result.peer_seconds.items()
        },
        **result.memory._asdict(),
        "best_dense": result.best_dense,
        "dense_forms": result.dense_forms,
    }


def _megabytes(measured: dict[str, Any]) -> str:
    peak, weights = measured["peak_bytes"], measured["weight_bytes"]
    if peak is None and weights is None:
        return ""
    call = "?" if peak is None else f"{peak / 1e6:.1f}"
    return f"{call} MB" if weights is None else f"{call} + {weights / 1e6:.1f} MB"


def _against(name: str, peer: dict[str, Any]) -> str:
    costs = [f"{peer['seconds'] * 1e3:.3g} ms", _megabytes(peer)]
    return f"{peer['speedup']:.2f}x {name} ({', '.join(filter(None, costs))})"


def _line(row: dict[str, Any], width: int) -> str:
    share = "" if row["share_of_peak"] is None else f"{row['share_of_peak']:.0%}"
    names = sorted(row["peers"], key=lambda name: name != row["best_dense"])
    peers = ", ".join(_against(name, row["peers"][name]) for name in names)
    ours = f"{row['seconds'] * 1e3:8.3f} ms  {share:>12}  {_megabytes(row):>16}"
    return f"{row['name']:{width}}  {ours}  {peers}"


def run(arguments: argparse.Namespace) -> None:
    """Time the operations against the fastest baselines, after checking that results agree."""
    cases = _cases(arguments)
    if arguments.list:
        print("\n".join(case.name for case in cases))
        return
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU and a CUDA build of torch")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    facts = machine.describe()
    peak = None
    if arguments.device == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
    else:
        peak = machine.peak_flops()
        facts["peak"] = f"{peak / 1e9:.0f} GFLOP/s"
        facts.update(baselines.describe())
    width = max(len(case.name) for case in cases)
    if not arguments.json:
        print("; ".join(f"{name} {value}" for name, value in facts.items() if value))
        print(
            f"{'':{width}}  {'ours':>11}  float32 peak  {'call + weights':>16}  "
            "speed-up over each peer, the best dense form first"
        )
    rows, on_cpu = [], arguments.device == "cpu"
    selections: dict[Hashable, baseline_selection.BaselineTimes] = {}
    for case in cases:
        torch.manual_seed(0)
        rounds = arguments.rounds or case.rounds
        result = runner.run(case.prepare(), rounds, arguments.device, selections, on_cpu)
        rows.append(_row(case.name, result, peak))
        if not arguments.json:
            print(_line(rows[-1], width), flush=True)
    if arguments.json:
        print(json.dumps({"machine": facts, "rows": rows}, indent=2))
