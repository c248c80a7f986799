"""The memory that a call needs, whichever library allocates it."""

from __future__ import annotations

import ctypes
import gc
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

from . import timing

_PROCESS = Path("/proc/self")
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of `mallopt`


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", (_PROCESS / "status").read_text())[0])


def peak_bytes(run: timing.Run) -> int | None:
    """How far one call raises the process's resident memory, to within about a megabyte.

    That is its results and all its scratch, but not the inputs and weights, which exist already.
    Nothing can hide in memory kept from earlier calls: `malloc` first returns what is free, and
    the call is made on a new thread, which gets new workers, so every per-thread pool is empty.
    A pool that belongs to the callee, such as onnxruntime's arena, shows only in its first call.
    None where Linux's high-water mark or glibc is missing.
    """
    libc = ctypes.CDLL(None)
    reset_high_water_mark = partial((_PROCESS / "clear_refs").write_text, "5")
    try:
        libc.malloc_trim(0)
        reset_high_water_mark()
    except (AttributeError, OSError):
        return None

    def measure() -> int:
        torch.ones(torch.get_num_threads() << 16)  # starts the workers, and trims this heap
        libc.malloc_trim(0)
        reset_high_water_mark()
        before = _status("VmRSS")
        result = run()
        peak = _status("VmHWM")
        del result
        return max(0, peak - before)

    collects = gc.isenabled()
    gc.disable()  # garbage that was freed during the call would cancel what the call takes
    libc.mallopt(_MMAP_THRESHOLD, 64 << 10)  # so that `free` hands memory back at once
    libc.mallopt(_TRIM_THRESHOLD, 0)
    try:
        with ThreadPoolExecutor(1) as thread:
            peak = thread.submit(measure).result()
        timing.settle()  # the workers free their pools as they end
    finally:
        # glibc no longer raises the thresholds by itself, so set them to where it would end.
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 64 << 20)
        if collects:
            gc.enable()
    return peak
