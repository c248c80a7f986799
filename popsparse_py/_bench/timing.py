"""Times calls in alternation in one process, so that noise affects all equally."""

from __future__ import annotations

import contextlib
import threading
import time
from pathlib import Path
from typing import Any, Callable, Collection, Sequence

import torch

Run = Callable[[], Any]

_BURST_SECONDS = 0.02
_LONGEST_SPIN = 0.5  # threads that were told never to sleep are not waited for beyond this


def _others_are_running() -> bool:
    for task in Path("/proc/self/task").glob("*"):
        if task.name != str(threading.get_native_id()):
            with contextlib.suppress(OSError):  # the thread has ended
                if (task / "stat").read_bytes().rpartition(b")")[2].split()[0] == b"R":
                    return True
    return False


def settle() -> None:
    """Waits for the other threads to sleep. After a call they spin, and so hold on to the cores."""
    deadline = time.perf_counter() + _LONGEST_SPIN
    while _others_are_running() and time.perf_counter() < deadline:
        time.sleep(0.001)


def seconds(run: Run, calls: int = 1, device: str = "cpu") -> float:
    """The mean time of one call."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def interleaved(
    runs: Sequence[Run], rounds: int, device: str = "cpu", apart: Collection[Run] = ()
) -> list[list[float]]:
    """Returns the times of each run, which must be warmed up already.

    Quick runs are timed in bursts, after a call that warms the caches. Those in `apart` use
    a thread pool other than torch's, so all threads are asleep before and after them.
    """
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(rounds):
        for run, own in zip(runs, times):
            if run in apart:
                settle()
            taken = seconds(run, 1, device)
            calls = int(_BURST_SECONDS / min([taken, *own]))
            own.append(seconds(run, calls, device) if calls > 1 else taken)
            if run in apart:
                settle()
    return times
