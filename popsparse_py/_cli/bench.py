"""`popsparse bench`."""

from __future__ import annotations

import argparse
import json
import warnings
from functools import partial
from typing import Any, Callable, Hashable

import torch

from .. import _backends
from .._bench import SUITES, baselines, runner, timing
from .arguments import positive
from .info import describe_machine


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="run only the rows whose name has all of these")
    parser.add_argument("--all", action="store_true", help="add the long sweeps")
    parser.add_argument("--list", action="store_true", help="name the rows, and run nothing")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=positive, help="default: torch's")
    parser.add_argument("--rounds", type=positive, help="of timing; default: 11, or 5 for density")


def _chosen(arguments: argparse.Namespace) -> dict[str, tuple[Callable[[], runner.Benchmark], int]]:
    """The rows to run, by name, each with its number of rounds."""
    rows = {
        f"{prefix}: {name}": (prepare, arguments.rounds or suite.rounds)
        for prefix, suite in SUITES.items()
        if suite.device == arguments.device and (arguments.all or arguments.words or not suite.slow)
        for name, prepare in suite.rows.items()
        if all(word.lower() in f"{prefix}: {name}".lower() for word in arguments.words)
    }
    if not rows:
        raise ValueError(f"no row has all of {arguments.words} in its name; see --list")
    return rows


def _peak_flops() -> float:
    """The best float32 rate of a loop of multiply-adds, on torch's number of threads."""
    loop = partial(_backends.load("cpu").peak_loop, 10_000_000)
    return loop() / min(timing.seconds(loop) for _ in range(10))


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
    chosen = _chosen(arguments)
    if arguments.list:
        print("\n".join(chosen))
        return
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("--device cuda needs a GPU and a CUDA build of torch")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    warnings.filterwarnings("ignore", "Sparse .* is in beta")
    facts, peak = describe_machine(), None
    if arguments.device == "cuda":
        facts["gpu"] = torch.cuda.get_device_name()
    else:
        peak = _peak_flops()
        facts["peak"] = f"{peak / 1e9:.0f} GFLOP/s"
        facts.update(baselines.describe())
    width = max(map(len, chosen))
    if not arguments.json:
        print("; ".join(f"{name} {value}" for name, value in facts.items() if value))
        print(
            f"{'':{width}}  {'ours':>11}  float32 peak  {'call + weights':>16}  "
            "speed-up over each peer, the best dense form first"
        )
    rows, on_cpu = [], arguments.device == "cpu"
    selections: dict[Hashable, Any] = {}
    for name, (prepare, rounds) in chosen.items():
        torch.manual_seed(0)
        result = runner.run(prepare(), rounds, arguments.device, selections, peak, on_cpu)
        rows.append({"name": name, **result})
        if not arguments.json:
            print(_line(rows[-1], width), flush=True)
    if arguments.json:
        print(json.dumps({"machine": facts, "rows": rows}, indent=2))
