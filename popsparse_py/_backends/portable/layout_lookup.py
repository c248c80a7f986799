"""Reads a layout on the device of the tensors, from tables that are copied there once.

A *line* is a block row, counting through all groups. A *tile* is an entry of `hidden_tiles`.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ..._compat.tracing import searchsorted
from ..._layout import bitmask
from ..._layout.index import BlockIndex
from . import blocks

ABSENT = 0  # the tile of a block that is not stored


def keeps_all(index: BlockIndex) -> bool:
    return index.num_blocks == index.geometry.grid_blocks and not len(index.tiles)


def lines(index: BlockIndex, samples: range, heads: range, rows: Tensor) -> Tensor:
    """`[samples or 1, heads or 1, *rows.shape]`, for these block rows."""
    head_groups, result, rest = index.groups // index.samples, rows[None, None], (1,) * rows.dim()
    if head_groups > 1:
        own = blocks.arange(heads.start, heads.stop, rows).view(1, -1, *rest)
        result = result.add(own, alpha=index.grid[0])
    if index.samples > 1:
        own = blocks.arange(samples.start, samples.stop, rows).view(-1, 1, *rest)
        result = result.add(own, alpha=head_groups * index.grid[0])
    return result


def lists(index: BlockIndex, lines: Tensor, count: int, is_padded: bool) -> tuple[Tensor, Tensor]:
    """`[..., count]` each: the lines' block columns, and their tiles.

    A shorter line repeats its last column, as `ABSENT`. An empty one names any column.
    """
    starts, lasts = blocks.table(index, _spans, _spans, lines)[lines].split(1, -1)
    stored = starts + torch.arange(count, device=lines.device)
    entries = blocks.table(index, _entries, _entries, lines)
    columns, tiles = entries[stored.minimum(lasts) if is_padded else stored].unbind(-1)
    return columns, tiles.masked_fill(stored > lasts, ABSENT) if is_padded else tiles


def tiles_at(index: BlockIndex, lines: Tensor, columns: Tensor) -> Tensor:
    """Of any blocks, stored or not. The arguments broadcast."""
    places = blocks.table(index, _places, _places, lines)
    wanted = columns.add(lines, alpha=index.grid[1]).contiguous()
    stored = searchsorted(places, wanted)
    tiles = blocks.table(index, _entries, _entries, lines)[:, 1]
    return tiles[stored].masked_fill(places[stored] != wanted, ABSENT)


def hidden_tiles(index: BlockIndex, like: Tensor) -> Tensor:
    """Bool `[tiles, height, width]`: True where masked."""
    return blocks.table(index, _hidden_tiles, _hidden_tiles, like)


def _spans(index: BlockIndex) -> np.ndarray:
    """The first and the last stored block of each line."""
    return np.stack([index.row_offsets[:-1], index.row_offsets[1:] - 1], 1).astype(np.int64)


def _entries(index: BlockIndex) -> np.ndarray:
    """The column and the tile of each stored block, and then of one that is absent."""
    entries = np.full((index.num_blocks + 1, 2), (0, ABSENT), np.int64)
    entries[:-1, 0], entries[:-1, 1] = index.cols, index.tile_ids + (1 - bitmask.FULL)
    return entries


def _places(index: BlockIndex) -> np.ndarray:
    """Of the stored blocks in the whole grid, and then its end. They rise."""
    return np.append(index.stacked_rows() * index.grid[1] + index.cols, index.geometry.grid_blocks)


def _hidden_tiles(index: BlockIndex) -> np.ndarray:
    full = bitmask.full(index.block)
    return ~bitmask.unpack(np.concatenate([np.zeros_like(full), full, index.tiles]), index.block)
