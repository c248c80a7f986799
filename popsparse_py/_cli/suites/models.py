"""`BlockSparseLinear` at the sizes of BERT's and GPT-2's layers, and the densities they survive."""

from __future__ import annotations

from functools import partial

from ..dense import PRECISIONS
from ..layers import linear
from ..timing import Case

OPTIONAL = True

CASES = [
    Case(
        f"{precision}, {inputs} to {outputs}, {rows} rows, block {block}, {percent}% kept",
        partial(linear, block, percent / 100, rows, inputs, outputs, precision),
    )
    for precision in PRECISIONS
    for inputs, outputs in [(768, 3072), (3072, 768), (768, 768)]
    for rows in (128, 1024)
    for block in (16, (32, 4))
    for percent in (15, 25)
]
