"""`popsparse info`."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from typing import Mapping

import torch

from .._bench import machine


def _state(needs: Mapping[str, object], use: str) -> str:
    missing = [name for name, present in needs.items() if not present]
    return f"needs {' and '.join(missing)}" if missing else use


def run(arguments: argparse.Namespace) -> None:
    """Show the versions, the instruction set, the threads and the backends."""
    ipu = {"poptorch": find_spec("poptorch"), "cppimport": find_spec("cppimport")}
    cuda = {"a GPU": torch.cuda.is_available(), "triton": find_spec("triton")}
    facts = {
        **machine.describe(),
        "backend cpu": "the default for CPU tensors",
        "backend portable": "the default for other tensors",
        "backend ipu": _state(ipu, "the default under PopTorch"),
        "backend cuda": _state(cuda, 'chosen with use_backend("cuda")'),
    }
    for name, value in facts.items():
        if value:
            print(f"{name:18} {value}")
