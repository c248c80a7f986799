"""Sparse x dense against the share of blocks kept, for the chart in docs/benchmarks.md."""

from __future__ import annotations

from functools import partial

from ..timing import Case
from ..workloads import product

OPTIONAL = True

CASES = [
    Case(f"block {block}, {percent}% kept", partial(product, block=block, density=percent / 100))
    for block in (1, 4, 32)
    for percent in (1, 2, 5, 10, 20, 50, 100)
]
