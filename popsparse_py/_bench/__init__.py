"""The benchmarks of `popsparse bench`. Only the command line imports this package."""

from __future__ import annotations

from typing import NamedTuple

from . import attention, cuda, interop, linear, matmul, scaling, topk
from .runner import Rows


class Suite(NamedTuple):
    rows: Rows
    slow: bool = False  # runs only with --all, or when the user filters by name
    device: str = "cpu"
    rounds: int = 11  # unless the user asks for another number


SUITES = {
    "attention": Suite(attention.ATTENTION),
    "cuda": Suite(cuda.CUDA, device="cuda"),
    "density": Suite(linear.DENSITY, slow=True, rounds=5),
    "elements": Suite(matmul.ELEMENTS),
    "experts": Suite(matmul.EXPERTS),
    "flex": Suite(interop.FLEX, slow=True),
    "linear": Suite(linear.LINEAR),
    "models": Suite(linear.MODELS, slow=True),
    "options": Suite(attention.OPTIONS),
    "product": Suite(matmul.PRODUCT),
    "scaling": Suite(scaling.SCALING),
    "selection": Suite(topk.SELECTION, slow=True),
    "sweep": Suite(scaling.SWEEP, slow=True),
    "varlen": Suite(interop.VARLEN),
}
