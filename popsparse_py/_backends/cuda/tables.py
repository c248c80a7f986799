"""Builds the tables that kernels follow, with no host synchronization.

A layout's tables are copied to a device once. A selection's block indices are sorted there.
"""

from __future__ import annotations

from typing import Any, Callable, Hashable, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._compat import tracing
from ..._layout import arithmetic
from ..._layout.index import BlockIndex
from .. import device_tables
from .arguments import ABSENT, VECTOR_BYTES, Lists, Lookup, Walk

_ALIGNMENT = VECTOR_BYTES // 4  # int32s; the tiles are also read as wider words


class _Upload:
    """A named tuple whose arrays are int32 tensors on a device.

    They go in one copy, since decoding makes a layout for each token.
    """

    def __init__(self, fields: Any, device: torch.device) -> None:
        arrays = {name: x for name, x in fields._asdict().items() if isinstance(x, np.ndarray)}
        arrays = {n: x.ravel().view(np.int32) if n == "tiles" else x for n, x in arrays.items()}
        sizes = [len(array) + -len(array) % _ALIGNMENT for array in arrays.values()]
        joined, start = np.zeros(sum(sizes), np.int32), 0
        for size, array in zip(sizes, arrays.values()):
            joined[start : start + len(array)] = array
            start += size
        with tracing.disable_tracing_modes():
            self._whole = device_tables.CachedTable(torch.from_numpy(joined), device)
            self._fields = fields._replace(**dict(zip(arrays, self._whole.read().split(sizes))))

    def read(self) -> Any:
        """Safe to read on the current stream, or in the graph that it is capturing."""
        self._whole.read()
        return self._fields


def _on_device(
    index: BlockIndex, device: torch.device, make: Callable[..., Any], *settings: Hashable
) -> Any:
    key = make, device, settings
    return index.derived(key, lambda _: _Upload(make(index, *settings), device)).read()


def _walk(offsets: np.ndarray, groups: int, *arrays: Any) -> Walk:
    lengths = np.diff(offsets).reshape(groups, -1).sum(axis=0)
    schedule = np.argsort(-lengths, kind="stable")
    return Walk._make((schedule, offsets, *arrays, groups, len(lengths)))


def _by_lines(index: BlockIndex, by_columns: bool) -> Walk:
    if not by_columns:
        return _walk(index.row_offsets, index.groups, index.cols, None, index.tile_ids, index.tiles)
    offsets, rows, order = index.transposition
    return _walk(offsets, index.groups, rows, order, index.tile_ids[order], index.transposed_tiles)


def walk(index: BlockIndex, device: torch.device, by_columns: bool = False) -> Walk:
    return _on_device(index, device, _by_lines, by_columns)


class _Rows(NamedTuple):
    stacked: Any


def _stacked_rows(index: BlockIndex) -> _Rows:
    return _Rows(index.stacked_rows())


def stacked_rows(index: BlockIndex, device: torch.device) -> Tensor:
    """Each block's row, counting through all groups."""
    return _on_device(index, device, _stacked_rows).stacked


def _lookup(index: BlockIndex) -> Lookup:
    tile_ids = np.full(index.geometry.grid_blocks, ABSENT, np.int32)
    tile_ids[index.stacked_rows() * index.grid[1] + index.cols] = index.tile_ids
    return Lookup(tile_ids, index.tiles, *index.grid, *index.block)


def lookup(index: BlockIndex, device: torch.device) -> Lookup:
    return _on_device(index, device, _lookup)


def lowest_diagonal(index: BlockIndex, side: int) -> int:
    """The least column minus row among the square windows of a layout that has a block."""

    def find(index: BlockIndex) -> int:
        (height, width), (_, rows, cols) = index.block, index.coordinates()
        return int((cols * width - (rows + 1) * height).min()) // side + 1

    return index.derived((lowest_diagonal, side), find)


def _by_diagonals(index: BlockIndex, side: int) -> Walk:
    down, across = index.block[0] // side, index.block[1] // side
    groups, rows, cols = (x[:, None, None] for x in index.coordinates())
    rows, cols = rows * down + np.arange(down)[:, None], cols * across + np.arange(across)
    fields = np.broadcast_arrays(groups, rows, cols, index.tile_ids[:, None, None])
    inside = (rows * side < index.shape[0]) & (cols * side < index.shape[1])
    groups, rows, cols, tile_ids = (x[inside] for x in fields)
    diagonals = cols - rows - lowest_diagonal(index, side)
    count = int(diagonals.max()) + 1
    lines = groups * count + diagonals
    order = np.argsort(lines, kind="stable")
    offsets = arithmetic.offsets(lines, index.groups * count)
    return _walk(offsets, index.groups, cols[order], rows[order], tile_ids[order], index.tiles)


def diagonals(index: BlockIndex, device: torch.device, side: int) -> Walk:
    """A walk over square windows, whose lines are the diagonals from the lowest on.

    `cols` and `stored` are each window's column and row, counted in windows.
    """
    return _on_device(index, device, _by_diagonals, side)


def lists_by_rows(indices: Tensor, blocks: int) -> Lists:
    """An entry that names no block becomes -1 or `blocks`, here and in `lists_by_blocks`."""
    entries = indices.clamp(-1, blocks).int().sort().values.contiguous()
    batch, groups, rows, length = indices.shape
    return Lists(entries, None, batch, groups, rows, length, blocks)


def lists_by_blocks(indices: Tensor, blocks: int) -> Lists:
    batch, groups, rows, length = indices.shape
    named, places = indices.clamp(-1, blocks).int().flatten(2).contiguous().sort(stable=True)
    edges = torch.arange(blocks + 1, dtype=torch.int32, device=indices.device)
    offsets = torch.searchsorted(named, edges.repeat(batch, groups, 1), out_int32=True)
    return Lists(places.int().floor_divide_(length), offsets, batch, groups, rows, length, blocks)
