"""`popsparse check-ipu`."""

from __future__ import annotations

import argparse
import os
import platform
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Callable

from ..arguments import positive
from ..info import describe_machine
from . import device, speed
from .cases import CASES
from .report import Report
from .worker import Outcome, Worker

_NO_SDK = "install PopTorch from the Poplar SDK, and run `source <sdk>/enable`"
_SETTINGS = (
    "POPLAR_ENGINE_OPTIONS",
    "POPTORCH_DEFAULT_OPTIONS",
    "POPTORCH_IPU_MODEL_VERSION",
    "POPTORCH_SMALL_IPU_MODEL",
)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = ", ".join([*CASES, *speed.WORKLOADS])
    add("cases", nargs="*", metavar="CASE", help=f"run only these, of: {names}")
    add("--ipu-model", action="store_true", help="simulate the IPU, even if there is one")
    add("--length", type=positive, default=2048, help="tokens in each timing (%(default)s)")
    add("--timeout", type=_seconds, default=900, help="seconds for each step (%(default)s)")


def _seconds(text: str) -> int:
    return min(positive(text), 10**6)  # `poll` overflows soon after


def run(arguments: argparse.Namespace) -> None:
    """Build the IPU ops, compare them with the CPU on an IPU or the IPU Model, and report."""
    known = [*CASES, *speed.WORKLOADS]
    for name in arguments.cases:
        if name not in known:
            raise ValueError(f"there is no case {name!r}: choose from {', '.join(known)}")
    if find_spec("poptorch") is None:
        raise RuntimeError(f"no Poplar SDK was found, so nothing was checked: {_NO_SDK}")
    with tempfile.TemporaryDirectory(prefix="popsparse-") as folder:
        worker = Worker(Path(folder, "log"), arguments.timeout)
        try:
            failed = _check(arguments, worker, Path(folder))
        finally:
            worker.stop()
    if failed:
        raise RuntimeError(f"failed: {', '.join(failed)}")


def _check(arguments: argparse.Namespace, worker: Worker, folder: Path) -> list[str]:
    """Prints the report, even if it is interrupted, and returns the names of what failed."""

    def step(name: str, function: Callable[..., Any], *given: Any) -> Outcome:
        print(f"{name} ...", file=sys.stderr, flush=True)
        return worker.call(function, *given)

    found = worker.call(device.describe, arguments.ipu_model)
    if found.failure:
        raise RuntimeError(
            f"PopTorch did not start ({found.failure}), so nothing was checked: {_NO_SDK}\n"
            f"{found.log.rstrip()}"
        )
    is_model, facts = found.value
    on = device.Device(is_model, folder)
    cases = [name for name in CASES if name in (arguments.cases or CASES)]
    timed = [
        x for x in speed.WORKLOADS if x in arguments.cases or not (arguments.cases or is_model)
    ]
    if timed and is_model:
        raise ValueError(f"{timed[0]} needs an IPU, since the IPU Model's times mean nothing")
    facts.update({"tokens in each timing": str(arguments.length)} if timed else {})
    report = Report({**facts, **_describe_host()}, [*cases, *timed])
    try:
        built = step("build", device.build_ops)
        report.add_build(built)
        for name in cases:
            if not (built.failure and CASES[name].needs_ops):
                dtype = str(CASES[name].dtype).partition(".")[2]
                report.add_case(name, dtype, step(name, device.compare, on, name))
        for name in () if built.failure else timed:
            sparse = step(f"{name}, sparse", speed.measure, on, name, arguments.length, True)
            dense = step(f"{name}, dense", speed.measure, on, name, arguments.length, False)
            report.add_speed(name, sparse, dense)
    finally:
        print(report, flush=True)
    return report.failed


def _describe_host() -> dict[str, str]:
    machine = describe_machine()
    facts = {key: machine[key] for key in ("popsparse_py", "python", "torch", "numpy", "processor")}
    settings = {name: os.environ[name] for name in _SETTINGS if name in os.environ}
    return {**facts, "system": platform.platform(), **settings}
