"""Moves data between dense and block form with plain torch ops, all of which PopTorch lowers."""

from __future__ import annotations

from typing import Any, Callable, Hashable

import numpy as np
import torch
from torch import Tensor

from ..._compat import tracing
from ..._layout import bitmask
from ..._layout.index import BlockIndex
from .. import device_tables

ROWS, COLUMNS = 0, 1  # the axes of a shape, a block or a grid


def is_export_or_ipu_trace() -> bool:
    """Whether the graph is for another runtime, which has fewer ops and plans its own memory."""
    return tracing.running_on_ipu() or tracing.is_exporting()


def nan(like: Tensor) -> Any:
    """NaN, as a fill value. torch 2.7 cannot save an exported program that holds the number."""
    return like.new_zeros(()) / 0 if tracing.is_exporting() else float("nan")


def _on_host(array: np.ndarray) -> Tensor:
    with tracing.disable_tracing_modes():
        return torch.from_numpy(array)


def constant(array: np.ndarray, like: Tensor) -> Tensor:
    """A contiguous array as a tensor on the device of `like`."""
    if device_tables.is_eager_on_device(like):
        return device_tables.copy(_on_host(array), like.device)
    # PopTorch refuses the odd strides that NumPy gives to a dimension of size 1.
    return torch.from_numpy(array).to(like.device, memory_format=torch.contiguous_format)


def unfolded(array: np.ndarray, like: Tensor) -> Tensor:
    """A `constant` that seems to depend on `like`. The IPU then computes what follows from it,
    where PopTorch and PopART would fold that into constants, which may be far larger."""
    first = like.detach().reshape(-1)[:1].float()
    known = constant(array, like)
    return known + (first > first).to(known.dtype)


def arange(start: int, stop: int, like: Tensor) -> Tensor:
    """int64, made on the device of `like`, except for PopTorch, which needs a constant."""
    if tracing.running_on_ipu():
        return constant(np.arange(start, stop), like)
    return torch.arange(start, stop, device=like.device)


def positions(count: int, like: Tensor) -> Tensor:
    """As `arange` from 0. On an IPU, tables that are computed from them are no constants."""
    if tracing.running_on_ipu():
        return unfolded(np.arange(count), like)
    return arange(0, count, like)


def clamp(x: Tensor, low: int, high: int) -> Tensor:
    """For integers. The bounds of PopART's Clip are floats, which may round."""
    if tracing.running_on_ipu():
        return x.masked_fill(x < low, low).masked_fill(x > high, high)
    return x.clamp(low, high)


def table(
    index: BlockIndex, key: Hashable, make: Callable[[BlockIndex], np.ndarray], like: Tensor
) -> Tensor:
    """`make(index)` on the device of `like`. It is computed once, and copied once per device."""
    array = index.derived(key, lambda index: np.ascontiguousarray(make(index)))
    if not device_tables.is_eager_on_device(like):
        return constant(array, like)
    device = like.device
    return index.derived(
        (key, device), lambda _: device_tables.CachedTable(_on_host(array), device)
    ).read()


def lines(index: BlockIndex, axis: int, like: Tensor) -> Tensor:
    """int64 `[blocks]`: each block's block row or block column, counting through all groups."""

    def make(index: BlockIndex) -> np.ndarray:
        group, *line = index.coordinates()
        return group * index.grid[axis] + line[axis]

    return table(index, ("lines", axis), make, like)


def masked_tiles(index: BlockIndex, like: Tensor) -> Tensor:
    """Bool `[2 + tiles, height, width]`, True where masked. An absent and a full block lead."""
    return table(index, _masked_tiles, _masked_tiles, like)


def _masked_tiles(index: BlockIndex) -> np.ndarray:
    full = bitmask.full(index.block)
    return ~bitmask.unpack(np.concatenate([np.zeros_like(full), full, index.tiles]), index.block)


def fill_masked(values: Tensor, index: BlockIndex, fill: float = 0) -> Tensor:
    """`values`, `[..., blocks, height, width]`, with `fill` in the slots outside the mask."""
    if not len(index.tiles):
        return values
    pool = masked_tiles(index, values)
    ids = table(index, "tile rows", lambda x: x.tile_ids + np.int64(1 - bitmask.FULL), values)
    return values.masked_fill(pool.index_select(0, ids), fill)


def split_rows(dense: Tensor, size: int) -> Tensor:
    """`[batch, groups, rows, n]` as `[batch, groups * block rows, size, n]`, padded with zeros."""
    batch, groups, rows, n = dense.shape
    if rows % size:  # torch 2.0's pad refuses empty tensors
        dense = torch.cat([dense, dense.new_zeros(batch, groups, -rows % size, n)], dim=2)
    return dense.reshape(batch, groups * -(-rows // size), size, n)


def join_rows(split: Tensor, groups: int, rows: int) -> Tensor:
    """The reverse of `split_rows`."""
    batch, block_rows, size, n = split.shape
    if isinstance(n, torch.SymInt):  # torch 2.10 can merge dimensions with dynamic strides only so
        split = split.reshape(-1)
    return split.reshape(batch, groups, block_rows // groups * size, n).narrow(2, 0, rows)


def sum_into(total: Tensor, line: Tensor, parts: Tensor) -> Tensor:
    """Adds each of `parts`, `[batch, blocks, a, b]`, to its line of `total`."""
    return total.scatter_add(1, line.view(1, -1, 1, 1).expand(parts.shape), parts)


def gather(dense: Tensor, index: BlockIndex) -> Tensor:
    """The stored blocks of `[batch, groups or 1, rows or 1, columns or 1]`, never expanded.

    The result broadcasts to `[batch, blocks, height, width]`. Slots past the edge repeat it.
    """
    if tracing.running_on_ipu():
        return _gather_whole_blocks(dense, index)
    groups, rows, cols = map(int, dense.shape[1:])

    def positions(axis: int, size: int) -> Tensor:
        """`[blocks, the block's side or 1]`."""

        def make(index: BlockIndex) -> np.ndarray:
            _, *line = index.coordinates()
            within = np.arange(index.block[axis] if size > 1 else 1)
            return np.minimum(line[axis][:, None] * index.block[axis] + within, size - 1)

        return table(index, ("positions", axis, size > 1), make, dense)

    group = table(index, ("groups", groups), lambda x: x.coordinates()[0] % groups, dense)
    down, across = positions(ROWS, rows), positions(COLUMNS, cols)
    return dense[:, group[:, None, None], down[:, :, None], across[:, None, :]]


def _gather_whole_blocks(dense: Tensor, index: BlockIndex) -> Tensor:
    """`gather` for PopTorch, which cannot broadcast indices, and would move each element alone."""
    batch, groups, *sides = dense.shape
    if not (batch and index.num_blocks):  # a constant, so that PopART meets no size of zero
        return dense.new_zeros(batch, index.num_blocks, 1, 1)
    block = [size if side > 1 else 1 for side, size in zip(sides, index.block)]
    grid = [-(-side // size) for side, size in zip(sides, block)]
    for axis, side, size in zip((2, 3), sides, block):
        if side % size:
            edge = dense.narrow(axis, side - 1, 1)
            padding = [-side % size if n == axis else -1 for n in range(4)]
            dense = torch.cat([dense, edge.expand(padding)], axis)
    split = dense.reshape(batch * groups, grid[0], block[0], grid[1], block[1]).transpose(2, 3)
    counts = groups, *grid

    def places(index: BlockIndex) -> np.ndarray:
        return np.ravel_multi_index(index.coordinates(), counts, mode="clip")

    return split.reshape(batch, -1, *block).index_select(
        1, table(index, ("places", counts), places, dense)
    )


def scatter(values: Tensor, index: BlockIndex) -> Tensor:
    """`[batch, blocks, height, width]` of any dtype as `[batch, groups, rows, columns]`.

    The slots outside the mask must be zero.
    """

    def sources(index: BlockIndex) -> np.ndarray:
        source = np.zeros((index.groups, *index.grid), np.int64)
        source[index.coordinates()] = np.arange(1, index.num_blocks + 1)
        return source.ravel()

    batch, (rows, cols), (height, width) = values.shape[0], index.grid, index.block
    nothing = values.new_zeros(batch, 1, height, width)
    choices = torch.cat([nothing, values], dim=1)
    # Not cached: this table is as large as the whole block grid.
    grid = choices.index_select(1, constant(sources(index), values))
    grid = grid.view(batch, index.groups, rows, cols, height, width).transpose(3, 4)
    padded = grid.reshape(batch, index.groups, rows * height, cols * width)
    return padded[:, :, : index.shape[0], : index.shape[1]].contiguous()
