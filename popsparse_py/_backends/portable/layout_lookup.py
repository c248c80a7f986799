"""Reads a layout on the device of the tensors, from tables that are copied there once.

A *line* is a block row, counted over all groups. A *tile* is an entry of `blocks.masked_tiles`.
"""

from __future__ import annotations

import functools
import operator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..._compat.tracing import running_on_ipu, searchsorted
from ..._layout import bitmask
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions
from . import blocks

ABSENT = 0  # the tile of a block that is not stored
_MOST_RUNS = 16  # in a row of a mask, each of which is two comparisons in an IPU's program


def keeps_all(index: BlockIndex) -> bool:
    return index.num_blocks == index.geometry.grid_blocks and not len(index.tiles)


def lines(index: BlockIndex, batch: range, heads: range, rows: Tensor) -> Tensor:
    """`[batch or 1, heads or 1, *rows.shape]`, for these block rows."""
    head_groups, result, rest = index.groups // index.samples, rows[None, None], (1,) * rows.dim()
    if head_groups > 1:
        own = blocks.arange(heads.start, heads.stop, rows).view(1, -1, *rest)
        result = result.add(own, alpha=index.grid[0])
    if index.samples > 1:
        own = blocks.arange(batch.start, batch.stop, rows).view(-1, 1, *rest)
        result = result.add(own, alpha=head_groups * index.grid[0])
    return result


def stored_blocks(
    index: BlockIndex, lines: Tensor, count: int, is_padded: bool
) -> tuple[Tensor, Tensor]:
    """`[..., count]` each: the lines' block columns, and their tiles.

    A shorter line repeats its last column, as `ABSENT`. An empty one names any column.
    """
    starts, lasts = blocks.table(index, _spans, _spans, lines)[lines].split(1, -1)
    stored = starts + torch.arange(count, device=lines.device)
    entries = blocks.table(index, _entries, _entries, lines)
    columns, tiles = entries[stored.minimum(lasts) if is_padded else stored].unbind(-1)
    return columns, tiles.masked_fill(stored > lasts, ABSENT) if is_padded else tiles


def tiles_at(index: BlockIndex, lines: Tensor, columns: Tensor) -> Tensor:
    """The tile of any block, stored or not. The arguments broadcast."""
    positions = blocks.table(index, _positions, _positions, lines)
    wanted = columns.add(lines, alpha=index.grid[1]).contiguous()
    stored = searchsorted(positions, wanted)
    tiles = blocks.table(index, _entries, _entries, lines)[:, 1]
    return tiles[stored].masked_fill(positions[stored] != wanted, ABSENT)


def kept(index: BlockIndex, queries: slice, like: Tensor) -> Tensor:
    """Bool `[B or 1, H or 1, queries, Lk]`: what the layout keeps of these rows."""
    if blocks.is_export_or_ipu_trace():  # which has no `searchsorted`
        return blocks.constant(_kept_on_host(index, queries), like)
    count, (height, width) = queries.stop - queries.start, index.block
    if keeps_all(index):
        return like.new_ones((1, 1, count, index.shape[1]), dtype=torch.bool)
    rows = blocks.arange(queries.start, queries.stop, like)[:, None]
    groups = range(index.samples), range(index.groups // index.samples)
    own_lines = lines(index, *groups, rows // height)
    tiles = tiles_at(index, own_lines, blocks.arange(0, index.grid[1], like))
    positions = (rows % height).add(tiles, alpha=height)
    masked = blocks.masked_tiles(index, like).view(-1, width).index_select(0, positions.flatten())
    return ~masked.view(*positions.shape[:3], -1)[..., : index.shape[1]]


def kept_among(index: BlockIndex, queries: slice, keys: Tensor) -> Tensor:
    """As `kept`, for `keys` from `blocks.positions`."""
    if running_on_ipu():
        return from_runs(_kept_on_host(index, queries), keys)
    return kept(index, queries, keys)


def from_runs(mask: np.ndarray, positions: Tensor) -> Tensor:
    """Bool `[B, H, rows, n]` on an IPU, by comparing `positions` with the ends of each row's runs.

    So the constants grow only with the rows, unless one has many runs.
    """
    *row, column = np.diff(mask, prepend=False, append=False).nonzero()
    counts = np.bincount(np.ravel_multi_index(row, mask.shape[:3]), minlength=mask[..., 0].size)
    most = max(int(counts.max()), 2)
    if most > 2 * _MOST_RUNS:
        return blocks.constant(mask, positions)
    edges = np.zeros((most, *mask.shape[:3], 1), np.int64)
    order = np.arange(len(column)) - np.repeat(counts.cumsum() - counts, counts)
    edges[(order, *row, 0)] = column
    own = positions.narrow(0, 0, mask.shape[3])
    runs = (
        (own >= blocks.constant(first, own)) & (own < blocks.constant(end, own))
        for first, end in zip(edges[::2], edges[1::2])
    )
    return functools.reduce(operator.or_, runs)


def _kept_on_host(index: BlockIndex, queries: slice) -> np.ndarray:
    (height, width), (rows, cols) = index.block, index.grid
    first, end = queries.start // height, -(-queries.stop // height)
    result = np.zeros((index.groups, end - first, height, cols, width), bool)
    for group, own in enumerate(result):
        offsets = index.row_offsets[group * rows + first : group * rows + end + 1]
        stored = slice(offsets[0], offsets[-1])
        own[np.repeat(np.arange(end - first), np.diff(offsets)), :, index.cols[stored]] = (
            index.kept(stored)
        )
    matrices = result.reshape(index.samples, -1, (end - first) * height, cols * width)
    top = queries.start - first * height
    own = matrices[:, :, top : top + queries.stop - queries.start, : index.shape[1]]
    return np.ascontiguousarray(own)


def in_segment(options: AttentionOptions, queries: slice) -> Tensor:
    """Bool `[B, 1, queries, Lk]`. There must be segments."""
    of_queries, of_keys = cast(Tensor, options.q_segments), cast(Tensor, options.k_segments)
    return of_queries[:, None, queries, None] == of_keys[:, None, None, :]


def visible(index: BlockIndex, options: AttentionOptions, queries: slice, keys: Tensor) -> Tensor:
    """As `kept_among`, with the key mask and the segments."""
    result = kept_among(index, queries, keys)
    if options.key_mask is not None:
        result = result & options.key_mask[:, None, None, :]
    return result if options.k_segments is None else result & in_segment(options, queries)


def _spans(index: BlockIndex) -> np.ndarray:
    """The first and the last stored block of each line."""
    return np.stack([index.row_offsets[:-1], index.row_offsets[1:] - 1], 1).astype(np.int64)


def _entries(index: BlockIndex) -> np.ndarray:
    """The column and the tile of each stored block, and then of one that is absent."""
    entries = np.full((index.num_blocks + 1, 2), (0, ABSENT), np.int64)
    entries[:-1, 0], entries[:-1, 1] = index.cols, index.tile_ids + (1 - bitmask.FULL)
    return entries


def _positions(index: BlockIndex) -> np.ndarray:
    """The flat position of each stored block in the grid, in rising order, then the grid's size."""
    return np.append(index.stacked_rows() * index.grid[1] + index.cols, index.geometry.grid_blocks)
