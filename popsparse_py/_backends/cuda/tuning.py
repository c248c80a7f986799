"""How each kernel would best divide its work. `launch` shrinks a plan that a chip cannot hold.

The numbers about fill the registers of an A100 or an H100. They have not been timed.
"""

from __future__ import annotations

import functools
import math
from typing import Iterator, NamedTuple

import torch

from ..._layout.arithmetic import Pair
from .arguments import Tiling

SMALLEST = 16  # side of a tensor-core product
MAX_DEPTH = 256  # of fused attention, which holds whole rows of q, k and v
FEW_QUERIES = SMALLEST  # up to so many are decoded: they lie in one line of any walk
_LEAST_PART = 256  # keys
_PROGRAMS_PER_PROCESSOR = 2  # of decoding, as many as fit in its shared memory


class Chip(NamedTuple):
    capability: Pair
    processors: int

    @property
    def has_wide_products(self) -> bool:
        """Whether four warps multiply together, straight from shared memory."""
        return self.capability[0] in (9, 10)


@functools.lru_cache(maxsize=None)
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter runs the plans of an H100
        return Chip((9, 0), 132)
    found = torch.cuda.get_device_properties(device)
    return Chip((found.major, found.minor), found.multi_processor_count)


class Numbers(NamedTuple):
    """How a call's operands are multiplied."""

    itemsize: int
    on_tensor_cores: bool


_HALF, _TF32, _FLOAT = Numbers(2, True), Numbers(4, True), Numbers(4, False)


def numbers(dtype: torch.dtype) -> Numbers:
    if dtype is not torch.float32:
        return _HALF
    return _TF32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else _FLOAT


class Plan(NamedTuple):
    tiling: Tiling
    warps: int
    stages: int  # of the software pipeline
    may_shrink: bool = True  # whether the kernel's other arguments suit a smaller window too

    def or_leaner(self) -> Iterator[Plan]:
        """This plan, then ones that need fewer registers and less shared memory."""
        rows, step = self.tiling.rows, self.tiling.step
        if not self.may_shrink:
            yield from (self._replace(stages=stages) for stages in range(self.stages, 0, -1))
            return
        for fewer_rows in _halvings(rows):
            for shorter_step in _halvings(step if fewer_rows == rows else min(step, 32)):
                yield self._replace(tiling=self.tiling._replace(rows=fewer_rows, step=shorter_step))
        yield Plan(self.tiling._replace(rows=SMALLEST, step=SMALLEST), self.warps, 1)


_remembered = functools.lru_cache(maxsize=1024)


def _halvings(size: int) -> list[int]:
    return [size >> n for n in range((size // SMALLEST).bit_length())]


def padded(size: int) -> int:
    return max(SMALLEST, 1 << (size - 1).bit_length())


def _tiling(block: Pair, kind: Numbers, rows: int, step: int, *depths: int) -> Tiling:
    rows, step = math.gcd(block[0], rows), math.gcd(block[1], step)
    precision = "tf32" if kind.on_tensor_cores else "ieee"
    return Tiling(*block, rows, step, depths[0], depths[-1], precision)


@_remembered
def spmm(block: Pair, kind: Numbers, columns: int) -> Plan:
    # Wide panels, as a block row reuses nothing else that it reads from the L2 cache.
    rows, step, panel = (128, 32, 512 // kind.itemsize) if kind.on_tensor_cores else (64, 16, 64)
    tiling = _tiling(block, kind, rows, step, min(panel, padded(columns)))
    return Plan(tiling, 8 if tiling.rows > 64 else 4, 5)


@_remembered
def sddmm(block: Pair, kind: Numbers, inner: int) -> Plan:
    rows, depth = (128, 128 // kind.itemsize) if kind.on_tensor_cores else (64, 16)
    return Plan(_tiling(block, kind, rows, 64, min(depth, padded(inner))), 4, 3)


@_remembered
def elementwise(block: Pair) -> Plan:
    tiling = _tiling(block, _FLOAT, 32, 64, 0)
    return Plan(tiling, max(1, tiling.rows * tiling.step // 512), 1)


# Rows, step and warps, by the depth up to which they serve. A row of keys holds two results.
_H100_BY_QUERIES = {64: (128, 64, 8), 128: (128, 64, 8), 256: (64, 32, 4)}
_H100_BY_KEYS = {64: (128, 64, 8), 128: (128, 32, 8), 256: (32, 32, 8)}
# At depth 128, Triton spreads each of 64 rows over all warps. (128, 32, 8) avoids that for queries.
_A100_BY_QUERIES = {64: (64, 64, 4), 128: (64, 64, 4), 256: (64, 32, 4)}
_A100_BY_KEYS = {64: (64, 32, 4), 128: (64, 32, 4), 256: (32, 32, 8)}
_WITHOUT_TENSOR_CORES = {64: (32, 32, 8), 128: (32, 16, 8), 256: (16, 16, 8)}


class Work(NamedTuple):
    """What the plans of attention depend on, beside the block."""

    chip: Chip
    kind: Numbers
    depth: int
    value_depth: int

    def window(self, by_keys: bool) -> tuple[int, int, int]:
        if not self.kind.on_tensor_cores:
            choices = _WITHOUT_TENSOR_CORES
        elif self.chip.has_wide_products:
            choices = _H100_BY_KEYS if by_keys else _H100_BY_QUERIES
        else:
            choices = _A100_BY_KEYS if by_keys else _A100_BY_QUERIES
        return choices[max(64, *self.depths())]

    def depths(self) -> Pair:
        return padded(self.depth), padded(self.value_depth)


@_remembered
def attention(block: Pair, work: Work, by_keys: bool) -> Plan:
    rows, step, warps = work.window(by_keys)
    tiling = _tiling(block, work.kind, rows, step, *work.depths())._replace(by_keys=by_keys)
    return Plan(tiling, warps if tiling.rows == rows else 4, 3)


@_remembered
def decoding(block: Pair, work: Work, team: int, queries: int) -> Plan:
    """It waits for memory, so rows to spare cost little, and two sizes serve every length."""
    most, step, _ = work.window(False)
    rows = SMALLEST if team * queries <= SMALLEST else min(most, 64)
    tiling = _tiling(block, work.kind, rows, step, *work.depths())
    return Plan(tiling._replace(rows=rows, team=team), 4, 3)


@_remembered
def selected(block: Pair, work: Work, by_keys: bool, team: int) -> Plan:
    most, step, warps = work.window(by_keys)
    rows = min(most, padded(block[0] * (1 if by_keys else team)))
    if by_keys and rows >= 64:  # gathering takes registers, of which these have none to spare
        step = max(SMALLEST, step // 2)
    tiling = _tiling(block, work.kind, rows, step, *work.depths())
    tiling = tiling._replace(rows=rows, step=step, by_keys=by_keys, listed=True, team=team)
    return Plan(tiling, warps if rows == most else 4, 3)


def parts(chip: Chip, programs: int, keys: int) -> int:
    """Into how many to split each of these programs, which meet so many keys, to fill the chip."""
    return max(1, min(_PROGRAMS_PER_PROCESSOR * chip.processors // programs, keys // _LEAST_PART))


@_remembered
def merging(value_depth: int) -> Plan:
    """A program takes `rows` queries, and `step` of their parts at a time."""
    depth = padded(value_depth)
    return Plan(Tiling(0, 0, min(16, 512 // depth), 16, depth, depth, ""), 4, 1, False)


@_remembered
def narrowing(block: Pair, by_keys: bool) -> Plan:
    """A program judges `depth` blocks at a time."""
    return Plan(_tiling(block, _FLOAT, 128, 128, 16)._replace(by_keys=by_keys), 4, 1)


@_remembered
def diagonals(block: Pair, work: Work) -> Plan:
    """Its windows are square."""
    side = math.gcd(*block, 64 if work.kind is _HALF and max(work.depths()) <= 128 else SMALLEST)
    return Plan(_tiling(block, work.kind, side, side, *work.depths()), 4, 2, False)


def pattern_block(chip: Chip, queries: int) -> Pair:
    side = 128 if chip.has_wide_products else 64
    return SMALLEST if queries <= FEW_QUERIES else side, side
