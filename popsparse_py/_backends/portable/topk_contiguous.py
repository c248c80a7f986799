"""Chooses blocks where the layout gives each query one interval of keys.

What a query sees, its first keys and its local keys are then three *runs*, which need no mask.
"""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from ..._compat import autocast, tracing
from ..._compat.tracing import searchsorted
from ..._layout import arithmetic, bitmask
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions, TopKConfig
from . import blocks, scoring

_INF = float("inf")


def exist(index: BlockIndex) -> bool:
    return index.derived(_intervals, _intervals).size > 0


def _intervals(index: BlockIndex) -> np.ndarray:
    """`[samples, heads or 1, Lq, 2]`: each query's first key and end. Empty if any has a gap."""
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
    # An empty one lies beside the others, so that it does not widen its row.
    latest = np.maximum.accumulate(end, 2)
    return np.stack([np.where(first < end, x, latest) for x in (first, end)], 3)


def _borders(index: BlockIndex, height: int, width: int) -> np.ndarray:
    """`[samples, heads or 1, rows, 2, 2]`: the least, then the most, of a row's intervals in
    blocks. Any block outside those two ranges is inside all of the intervals, or outside all.
    """
    found, starts = index.derived(_intervals, _intervals), np.arange(0, index.shape[0], height)
    return np.stack([of.reduceat(found, starts, 2) for of in (np.minimum, np.maximum)], 3) // width


def _runs(
    index: BlockIndex,
    options: AttentionOptions,
    rule: TopKConfig,
    unhidden: Tensor | None,
    q: Tensor,
) -> tuple[Tensor, Tensor]:
    """`[B or 1, H or 1, Lq, 3]` each: the first block of each run, and its end."""
    queries, keys = index.shape
    first, local = min(rule.first, keys), min(rule.local, keys)
    bounds = blocks.table(index, _intervals, _intervals, q)
    centres = scoring.centres(slice(0, queries), options, keys, q)
    if unhidden is None:
        near = centres - local // 2
    else:  # keys are then numbered without the hidden ones
        batch = q.shape[0]
        before = torch.nn.functional.pad(unhidden.expand(batch, -1).cumsum(1), (1, 0))
        places = searchsorted(before, blocks.arange(1, keys + 2, q).repeat(batch, 1)) - 1
        bounds = _at(before, bounds)
        # The local keys move on for as long as the next one is nearer than their earliest.
        mirrors = 2 * centres.flatten(1).expand(batch, -1)
        near = searchsorted(places[:, :-local] + places[:, local:], mirrors)[:, None, :, None]
    start, end, near = torch.broadcast_tensors(*bounds.split(1, 3), near)
    near = near.minimum(end - local).maximum(start)
    starts = torch.cat([start, start, near], 3)
    lasts = torch.cat([end, start + first, near + local], 3).minimum(end) - 1
    is_empty = lasts < starts
    if unhidden is not None:
        starts, lasts = _at(places, starts), _at(places, lasts.clamp(min=0))
    starts = starts // rule.width
    return starts, torch.where(is_empty, starts, lasts // rule.width + 1)


def _at(table: Tensor, places: Tensor) -> Tensor:
    """Of `[B, n]` and `[B or 1, ...]`."""
    places = places.expand(table.shape[0], *places.shape[1:])
    return table.gather(1, places.flatten(1)).view(places.shape)


class Chooser:
    """From the `summaries` of all blocks, `[B or 1, Hkv, blocks, n]`."""

    def __init__(
        self,
        q: Tensor,
        summaries: Tensor,
        unhidden: Tensor | None,
        index: BlockIndex,
        options: AttentionOptions,
        rule: TopKConfig,
    ) -> None:
        height, width = int(rule.height), int(rule.width)
        _, key_heads, count, depth = map(int, summaries.shape)
        self._q, self._summaries, self._rule, self._height = q, summaries, rule, height
        self._lists = key_heads if rule.shared else q.shape[1]
        self._budget = min(rule.blocks, count)
        self._starts, self._ends = _runs(index, options, rule, unhidden, q)
        self._filled = None if unhidden is None else scoring.by_block(unhidden, width).any(2)
        key, make = ("borders", height, width), lambda x: _borders(x, height, width)
        self._borders = index.derived(key, make)
        # Scores are linear in the query, so those that see the same blocks are summed beforehand.
        heads_agree = index.groups == index.samples
        self._heads = self._lists if heads_agree else q.shape[1]
        self._edges, per_query = None, count
        if heads_agree and height > 1:
            spread = int(np.diff(self._borders, axis=3).max()) + 1
            per_row = 4 * count + 2 * spread * (height + depth)
            if per_row < height * count:  # fewer elements than with a score for each query
                least = blocks.table(index, key, make, q)[:, :, :, 0, :, None]
                self._edges = (least + blocks.arange(0, spread, q)).flatten(3)
                per_query = -(-per_row // height)
        self._per_query = int(q.shape[0] * (self._heads * per_query + q.shape[1] * depth))

    def choose(self, elements: int, overfull: str) -> Tensor:
        """With about so many `elements` in a tensor at once."""
        at_once, rows = max(1, elements // self._per_query), self._borders.shape[2]
        step = max(1, at_once // self._height)
        parts = [(own, self._reach(own)) for own in scoring.slices(0, rows, step)]
        # The widest come first, so that a caching allocator can use their memory for the others.
        parts.sort(key=lambda part: part[1].start - part[1].stop)
        widest = self._best(*parts[0], at_once, overfull)
        if len(parts) == 1:
            return widest
        whole = widest.new_empty(*widest.shape[:2], rows, self._budget)
        whole[:, :, parts[0][0]] = widest
        for own, reach in parts[1:]:
            whole[:, :, own] = self._best(own, reach, at_once, overfull)
        return whole

    def _reach(self, rows: slice) -> slice:
        """The blocks that these rows may see, and at least as many as they list."""
        borders, count = self._borders[:, :, rows], int(self._summaries.shape[2])
        start = min(int(borders.min()), count - self._budget)
        return slice(start, min(max(int(borders.max()) + 1, start + self._budget), count))

    def _best(self, rows: slice, reach: slice, at_once: int, overfull: str) -> Tensor:
        end = min(rows.stop * self._height, self._q.shape[2])
        parts = scoring.slices(rows.start * self._height, end, at_once)  # several of one tall row
        scores, inside = functools.reduce(
            lambda total, part: (total[0] + part[0], total[1] | part[1]),
            (self._totals(own, rows, reach) for own in parts),
        )
        seen, forced = inside[..., 0, :], inside[..., 1, :] | inside[..., 2, :]
        if self._filled is not None:
            seen, forced = (x & self._filled[:, None, None, reach] for x in (seen, forced))
        tracing.require(forced.sum(3, dtype=torch.int32) <= self._budget, overfull)
        most = torch.finfo(scores.dtype).max  # NaN ranks highest, so that it shows in attention
        scores = scores.nan_to_num(most)
        scores = torch.where(seen ^ forced, scores, torch.where(forced, _INF, -_INF))
        return _highest(scores, self._budget, reach)

    def _totals(self, own: slice, rows: slice, reach: slice) -> tuple[Tensor, Tensor]:
        """`[B, lists, rows, blocks]` scores, and bool `[..., 3, blocks]`: what the runs cover."""
        summaries, q = self._summaries[:, :, reach], self._q[:, :, own]
        q = scoring.by_sign(q) if self._rule.bounds else q
        q = q.unflatten(1, (self._heads, -1)).sum(2, dtype=summaries.dtype)
        starts, ends = self._starts[:, :, own], self._ends[:, :, own]
        height = min(self._height, q.shape[2])
        if self._edges is not None:
            edges = (self._edges[:, :, rows] - reach.start).clamp(0, summaries.shape[2] - 1)
            starts, ends = (x - reach.start for x in (starts, ends))
            q, starts, ends = (_by_row(x, height) for x in (q, starts, ends))
            scores = _scores_of_rows(q, summaries, edges, starts[..., :1], ends[..., :1])
            return scores, _covered(starts.mT, ends.mT, summaries.shape[2])
        scores, columns = scoring.products(q, summaries), blocks.arange(reach.start, reach.stop, q)
        inside = (starts[..., None] <= columns) & (columns < ends[..., None])
        if self._height == 1 and self._heads == self._lists:
            return scores, inside
        scores = scoring.sum_by_row(scores.masked_fill(~inside[..., 0, :], 0), self._lists, height)
        inside = _by_row(inside.flatten(3), height).any(3)
        inside = inside.unflatten(1, (min(inside.shape[1], self._lists), -1)).any(2)
        return scores, inside.unflatten(3, (3, -1))


def _by_row(x: Tensor, height: int) -> Tensor:
    """`[B, H, queries, n]` as `[B, H, rows, height, n]`, padded with zeros."""
    return blocks.split_rows(x, height).unflatten(1, (x.shape[1], -1))


def _scores_of_rows(
    q: Tensor, summaries: Tensor, edges: Tensor, starts: Tensor, ends: Tensor
) -> Tensor:
    """For `q` by row. Only the `edges`, which some of a row may not see, are scored by query."""
    (batch, _, rows, _, depth), key_heads = q.shape, summaries.shape[1]
    places = edges.flatten(2)[..., None].expand(batch, key_heads, -1, depth)
    at_edges = summaries.expand(batch, -1, -1, -1).gather(2, places).unflatten(2, (rows, -1))
    with autocast.off(q):
        by_query = (q.unflatten(1, (key_heads, -1)) @ at_edges[:, :, None].mT).flatten(1, 2)
    is_unseen = (edges[:, :, :, None] < starts) | (ends <= edges[:, :, :, None])
    exact = by_query.masked_fill(is_unseen, 0).sum(3)
    return scoring.products(q.sum(3), summaries).scatter(3, edges.expand(exact.shape), exact)


def _covered(starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """Bool `[..., count]`: the union of `[..., runs]`. Only empty runs may lie outside."""
    ones = torch.ones_like(starts, dtype=torch.int32)
    changes = ones.new_zeros(*starts.shape[:-1], count + 1).scatter_add(
        -1, torch.cat([starts, ends], -1).clamp(0, count), torch.cat([ones, -ones], -1)
    )
    return changes.cumsum(-1, dtype=torch.int32)[..., :count] > 0


def _highest(ranks: Tensor, budget: int, reach: slice) -> Tensor:
    """The blocks of the highest `ranks` above `-inf`, rising, and then -1."""
    best, places = ranks.topk(budget, sorted=False)
    # `topk` takes any of those that tie for the last place, so as many of the lowest replace them.
    last = best.amin(3, keepdim=True)
    is_tied = best == last
    ties, wanted = (x.cumsum(3, dtype=torch.int32).contiguous() for x in (ranks == last, is_tied))
    places = torch.where(is_tied, searchsorted(ties, wanted), places) + reach.start
    rising = places.masked_fill(best == -_INF, reach.stop).sort(3).values
    return rising.masked_fill(rising == reach.stop, -1)
