"""How each kernel would best divide its work. `launch` shrinks a plan that a chip cannot hold.

The numbers fill an H100's registers without spilling any. They have not been timed on a GPU.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

import torch

from ..._index.arithmetic import Pair
from .arguments import Tiling

SMALLEST = 16  # side of a tensor-core product
MAX_DEPTH = 256  # of fused attention, which holds whole rows of q, k and v
_LARGEST_PATTERN_BLOCK = 128


class Plan(NamedTuple):
    tiling: Tiling
    warps: int
    stages: int  # of the software pipeline

    def or_leaner(self) -> Iterator[Plan]:
        """This plan, then ones that need fewer registers and less shared memory."""
        rows, step = self.tiling.rows, self.tiling.step
        for fewer_rows in _halvings(rows):
            for shorter_step in _halvings(step if fewer_rows == rows else min(step, 32)):
                yield self._replace(tiling=self.tiling._replace(rows=fewer_rows, step=shorter_step))
        yield Plan(self.tiling._replace(rows=SMALLEST, step=SMALLEST), self.warps, 1)


def _halvings(size: int) -> list[int]:
    return [size >> n for n in range((size // SMALLEST).bit_length())]


def _padded(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


def _on_tensor_cores(dtype: torch.dtype) -> bool:
    return dtype is not torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32"


def _tiling(block: Pair, dtype: torch.dtype, rows: int, step: int, *depths: int) -> Tiling:
    rows, step = math.gcd(block[0], rows), math.gcd(block[1], step)
    precision = "tf32" if _on_tensor_cores(dtype) else "ieee"
    return Tiling(*block, rows, step, depths[0], depths[-1], precision)


def matmul(block: Pair, dtype: torch.dtype, columns: int) -> Plan:
    # Wide panels, as a block row reuses nothing else that it reads from the L2 cache.
    rows, step, panel = (
        (128, 32, 512 // dtype.itemsize) if _on_tensor_cores(dtype) else (64, 16, 64)
    )
    tiling = _tiling(block, dtype, rows, step, min(panel, _padded(columns)))
    return Plan(tiling, 8 if tiling.rows > 64 else 4, 5)


def sampled(block: Pair, dtype: torch.dtype, inner: int) -> Plan:
    rows, depth = (128, 128 // dtype.itemsize) if _on_tensor_cores(dtype) else (64, 16)
    return Plan(_tiling(block, dtype, rows, 64, min(depth, _padded(inner))), 4, 3)


def elementwise(block: Pair, dtype: torch.dtype) -> Plan:
    tiling = _tiling(block, dtype, 32, 64, 0)
    return Plan(tiling, max(1, tiling.rows * tiling.step // 512), 1)


# Rows, step and warps, by the depth up to which they serve.
_ALONG_ROWS = {64: (128, 64, 8), 128: (128, 64, 8), 256: (64, 32, 4)}
_ALONG_COLUMNS = {64: (128, 64, 8), 128: (128, 32, 8), 256: (32, 32, 8)}  # holds two results
_WITHOUT_TENSOR_CORES = {64: (32, 32, 8), 128: (32, 16, 8), 256: (16, 16, 8)}


def attention(block: Pair, dtype: torch.dtype, depths: Pair, by_columns: bool) -> Plan:
    padded = _padded(depths[0]), _padded(depths[1])
    choices = _ALONG_COLUMNS if by_columns else _ALONG_ROWS
    choices = choices if _on_tensor_cores(dtype) else _WITHOUT_TENSOR_CORES
    rows, step, warps = choices[max(64, *padded)]
    tiling = _tiling(block, dtype, rows, step, *padded)
    return Plan(tiling, warps if tiling.rows == rows else 4, 3)


def pattern_block(queries: int, keys: int) -> Pair:
    return min(_LARGEST_PATTERN_BLOCK, _padded(queries)), min(_LARGEST_PATTERN_BLOCK, _padded(keys))
