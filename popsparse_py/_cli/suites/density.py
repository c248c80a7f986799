"""`BlockSparseLinear` against the share of blocks kept, for the chart in docs/benchmarks.md."""

from __future__ import annotations

from functools import partial

from ..dense import PRECISIONS
from ..layers import linear
from ..timing import Case

OPTIONAL = True

CASES = [
    Case(
        f"block {block}, {percent}% kept" + ("" if precision == "float32" else f", {precision}"),
        partial(linear, block, percent / 100, precision=precision, default="dense"),
        rounds=5,
    )
    for precision in PRECISIONS
    for block in ((1, 4, 32) if precision == "float32" else (4, 32))
    for percent in (1, 2, 5, 10, 20, 50, 100)
]
