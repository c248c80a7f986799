"""Cuts attention into chunks of stored blocks whose scores stay in cache."""

from __future__ import annotations

import functools
from typing import Iterator, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._backends.interface import acc_dtype
from ...._backends.portable import blocks
from ...._backends.portable.recompute import SliceIndex
from ...._layout import arithmetic, bitmask
from ...._layout.index import BlockIndex, Geometry

_CHUNK_SCORES = 2**19


class Band(NamedTuple):
    """Neighbouring block rows of one group, with only the block columns that they use."""

    layout: BlockIndex
    queries: range
    keys: range | np.ndarray
    corners: np.ndarray  # [2, blocks, 1, 1]: each block's first query and key, in the whole layout


def chunks(q: Tensor, k: Tensor, index: BlockIndex, width: int) -> Iterator[Chunk]:
    """Those that have any block. `width` is how many elements each score counts for."""
    (batch, heads), gqa_size = q.shape[:2], q.shape[1] // k.shape[1]
    per_sample, budget = index.groups // index.samples, max(1, _CHUNK_SCORES // width)
    # A chunk has as many heads as it can, since they share what is computed from positions alone.
    most_blocks = max(1, budget // (heads // per_sample * index.geometry.block_elements))
    for group, band in index.derived((_bands, most_blocks), lambda x: _bands(x, most_blocks)):
        sample, head = divmod(group, per_sample)
        samples = range(batch) if index.samples == 1 else range(sample, sample + 1)
        own_heads = range(heads) if per_sample == 1 else range(head, head + 1)
        size = max(band.layout.num_blocks * index.geometry.block_elements, len(band.keys) * 32)
        at_once = max(1, budget // size)
        step = at_once // gqa_size * gqa_size or _largest_divisor(gqa_size, at_once)
        for of_batch in arithmetic.slices(len(samples), max(1, at_once // len(own_heads))):
            for of_heads in arithmetic.slices(len(own_heads), step):
                yield Chunk(band, samples[of_batch], own_heads[of_heads], index, q, k)


def _largest_divisor(number: int, most: int) -> int:
    return next(n for n in range(most, 0, -1) if number % n == 0)


def _bands(index: BlockIndex, most_blocks: int) -> list[tuple[int, Band]]:
    """Each with its group. A band has more than `most_blocks` only if it is one block row."""
    offsets, rows, bands = index.row_offsets.astype(np.int64), index.grid[0], []
    for group in range(index.groups):
        own, first = offsets[group * rows :][: rows + 1], 0
        while own[first] < own[-1]:
            first = int(own.searchsorted(own[first], "right")) - 1  # skips empty rows
            end = max(first + 1, int(own.searchsorted(own[first] + most_blocks, "right")) - 1)
            end = int(own.searchsorted(own[end]))
            bands.append((group, _band(index, first, own[first : end + 1])))
            first = end
    return bands


def _band(index: BlockIndex, first: int, offsets: np.ndarray) -> Band:
    (height, width), stored = index.block, slice(offsets[0], offsets[-1])
    used, cols = np.unique(index.cols[stored].astype(np.int64), return_inverse=True)
    queries = range(index.shape[0])[first * height : (first + len(offsets) - 1) * height]
    keys: range | np.ndarray = range(index.shape[1])[used[0] * width : (used[-1] + 1) * width]
    if used[-1] - used[0] >= len(used):
        listed = (used[:, None] * width + np.arange(width)).ravel()
        keys = listed[listed < index.shape[1]]
    ids = index.tile_ids[stored]
    tiles = np.unique(ids[ids != bitmask.FULL])
    ids = np.where(ids == bitmask.FULL, ids, tiles.searchsorted(ids))
    starts, columns, tile_ids = (x.astype(np.int32) for x in (offsets - offsets[0], cols, ids))
    geometry = Geometry((len(queries), len(keys)), index.block)
    own = BlockIndex(geometry, starts, columns, tile_ids, index.tiles[tiles])
    corners = np.stack([queries.start + own.stacked_rows() * height, used[cols] * width])
    return Band(own, queries, keys, corners[:, :, None, None])


class Chunk:
    """A band of some heads of some batch elements, which together are the kernels' batch."""

    def __init__(
        self, band: Band, batch: range, heads: range, whole: BlockIndex, q: Tensor, k: Tensor
    ) -> None:
        self.index, self._band, self._shape, self._like = band.layout, band, whole.shape, q
        self._batch, self._heads, gqa_size = batch, heads, q.shape[1] // k.shape[1]
        kv_heads = range(heads[0] // gqa_size, heads[-1] // gqa_size + 1)
        self._by_kv_head = len(batch), len(kv_heads), len(heads) // len(kv_heads)
        self._queries = SliceIndex(batch, heads, band.queries)
        if isinstance(band.keys, range):
            self._keys = SliceIndex(batch, kv_heads, band.keys)
        else:
            self._keys = SliceIndex(batch, kv_heads, rows=blocks.constant(band.keys, q))

    def queries(self, x: Tensor) -> Tensor:
        """Of `[B, H, Lq, n]`, as `[batch, 1, queries, n]`."""
        return self._queries.take(x).to(acc_dtype(x.dtype)).flatten(0, 1).unsqueeze(1)

    def keys(self, x: Tensor) -> Tensor:
        """Of `[B or 1, Hkv, Lk, n]`, as `[batch, 1, keys, n]`."""
        part = self._keys.take(x).to(acc_dtype(x.dtype)).unsqueeze(2)
        return part.expand(*self._by_kv_head, -1, -1).flatten(0, 2).unsqueeze(1)

    def set_queries(self, whole: Tensor, part: Tensor) -> None:
        self._queries.take(whole).copy_(self.by_head(part).squeeze(2))

    def add_to_keys(self, whole: Tensor, part: Tensor) -> None:
        part = part.view(*self._by_kv_head, *part.shape[2:])
        part = part.sum(2) if part.shape[2] > 1 else part.squeeze(2)
        self._keys.add(whole, part.sum(0, keepdim=True) if len(part) > len(whole) else part)

    def by_head(self, x: Tensor) -> Tensor:
        """Splits the kernels' batch into batch elements and heads."""
        return x.unflatten(0, (len(self._batch), len(self._heads)))

    def positions(self) -> list[Tensor]:
        """Those of the scores, to broadcast with `by_head`. Slots past the edge repeat it."""
        (height, width), (tops, lefts) = self.index.block, self._band.corners
        arrays = (
            np.array(self._batch).reshape(-1, 1, 1, 1, 1),
            np.array(self._heads).reshape(1, -1, 1, 1, 1),
            np.minimum(tops + np.arange(height)[:, None], self._shape[0] - 1)[None, None],
            np.minimum(lefts + np.arange(width), self._shape[1] - 1)[None, None],
        )
        return [blocks.constant(x, self._like) for x in arrays]

    @functools.cached_property
    def masked(self) -> Tensor | None:
        """Bool `[blocks, height, width]`, or None if all are kept."""
        return blocks.constant(~self.index.kept(), self._like) if len(self.index.tiles) else None

    def row_maxima(self, values: Tensor) -> Tensor:
        """Of `[batch, blocks, height, width]`, as `[batch, 1, queries, 1]`, or else `-inf`."""
        found = values.amax(3)
        lines = blocks.lines(self.index, blocks.ROWS, values)[:, None].expand(found.shape)
        rows = found.new_full((len(found), self.index.grid[0], found.shape[2]), -torch.inf)
        rows = rows.scatter_reduce_(1, lines, found, "amax").flatten(1)
        return rows[:, None, : self.index.shape[0], None]

    def along_rows(self, x: Tensor) -> Tensor:
        """`[batch, 1, queries, 1]` as `[batch, blocks, height, 1]`."""
        lines = blocks.lines(self.index, blocks.ROWS, x)
        return blocks.split_rows(x, self.index.block[0]).index_select(1, lines)
