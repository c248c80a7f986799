"""`popsparse info`."""

from __future__ import annotations

import argparse
import platform
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Mapping

import numpy as np
import torch

from .. import __version__, _backends


def describe_machine() -> dict[str, str]:
    kernels, cpuinfo = _backends.load("cpu"), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "")
    return {
        "popsparse_py": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": np.__version__,
        "processor": model[1] if model else platform.machine(),
        "instruction set": kernels.instruction_set,
        "also available": ", ".join(x for x in kernels.available if x != kernels.instruction_set),
        "threads": str(torch.get_num_threads()),
    }


def _state(needs: Mapping[str, object], use: str) -> str:
    missing = [name for name, present in needs.items() if not present]
    return f"needs {' and '.join(missing)}" if missing else use


def run(arguments: argparse.Namespace) -> None:
    """Show the versions, the instruction set, the threads and the backends."""
    ipu = {"poptorch": find_spec("poptorch"), "cppimport": find_spec("cppimport")}
    cuda = {"a GPU": torch.cuda.is_available(), "triton": find_spec("triton")}
    facts = {
        **describe_machine(),
        "backend cpu": "the default for CPU tensors",
        "backend portable": "the default for other tensors",
        "backend ipu": _state(ipu, "the default under PopTorch"),
        "backend cuda": _state(cuda, 'chosen with use_backend("cuda")'),
    }
    for name, value in facts.items():
        if value:
            print(f"{name:18} {value}")
