"""The benchmarks of `popsparse bench`. Only the command line imports this package."""

from __future__ import annotations

from typing import NamedTuple, Sequence

from . import attention, cuda, linear, matmul, scaling, topk
from .runner import Case


class Suite(NamedTuple):
    cases: Sequence[Case]
    slow: bool = False  # runs only with --all, or when the user filters by name
    device: str = "cpu"


SUITES = {
    "attention": Suite(attention.ATTENTION),
    "cuda": Suite(cuda.CUDA, device="cuda"),
    "density": Suite(linear.DENSITY, slow=True),
    "elements": Suite(matmul.ELEMENTS),
    "experts": Suite(matmul.EXPERTS),
    "linear": Suite(linear.LINEAR),
    "models": Suite(linear.MODELS, slow=True),
    "options": Suite(attention.OPTIONS),
    "product": Suite(matmul.PRODUCT),
    "scaling": Suite(scaling.SCALING),
    "selection": Suite(topk.SELECTION, slow=True),
    "sweep": Suite(scaling.SWEEP, slow=True),
}
