"""Top-k block selection where the mask gives each query one contiguous range of keys.

A query's visible keys, its first keys and its local keys are then three ranges, so selection needs
no mask with an element for each key.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._compat import autocast
from ..._compat.tracing import searchsorted
from ..._layout import arithmetic, bitmask
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions, BlockSummaries, TopKConfig
from . import blocks, topk


def applies(index: BlockIndex, options: AttentionOptions, config: TopKConfig) -> bool:
    if blocks.is_export_or_ipu_trace() or topk.pools_by_query(options, config) or 0 in index.shape:
        return False
    return index.derived(_key_ranges, _key_ranges).size > 0


def choose(
    q: Tensor,
    k: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    config: TopKConfig,
    pooled: BlockSummaries | None,
) -> Tensor:
    """As `topk.choose`, for a batch that is not empty."""
    clipped = topk.clipped(config, index)
    ranges = _Ranges(q, topk.Scorer(k, options, clipped, pooled), index, options, clipped)
    return topk.best_blocks(ranges.totals, ranges.reach, ranges.chunk, index, config)


def _key_ranges(index: BlockIndex) -> np.ndarray:
    """`[B or 1, H or 1, Lq, 2]`: each query's first key and end. Empty if any range has a gap."""
    (height, width), (queries, keys), gaps = index.block, index.shape, np.empty(0, np.int64)
    kept = bitmask.unpack(index.tiles, index.block)
    counts, firsts, ends = kept.sum(2), kept.argmax(2), width - kept[..., ::-1].argmax(2)
    if ((counts > 0) & (counts != ends - firsts)).any():
        return gaps
    firsts[counts == 0], ends[counts == 0] = keys, -keys
    lines, lefts = index.stacked_rows(), index.cols * np.int64(width)
    is_full = index.tile_ids == bitmask.FULL
    partial = np.flatnonzero(~is_full)

    def extreme(of: np.ufunc, initial: int, in_full: int, in_tiles: np.ndarray) -> np.ndarray:
        by_line = np.full(index.groups * index.grid[0], initial, np.int64)
        of.at(by_line, lines[is_full], lefts[is_full] + in_full)
        by_query = by_line[:, None].repeat(height, 1)
        for part in arithmetic.slices(len(partial), max(1, 2**20 // height)):
            own = partial[part]
            of.at(by_query, lines[own], lefts[own, None] + in_tiles[index.tile_ids[own]])
        return by_query.reshape(index.samples, index.groups // index.samples, -1)[..., :queries]

    first, end = extreme(np.minimum, keys, 0, firsts), extreme(np.maximum, 0, width, ends)
    if (end - first).clip(0).sum() != index.kept_counts().sum():
        return gaps
    # An empty range is put beside its neighbours, so that it does not widen its row.
    latest = np.maximum.accumulate(end, 2)
    return np.stack([np.where(first < end, x, latest) for x in (first, end)], 3)


def _borders(index: BlockIndex, height: int, width: int) -> np.ndarray:
    """`[B or 1, H or 1, rows, 2, 2]`: the minima, then the maxima, of a row's starts and ends.

    They are in blocks. Only the blocks between a minimum and its maximum differ among the queries.
    """
    found, starts = index.derived(_key_ranges, _key_ranges), np.arange(0, index.shape[0], height)
    return np.stack([of.reduceat(found, starts, 2) for of in (np.minimum, np.maximum)], 3) // width


def _ranges(
    index: BlockIndex,
    options: AttentionOptions,
    config: TopKConfig,
    key_mask: Tensor | None,
    q: Tensor,
) -> tuple[Tensor, Tensor]:
    """`[B or 1, H or 1, Lq, 3]` each: the first block and the end of the three ranges."""
    queries, keys = index.shape
    first, local = min(config.first, keys), min(config.local, keys)
    bounds = blocks.table(index, _key_ranges, _key_ranges, q)
    positions = topk.query_positions(slice(0, queries), options, keys, q)
    if key_mask is None:
        near = positions - local // 2
    else:  # keys are then numbered without the masked ones
        batch = q.shape[0]
        before = torch.nn.functional.pad(key_mask.expand(batch, -1).cumsum(1), (1, 0))
        places = searchsorted(before, blocks.arange(1, keys + 2, q).repeat(batch, 1)) - 1
        bounds = _at(before, bounds)
        # The local window slides right while the next key is nearer than its first key.
        mirrors = 2 * positions.flatten(1).expand(batch, -1)
        near = searchsorted(places[:, :-local] + places[:, local:], mirrors)[:, None, :, None]
    start, end, near = torch.broadcast_tensors(*bounds.split(1, 3), near)
    near = near.minimum(end - local).maximum(start)
    starts = torch.cat([start, start, near], 3)
    lasts = torch.cat([end, start + first, near + local], 3).minimum(end) - 1
    is_empty = lasts < starts
    if key_mask is not None:
        starts, lasts = _at(places, starts), _at(places, lasts.clamp(min=0))
    starts = starts // config.width
    return starts, torch.where(is_empty, starts, lasts // config.width + 1)


def _at(table: Tensor, places: Tensor) -> Tensor:
    """Looks `places`, `[B or 1, ...]`, up in each batch element's row of `table`, `[B, n]`."""
    places = places.expand(table.shape[0], *places.shape[1:])
    return table.gather(1, places.flatten(1)).view(places.shape)


class _Ranges:
    """Scores blocks from each query's three ranges, for `topk.best_blocks`."""

    def __init__(
        self, q: Tensor, scorer: topk.Scorer, index: BlockIndex, options: Any, config: TopKConfig
    ) -> None:
        pooled, key_mask = scorer.pooled, scorer.key_mask
        height, width = int(config.height), int(config.width)
        _, kv_heads, count, head_dim = map(int, pooled.shape)
        self._q, self._pooled, self._config, self._height = q, pooled, config, height
        self._groups = kv_heads if config.shared else q.shape[1]
        self._budget = min(config.blocks, count)
        self._starts, self._ends = _ranges(index, options, config, key_mask, q)
        self._filled = None if key_mask is None else topk.by_block(key_mask, width).any(2)
        key, make = ("borders", height, width), lambda x: _borders(x, height, width)
        self._borders = index.derived(key, make)
        # Scores are linear in the query, so queries that see the same blocks are summed first.
        heads_agree = index.groups == index.samples
        self._heads = self._groups if heads_agree else q.shape[1]
        self._edges, per_query = None, count
        if heads_agree and height > 1:
            spread = int(np.diff(self._borders, axis=3).max()) + 1
            per_row = 4 * count + 2 * spread * (height + head_dim)
            if per_row < height * count:  # fewer elements than with a score for each query
                least = blocks.table(index, key, make, q)[:, :, :, 0, :, None]
                self._edges = (least + blocks.arange(0, spread, q)).flatten(3)
                per_query = -(-per_row // height)
        per_query = int(q.shape[0] * (self._heads * per_query + q.shape[1] * head_dim))
        self.chunk = topk.chunk_size(per_query)

    def reach(self, rows: slice) -> slice:
        borders, count = self._borders[:, :, rows], int(self._pooled.shape[2])
        start = min(int(borders.min()), count - self._budget)
        return slice(start, min(max(int(borders.max()) + 1, start + self._budget), count))

    def totals(self, own: slice, rows: slice, reach: slice) -> tuple[Tensor, Tensor, Tensor]:
        scores, inside = self._scores(own, rows, reach)
        seen, forced = inside[..., 0, :], inside[..., 1, :] | inside[..., 2, :]
        if self._filled is not None:
            seen, forced = (x & self._filled[:, None, None, reach] for x in (seen, forced))
        return scores, seen, forced

    def _scores(self, own: slice, rows: slice, reach: slice) -> tuple[Tensor, Tensor]:
        """`[B, groups, rows, blocks]` scores, and bool `[..., 3, blocks]`: the three ranges."""
        pooled, q = self._pooled[:, :, reach], self._q[:, :, own]
        q = topk.by_sign(q) if self._config.bounds else q
        q = q.unflatten(1, (self._heads, -1)).sum(2, dtype=pooled.dtype)
        starts, ends = self._starts[:, :, own], self._ends[:, :, own]
        height = min(self._height, q.shape[2])
        if self._edges is not None:
            edges = (self._edges[:, :, rows] - reach.start).clamp(0, pooled.shape[2] - 1)
            starts, ends = (x - reach.start for x in (starts, ends))
            q, starts, ends = (_by_row(x, height) for x in (q, starts, ends))
            scores = _scores_of_rows(q, pooled, edges, starts[..., :1], ends[..., :1])
            return scores, _covered(starts.mT, ends.mT, pooled.shape[2])
        scores, columns = topk.products(q, pooled), blocks.arange(reach.start, reach.stop, q)
        inside = (starts[..., None] <= columns) & (columns < ends[..., None])
        if self._height == 1 and self._heads == self._groups:
            return scores, inside
        scores = topk.sum_by_row(scores.masked_fill(~inside[..., 0, :], 0), self._groups, height)
        inside = _by_row(inside.flatten(3), height).any(3)
        inside = inside.unflatten(1, (min(inside.shape[1], self._groups), -1)).any(2)
        return scores, inside.unflatten(3, (3, -1))


def _by_row(x: Tensor, height: int) -> Tensor:
    """`[B, H, queries, n]` as `[B, H, rows, height, n]`, padded with zeros."""
    return blocks.split_rows(x, height).unflatten(1, (x.shape[1], -1))


def _scores_of_rows(
    q: Tensor, pooled: Tensor, edges: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """Scores each row's summed query. The `edges`, masked for some, go by query."""
    (batch, _, rows, _, head_dim), kv_heads = q.shape, pooled.shape[1]
    places = edges.flatten(2)[..., None].expand(batch, kv_heads, -1, head_dim)
    at_edges = pooled.expand(batch, -1, -1, -1).gather(2, places).unflatten(2, (rows, -1))
    with autocast.off(q):
        by_query = (q.unflatten(1, (kv_heads, -1)) @ at_edges[:, :, None].mT).flatten(1, 2)
    is_unseen = (edges[:, :, :, None] < starts) | (ends <= edges[:, :, :, None])
    exact = by_query.masked_fill(is_unseen, 0).sum(3)
    return topk.products(q.sum(3), pooled).scatter(3, edges.expand(exact.shape), exact)


def _covered(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """Bool `[..., count]`: the union of `[..., ranges]`. Only empty ranges may lie outside."""
    ones = torch.ones_like(starts, dtype=torch.int32)
    changes = ones.new_zeros(*starts.shape[:-1], count + 1).scatter_add(
        -1, torch.cat([starts, ends], -1).clamp(0, count), torch.cat([ones, -ones], -1)
    )
    return changes.cumsum(-1, dtype=torch.int32)[..., :count] > 0
