"""Show the versions, the instruction set, the threads and the back ends."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from typing import Mapping

import torch

from .. import machine


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def _state(needs: Mapping[str, object], use: str) -> str:
    missing = [name for name, present in needs.items() if not present]
    return f"needs {' and '.join(missing)}" if missing else use


def run(arguments: argparse.Namespace) -> None:
    ipu = {"poptorch": find_spec("poptorch"), "cppimport": find_spec("cppimport")}
    cuda = {"a GPU": torch.cuda.is_available(), "triton": find_spec("triton")}
    facts = {
        **machine.describe(),
        "back end cpu": "the default for CPU tensors",
        "back end portable": "the default for other tensors",
        "back end ipu": _state(ipu, "the default under PopTorch"),
        "back end cuda": _state(cuda, 'chosen with use_backend("cuda")'),
    }
    for name, value in facts.items():
        if value:
            print(f"{name:18} {value}")
