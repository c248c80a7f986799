"""The processor, the installed versions and the peak arithmetic rate."""

from __future__ import annotations

import platform
import re
import time
from pathlib import Path

import numpy as np
import torch

from .. import __version__, _backends


def describe() -> dict[str, str]:
    kernels, cpuinfo = _backends.load("cpu"), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "popsparse_py": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": np.__version__,
        "processor": model[1] if model else platform.machine(),
        "instruction set": kernels.instruction_set,
        "also available": ", ".join(
            name for name in kernels.available if name != kernels.instruction_set
        ),
        "threads": str(torch.get_num_threads()),
    }


def peak_flops() -> float:
    """The best float32 rate of a loop of multiply-adds, on torch's number of threads."""
    rates = []
    for _ in range(10):
        start = time.perf_counter()
        flops = _backends.load("cpu").peak_loop(10_000_000)
        rates.append(flops / (time.perf_counter() - start))
    return max(rates)
