"""How each kernel divides its work. Only speed depends on this file.

The numbers are the largest at which ptxas spills no registers on sm_80 and sm_90, which the tests
check. They have not been timed on a GPU.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import torch

from ..._checks import Pair
from .arguments import Tiling

SMALLEST = 16  # side of a tensor-core product
MAX_DEPTH = 256  # of fused attention, which holds whole rows of q, k and v
_LARGEST_PATTERN_BLOCK = 128


class Plan(NamedTuple):
    tiling: Tiling
    warps: int
    stages: int  # of the software pipeline

    def or_leaner(self) -> Iterator[Plan]:
        """This plan, then ones that need ever less shared memory."""
        yield self
        yield from (self._replace(stages=stages) for stages in (3, 1) if stages < self.stages)
        yield Plan(self.tiling._replace(rows=SMALLEST, step=SMALLEST), self.warps, 1)


def _padded(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


def _precision(dtype: torch.dtype) -> str:
    allowed = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


def _tiling(block: Pair, dtype: torch.dtype, rows: int, step: int, *depths: int) -> Tiling:
    rows, step = math.gcd(block[0], rows), math.gcd(block[1], step)
    return Tiling(*block, rows, step, depths[0], depths[-1], _precision(dtype))


def matmul(block: Pair, dtype: torch.dtype, columns: int) -> Plan:
    # Wide panels, as reading the operands from L2 is what limits this product.
    rows, step, panel = (64, 16, 64) if dtype is torch.float32 else (128, 32, 256)
    tiling = _tiling(block, dtype, rows, step, min(panel, _padded(columns)))
    return Plan(tiling, 8 if tiling.rows > 64 else 4, 5)


def sampled(block: Pair, dtype: torch.dtype, inner: int) -> Plan:
    rows, depth = (64, 16) if dtype is torch.float32 else (128, 64)
    return Plan(_tiling(block, dtype, rows, 64, min(depth, _padded(inner))), 4, 3)


def softmax(block: Pair, dtype: torch.dtype) -> Plan:
    tiling = _tiling(block, dtype, 32, 64, 0)
    return Plan(tiling, max(1, tiling.rows * tiling.step // 512), 1)


# Rows, step and warps, by the padded depth up to which they serve.
_HALF = {
    "forward": {64: (128, 64, 8), 128: (128, 64, 8), 256: (64, 32, 8)},
    "backward_queries": {64: (128, 64, 8), 128: (128, 64, 8), 256: (64, 32, 8)},
    "backward_keys": {64: (128, 64, 8), 128: (128, 32, 8), 256: (32, 32, 8)},
}
_SINGLE = {64: (32, 32, 8), 128: (32, 16, 8), 256: (16, 16, 8)}


def attention(kernel: str, block: Pair, dtype: torch.dtype, depths: Pair, plain: bool) -> Plan:
    """`plain` attention has no bias, dropout or per-sample mask, all of which take registers."""
    padded = _padded(depths[0]), _padded(depths[1])
    rows, step, warps = (_SINGLE if dtype is torch.float32 else _HALF[kernel])[max(64, *padded)]
    tiling = _tiling(block, dtype, rows, step if plain else max(SMALLEST, step // 2), *padded)
    if tiling.rows < rows and max(padded) < MAX_DEPTH:
        warps = 4
    return Plan(tiling, warps, 3)


def pattern_block(queries: int, keys: int) -> Pair:
    return min(_LARGEST_PATTERN_BLOCK, _padded(queries)), min(_LARGEST_PATTERN_BLOCK, _padded(keys))
