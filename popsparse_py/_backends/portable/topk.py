"""Chooses blocks of keys with plain torch ops, a few rows of queries at a time."""

from __future__ import annotations

import functools
from typing import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ..._compat import tracing
from ..._layout import arithmetic
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions, BlockSummaries, TopKConfig, acc_dtype
from . import blocks, scoring, tokens, topk_contiguous

_ELEMENTS_AT_ONCE = 2**25
_TRACED_AT_ONCE = 2**24  # where all of a query's keys count, and a row is never cut
_INF = float("inf")
_OVERFULL = (
    "keys allows fewer blocks than those in which a row's first and local keys lie: "
    "raise keys, or lower first or local"
)


def summarise(k: Tensor, key_mask: Tensor | None, width: int, bounds: bool) -> BlockSummaries:
    """Of the whole blocks of `k`."""
    end = k.shape[2] // width * width
    kept = (
        k.new_ones((k.shape[0], end), dtype=torch.bool) if key_mask is None else key_mask[:, :end]
    )
    counted = kept.reshape(kept.shape[0], 1, end // width, width)
    keys = k[:, :, :end].reshape(*k.shape[:2], end // width, width, k.shape[3])
    values = _in_parts(
        lambda cut: _summaries(cut(keys, 2), cut(counted, 2), bounds),
        keys.shape[2],
        kept.shape[0] * k.shape[1] * width * k.shape[3],
        2,
    )
    return BlockSummaries(values, counted[:, 0].long().sum(-1))


def _in_parts(function: Callable[..., Tensor], count: int, elements: int, dim: int) -> Tensor:
    """Joins along `dim` what `function(cut)` makes of a few of `count` blocks at a time.

    Each needs so many `elements`. `cut(x, dim, width=1)` gives those blocks' part of a tensor.
    """
    if blocks.is_export_or_ipu_trace() or count * elements <= _ELEMENTS_AT_ONCE:
        return function(lambda x, *_: x)

    def cut(part: slice, x: Tensor, dim: int, width: int = 1) -> Tensor:
        return x[(slice(None),) * dim + (slice(part.start * width, part.stop * width),)]

    parts = arithmetic.slices(count, max(1, _ELEMENTS_AT_ONCE // elements))
    return torch.cat([function(functools.partial(cut, part)) for part in parts], dim)


def _summaries(keys: Tensor, counted: Tensor, bounds: bool) -> Tensor:
    """From `[..., width, D]` and bool `[..., width]`, to `[..., D]` or for bounds `[..., 2D]`."""
    keys, counted = keys.to(acc_dtype(keys.dtype)), counted[..., None]
    count = counted.to(keys.dtype).sum(-2)
    if not bounds:
        return torch.where(counted, keys, keys.new_zeros(())).sum(-2) / count.masked_fill(
            count == 0, 1
        )
    lowest = keys.new_full((), -_INF)
    highest = [torch.where(counted, x, lowest).amax(-2) for x in (keys, -keys)]
    return torch.cat([highest[0], -highest[1]], -1).masked_fill(count == 0, 0)


def choose(
    q: Tensor,
    k: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    rule: TopKConfig,
    summaries: BlockSummaries | None,
) -> Tensor:
    (batch, heads, queries, depth), (_, key_heads, keys, _) = q.shape, k.shape
    rows, count = -(-queries // rule.height), -(-keys // rule.width)
    budget, lists = min(rule.blocks, count), key_heads if rule.shared else heads
    if 0 in (batch, rows, budget):
        return q.new_zeros((batch, lists, rows, budget), dtype=torch.int64)
    overfull = f"{_OVERFULL}. {rule.advice()}"
    rule = rule._replace(height=min(rule.height, queries), width=min(rule.width, keys))
    scorer = _Scorer(k, options, rule, summaries)
    if not (blocks.is_export_or_ipu_trace() or scorer.goes_by_query) and topk_contiguous.exist(
        index
    ):
        chooser = topk_contiguous.Chooser(
            q, scorer.summaries, scorer.key_mask, index, options, rule
        )
        return chooser.choose(_ELEMENTS_AT_ONCE, overfull)
    depths = max(depth, 1) if scorer.goes_by_query and rule.bounds else 1
    per_query = batch * heads * keys * depths
    if blocks.is_export_or_ipu_trace():
        at_once = max(1, _TRACED_AT_ONCE // (per_query * rule.height)) * rule.height
    else:
        if not scorer.goes_by_query:  # only the masks then have an element for each key
            per_query = batch * (heads * count + index.groups // index.samples * keys)
        at_once = max(1, _ELEMENTS_AT_ONCE // per_query)
    step = max(1, at_once // rule.height) * rule.height

    def sums(own: slice) -> list[Tensor]:
        """`[B, lists, rows, blocks]`: the scores, and how many queries see and force each."""
        visible = tokens.visible(index, options, own, q)
        seen, forced = (
            scoring.by_block(x, rule.width).to(torch.float32).sum(-1) > 0
            for x in (visible, _forced(visible, own, options, rule))
        )
        scores = scorer.scores(q[:, :, own], own, visible).masked_fill(~seen, 0)
        return [
            scoring.sum_by_row(
                x.to(scores.dtype).expand(scores.shape), lists, min(rule.height, at_once)
            )
            for x in (scores, seen, forced)
        ]

    def best(own: slice) -> Tensor:
        parts = map(sums, scoring.slices(own.start, own.stop, at_once))  # several of one tall row
        scores, seen_by, forced_by = functools.reduce(
            lambda total, part: list(map(torch.add, total, part)), parts
        )
        tracing.require((forced_by > 0).to(torch.float32).sum(-1) <= budget, overfull)
        return _best(scores, seen_by > 0, forced_by > 0, budget)

    return _joined(map(best, scoring.slices(0, queries, step)), rows)


def _joined(parts: Iterator[Tensor], rows: int) -> Tensor:
    """As `cat` along the rows, which would hold the lists twice: nothing here is larger."""
    if blocks.is_export_or_ipu_trace():
        return torch.cat(list(parts), 2)
    first = next(parts)
    done = first.shape[2]
    if done == rows:
        return first
    whole = first.new_empty(*first.shape[:2], rows, first.shape[3])
    whole[:, :, :done] = first
    for part in parts:
        whole[:, :, done : done + part.shape[2]] = part
        done += part.shape[2]
    return whole


class _Scorer:
    def __init__(
        self, k: Tensor, options: AttentionOptions, rule: TopKConfig, given: BlockSummaries | None
    ) -> None:
        self._options, self._rule, self._key_heads = options, rule, k.shape[1]
        unhidden, has_segments = options.key_mask, options.k_segments is not None
        # Only the host can act on which summaries are stale, and it must not wait for a device.
        is_masked = has_segments or unhidden is not None
        if rule.by_kept_keys or (is_masked and not (k.is_cpu and tracing.may_branch_on(k))):
            given = None
        if options.q_segments is not None and options.k_segments is not None:
            # To a single query, segments are a key mask.
            if options.q_segments.shape[1] == 1 and not blocks.is_export_or_ipu_trace():
                own = options.k_segments == options.q_segments
                unhidden, has_segments = own if unhidden is None else own & unhidden, False
            else:
                given = None
        self.key_mask = unhidden
        # Then which keys of a block count depends on the query.
        self.goes_by_query = rule.by_kept_keys or has_segments
        start = 0 if given is None else given.values.shape[2] * rule.width
        self._k, self._wide = k[:, :, start:], acc_dtype(k.dtype)
        if (
            self.goes_by_query or blocks.is_export_or_ipu_trace()
        ):  # or else each part is read only once
            self._k = self._k.to(self._wide)
        everything = k.new_ones((1, self._k.shape[2]), dtype=torch.bool)
        self._unhidden = everything if unhidden is None else unhidden[:, start:]
        self._count = -(-self._k.shape[2] // rule.width)
        if not self.goes_by_query:
            self.summaries = self._summarised()
            if given is not None:
                known = given.values if unhidden is None else _refreshed(given, k, unhidden, rule)
                self.summaries = torch.cat([known, self.summaries], 2)

    def scores(self, q: Tensor, own: slice, visible: Tensor) -> Tensor:
        """`[B, H, queries, blocks]`, for the queries `own`, whose rows are `q`."""
        q, width = q.to(self._wide), self._rule.width
        if self._rule.bounds:
            q = scoring.by_sign(q)
        if not self.goes_by_query:
            return scoring.products(q, self.summaries)
        counted = visible
        if not self._rule.by_kept_keys:
            counted = tokens.in_segment(self._options, own) & self._unhidden[:, None, None]
        counted = scoring.by_block(counted, width)
        if not self._rule.bounds:
            products = scoring.by_block(scoring.products(q, self._k), width)
            return _summaries(products[..., None], counted, False)[..., 0]

        def bounds(cut: Callable[..., Tensor]) -> Tensor:
            keys = self._keys_by_block(cut)[:, :, None, None]
            keys = keys.expand(-1, -1, q.shape[1] // self._key_heads, -1, -1, -1, -1).flatten(1, 2)
            return (_summaries(keys, cut(counted, 3), True) * q[:, :, :, None]).sum(-1)

        return _in_parts(bounds, self._count, q.shape[:3].numel() * width * self._k.shape[3], 3)

    def _summarised(self) -> Tensor:
        (batch, heads, _, depth), rule = self._k.shape, self._rule
        counted = scoring.by_block(self._unhidden, rule.width)[:, None]
        return _in_parts(
            lambda cut: _summaries(self._keys_by_block(cut), cut(counted, 2), rule.bounds),
            self._count,
            max(batch, counted.shape[0]) * heads * rule.width * depth,
            2,
        )

    def _keys_by_block(self, cut: Callable[..., Tensor]) -> Tensor:
        """`[B, Hkv, blocks, width, D]`."""
        keys = cut(self._k, 2, self._rule.width)
        return scoring.by_block(keys.transpose(2, 3), self._rule.width).permute(0, 1, 3, 4, 2)


def _refreshed(given: BlockSummaries, k: Tensor, unhidden: Tensor, rule: TopKConfig) -> Tensor:
    """Their values for each sample. Only the stale blocks of `k` are read."""
    shape = given.counts.shape[1], rule.width
    end = shape[0] * shape[1]
    counted = unhidden[:, :end].reshape(len(unhidden), *shape)
    counts, values = counted.sum(-1), given.values.expand(len(unhidden), -1, -1, -1)
    stale = ((counts != given.counts) & (counts > 0)).any(0).nonzero()[:, 0]
    if len(stale) == 0:
        return values
    keys = k[:, :, :end].unflatten(2, shape)[:, :, stale]
    return values.index_copy(2, stale, _summaries(keys, counted[:, None, stale], rule.bounds))


def _forced(visible: Tensor, own: slice, options: AttentionOptions, rule: TopKConfig) -> Tensor:
    """Those of the `visible` keys, `[B, H, queries, Lk]`, that are among the first or local."""
    keys = visible.shape[3]
    centre = scoring.centres(own, options, keys, visible)
    key = blocks.arange(0, keys, visible)
    through = _running_sum(visible.to(torch.float32 if tracing.running_on_ipu() else torch.int32))
    before = torch.cat([torch.zeros_like(through.narrow(3, 0, 1)), through], -1)
    # The keys at least as near as one lie between it and its mirror image, where the earlier wins.
    mirror = centre + centre - key
    mirror = mirror.masked_fill(mirror < 0, 0).masked_fill(mirror > keys, keys)
    shape = max(visible.shape[0], mirror.shape[0]), *visible.shape[1:]
    at_mirror = _along_rows(before.expand(*shape[:3], -1), mirror)
    as_near = torch.where(key < centre, at_mirror - before[..., :-1], through - at_mirror)
    return visible & ((through <= min(rule.first, keys)) | (as_near <= min(rule.local, keys)))


def _along_rows(x: Tensor, places: Tensor) -> Tensor:
    """`x.gather(3, places)`, for `places` that broadcast. On an IPU they are `[1, 1, rows, n]`."""
    shape = *x.shape[:3], places.shape[3]
    if not tracing.running_on_ipu():
        return x.gather(3, places.expand(shape))
    # If `x` is a constant, PopTorch would compute a gather with int32 indices, which torch refuses.
    starts = blocks.constant(np.arange(x.shape[2])[:, None] * x.shape[3], x)
    return x.flatten(2).index_select(2, (starts + places).flatten()).reshape(shape)


def _running_sum(x: Tensor) -> Tensor:
    if not tracing.running_on_ipu():
        return x.cumsum(-1, dtype=x.dtype)
    shift = 1  # PopART's own multiplies by a triangle, which is quadratic in the length
    while shift < x.shape[-1]:
        x, shift = x + torch.cat([torch.zeros_like(x[..., :shift]), x[..., :-shift]], -1), 2 * shift
    return x


def _best(scores: Tensor, seen: Tensor, forced: Tensor, budget: int) -> Tensor:
    """The indices `[..., budget]`. NaN ranks highest, so that it shows in attention's result."""
    count, most = scores.shape[-1], torch.finfo(scores.dtype).max
    ranks = scores.masked_fill(~(scores < most), most).masked_fill(scores < -most, -most)
    ranks = ranks.masked_fill(~seen, -_INF).masked_fill(forced, _INF)
    if tracing.running_on_ipu():
        return _best_one_by_one(ranks, budget)
    best, order = (x[..., :budget] for x in ranks.sort(dim=-1, descending=True, stable=True))
    rising = order.masked_fill(best == -_INF, count).sort(-1).values
    return rising.masked_fill(rising == count, -1)


def _best_one_by_one(ranks: Tensor, budget: int) -> Tensor:
    """PopTorch's sort does not promise ties to the lower index. This leaves them in rank order."""
    count = ranks.shape[-1]
    from_end = blocks.constant(np.arange(count, 0, -1, dtype=np.float32), ranks)
    chosen = []
    for _ in range(budget):
        best = ranks.amax(-1, keepdim=True)
        place = torch.where(ranks == best, from_end, ranks.new_zeros(())).amax(-1, keepdim=True)
        chosen.append((count - place).masked_fill(best == -_INF, -1))
        ranks = ranks.masked_fill(from_end == place, -_INF)
    return torch.cat(chosen, -1).int()
