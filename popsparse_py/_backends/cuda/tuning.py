"""Tile sizes, warps and stages for each kernel. `launch` shrinks those that a GPU cannot hold.

The numbers roughly fill the registers of an A100 or an H100. They have not been timed.
"""

from __future__ import annotations

import functools
import math
from typing import Iterator, NamedTuple

import torch

from ..._layout.arithmetic import Pair
from .arguments import Tiling

SMALLEST = 16  # side of a tensor-core product
MAX_HEAD_DIM = 256  # of fused attention, which holds whole rows of q, k and v
FEW_QUERIES = SMALLEST  # up to so many use the decoding kernels: they lie in one block row
_LEAST_PART = 256  # keys
_PROGRAMS_PER_PROCESSOR = 2  # of decoding, as many as fit in its shared memory


class Chip(NamedTuple):
    capability: Pair
    processors: int

    @property
    def has_wgmma(self) -> bool:
        """Whether it has warpgroup MMA: four warps multiply straight from shared memory."""
        return self.capability[0] in (9, 10)


@functools.lru_cache(maxsize=None)
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter runs the configs of an H100
        return Chip((9, 0), 132)
    found = torch.cuda.get_device_properties(device)
    return Chip((found.major, found.minor), found.multi_processor_count)


class Precision(NamedTuple):
    """How a call's operands are multiplied."""

    itemsize: int
    on_tensor_cores: bool


_HALF, _TF32, _FLOAT = Precision(2, True), Precision(4, True), Precision(4, False)


def precision_of(dtype: torch.dtype) -> Precision:
    if dtype is not torch.float32:
        return _HALF
    return _TF32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else _FLOAT


class KernelConfig(NamedTuple):
    tiling: Tiling
    warps: int
    stages: int  # of the software pipeline
    may_shrink: bool = True  # whether the kernel's other arguments suit a smaller window too

    def with_fallbacks(self) -> Iterator[KernelConfig]:
        """Yields this config, then ones that need fewer registers and less shared memory."""
        rows, step = self.tiling.rows, self.tiling.step
        if not self.may_shrink:
            yield from (self._replace(stages=stages) for stages in range(self.stages, 0, -1))
            return
        for fewer_rows in _halvings(rows):
            for shorter_step in _halvings(step if fewer_rows == rows else min(step, 32)):
                yield self._replace(tiling=self.tiling._replace(rows=fewer_rows, step=shorter_step))
        yield KernelConfig(self.tiling._replace(rows=SMALLEST, step=SMALLEST), self.warps, 1)


_cached = functools.lru_cache(maxsize=1024)


def _halvings(size: int) -> list[int]:
    return [size >> n for n in range((size // SMALLEST).bit_length())]


def padded(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


def _tiling(block: Pair, kind: Precision, rows: int, step: int, *dims: int) -> Tiling:
    rows, step = math.gcd(block[0], rows), math.gcd(block[1], step)
    precision = "tf32" if kind.on_tensor_cores else "ieee"
    return Tiling(*block, rows, step, dims[0], dims[-1], precision)


@_cached
def spmm(block: Pair, kind: Precision, columns: int) -> KernelConfig:
    # Wide panels, as a block row reuses nothing else that it reads from the L2 cache.
    rows, step, panel = (128, 32, 512 // kind.itemsize) if kind.on_tensor_cores else (64, 16, 64)
    tiling = _tiling(block, kind, rows, step, min(panel, padded(columns)))
    return KernelConfig(tiling, 8 if tiling.rows > 64 else 4, 5)


@_cached
def sddmm(block: Pair, kind: Precision, inner: int) -> KernelConfig:
    rows, dim = (128, 128 // kind.itemsize) if kind.on_tensor_cores else (64, 16)
    return KernelConfig(_tiling(block, kind, rows, 64, min(dim, padded(inner))), 4, 3)


@_cached
def elementwise(block: Pair) -> KernelConfig:
    tiling = _tiling(block, _FLOAT, 32, 64, 0)
    return KernelConfig(tiling, max(1, tiling.rows * tiling.step // 512), 1)


# Rows, step and warps, by the largest head dimension. By keys, each row has two gradients.
_H100_BY_QUERIES = {64: (128, 64, 8), 128: (128, 64, 8), 256: (64, 32, 4)}
_H100_BY_KEYS = {64: (128, 64, 8), 128: (128, 32, 8), 256: (32, 32, 8)}
# At 128, Triton spreads each of 64 rows over all warps. (128, 32, 8) avoids that for queries.
_A100_BY_QUERIES = {64: (64, 64, 4), 128: (64, 64, 4), 256: (64, 32, 4)}
_A100_BY_KEYS = {64: (64, 32, 4), 128: (64, 32, 4), 256: (32, 32, 8)}
_WITHOUT_TENSOR_CORES = {64: (32, 32, 8), 128: (32, 16, 8), 256: (16, 16, 8)}


class Work(NamedTuple):
    """What the configs of attention depend on, beside the block."""

    chip: Chip
    kind: Precision
    head_dim: int
    value_dim: int

    def window(self, by_keys: bool) -> tuple[int, int, int]:
        if not self.kind.on_tensor_cores:
            choices = _WITHOUT_TENSOR_CORES
        elif self.chip.has_wgmma:
            choices = _H100_BY_KEYS if by_keys else _H100_BY_QUERIES
        else:
            choices = _A100_BY_KEYS if by_keys else _A100_BY_QUERIES
        return choices[max(64, *self.dims())]

    def dims(self) -> Pair:
        return padded(self.head_dim), padded(self.value_dim)


@_cached
def attention(block: Pair, work: Work, by_keys: bool) -> KernelConfig:
    rows, step, warps = work.window(by_keys)
    tiling = _tiling(block, work.kind, rows, step, *work.dims())._replace(by_keys=by_keys)
    return KernelConfig(tiling, warps if tiling.rows == rows else 4, 3)


@_cached
def decoding(block: Pair, work: Work, team: int, queries: int) -> KernelConfig:
    """Decoding is memory-bound, so spare rows cost little, and two sizes serve every length."""
    most, step, _ = work.window(False)
    rows = SMALLEST if team * queries <= SMALLEST else min(most, 64)
    tiling = _tiling(block, work.kind, rows, step, *work.dims())
    return KernelConfig(tiling._replace(rows=rows, team=team), 4, 3)


@_cached
def selected(block: Pair, work: Work, by_keys: bool, team: int) -> KernelConfig:
    most, step, warps = work.window(by_keys)
    rows = min(most, padded(block[0] * (1 if by_keys else team)))
    if by_keys and rows >= 64:  # gathering takes registers, of which these have none to spare
        step = max(SMALLEST, step // 2)
    tiling = _tiling(block, work.kind, rows, step, *work.dims())
    tiling = tiling._replace(rows=rows, step=step, by_keys=by_keys, listed=True, team=team)
    return KernelConfig(tiling, warps if rows == most else 4, 3)


def parts(chip: Chip, programs: int, keys: int) -> int:
    """How many ways to split the `keys` of each of `programs`, so that they fill the GPU."""
    return max(1, min(_PROGRAMS_PER_PROCESSOR * chip.processors // programs, keys // _LEAST_PART))


@_cached
def merging(value_dim: int) -> KernelConfig:
    """A program takes `rows` queries, and `step` of their parts at a time."""
    dim = padded(value_dim)
    return KernelConfig(Tiling(0, 0, min(16, 512 // dim), 16, dim, dim, ""), 4, 1, False)


@_cached
def narrowing(block: Pair, by_keys: bool) -> KernelConfig:
    """A program tests `dim` blocks at a time."""
    return KernelConfig(_tiling(block, _FLOAT, 128, 128, 16)._replace(by_keys=by_keys), 4, 1)


@_cached
def diagonals(block: Pair, work: Work) -> KernelConfig:
    """For `backward_diagonals`, whose windows are square."""
    side = math.gcd(*block, 64 if work.kind is _HALF and max(work.dims()) <= 128 else SMALLEST)
    return KernelConfig(_tiling(block, work.kind, side, side, *work.dims()), 4, 2, False)


def pattern_block(chip: Chip, queries: int) -> Pair:
    side = 128 if chip.has_wgmma else 64
    return SMALLEST if queries <= FEW_QUERIES else side, side
