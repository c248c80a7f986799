"""Top-k block selection under any mask, in plain torch ops, a chunk of queries at a time."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._compat import autocast, tracing
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions, BlockSummaries, TopKConfig, acc_dtype
from . import blocks, layout_lookup

_ELEMENTS_AT_ONCE = 2**25
_TRACED_AT_ONCE = 2**24  # in a trace, where every key of a query counts and a row is never split
_INF = float("inf")

# A traced program may be unable to raise. There, this block index marks a row that is over budget.
OVER_BUDGET = -123_456_789


def summarise(k: Tensor, key_mask: Tensor | None, width: int, bounds: bool) -> BlockSummaries:
    """Pools the whole blocks of `k`."""
    end = k.shape[2] // width * width
    kept = (
        k.new_ones((k.shape[0], end), dtype=torch.bool) if key_mask is None else key_mask[:, :end]
    )
    values = _pool_blocks(k[:, :, :end], kept, width, bounds)
    return BlockSummaries(values, by_block(kept, width).long().sum(-1))


def choose(
    q: Tensor,
    k: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    config: TopKConfig,
    pooled: BlockSummaries | None,
) -> Tensor:
    """Returns the block indices, `[B, H or Hkv, rows, K]`."""
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    rows, count = -(-queries // config.height), -(-keys // config.width)
    budget, groups = min(config.blocks, count), kv_heads if config.shared else heads
    if 0 in (batch, rows, budget):
        return q.new_zeros((batch, groups, rows, budget), dtype=torch.int64)
    given, config = config, clipped(config, index)
    if tracing.running_on_ipu() and budget < count:
        _check_budget_on_host(index, options, config, groups)
    scorer = Scorer(k, options, config, pooled)
    batch = batch if isinstance(batch, int) else 1  # a dynamic batch must not decide the chunks
    per_query = batch * heads * keys
    if scorer.by_query and config.bounds:
        per_query *= max(head_dim, 1)
    if blocks.is_export_or_ipu_trace():
        chunk = max(1, _TRACED_AT_ONCE // (per_query * config.height)) * config.height
    else:
        if not scorer.by_query:  # only the masks then have an element for each key
            per_query = batch * (heads * count + index.groups // index.samples * keys)
        chunk = chunk_size(per_query)
    key = blocks.positions(keys, q)
    is_known = tracing.running_on_ipu() and options.key_mask is None and options.q_segments is None

    def totals(own: slice, *_: slice) -> tuple[Tensor, Tensor, Tensor]:
        visible = layout_lookup.visible(index, options, own, key)
        if is_known:  # which spares the IPU a look-up for every score
            on_host = _blocks_on_host(index, own, options, config)
            seen, forced = (layout_lookup.from_runs(x.numpy(), key) for x in on_host)
        else:
            seen, forced = _seen_and_forced(visible, key, own, options, config)
        each = scorer.scores(q[:, :, own], own, visible).masked_fill(~seen, 0)
        scores, seen_by, forced_by = (
            sum_by_row(x.to(each.dtype).expand(each.shape), groups, min(config.height, chunk))
            for x in (each, seen, forced)
        )
        return scores, seen_by > 0, forced_by > 0

    return best_blocks(totals, lambda rows: slice(0, count), chunk, index, given, key)


def best_blocks(
    totals: Callable[..., Any],
    reach: Any,
    chunk: int,
    index: BlockIndex,
    config: TopKConfig,
    key: Any = None,
) -> Tensor:
    """Selects for `chunk` queries at a time.

    `reach(rows)` is a slice of the blocks that holds all that these rows may attend to, and no
    fewer than the budget. `totals(queries, rows, blocks)` gives the blocks' scores, and whether
    they are unmasked and forced, each as `[B, groups, rows, blocks]`. A trace needs `key`, the
    keys' `blocks.positions`.
    """
    (queries, keys), height, is_traced = index.shape, config.height, blocks.is_export_or_ipu_trace()
    budget, count = min(config.blocks, -(-keys // config.width)), -(-queries // height)

    def best(rows: slice) -> Tensor:
        own, end = reach(rows), min(rows.stop * height, queries)
        parts = (totals(x, rows, own) for x in slices(rows.start * height, end, chunk))
        # There are several if one row is that tall.
        scores, seen, forced = functools.reduce(lambda a, b: list(map(torch.add, a, b)), parts)
        if not is_traced:
            tracing.require(forced.sum(3, dtype=torch.int32) <= budget, over_budget(config))
            return _top_blocks(scores, seen, forced, budget, own)
        fits = forced.float().sum(3, keepdim=True) <= budget
        tracing.require(fits, over_budget(config))
        indices = _traced_top_blocks(scores, seen, forced, budget, key)
        return indices.masked_fill(~fits & (blocks.arange(0, budget, fits) == 0), OVER_BUDGET)

    parts = list(slices(0, count, max(1, chunk // height)))
    if is_traced or len(parts) == 1:
        return torch.cat(list(map(best, parts)), 2) if is_traced else best(parts[0])
    # The widest come first, so that a caching allocator can use their memory for the others.
    parts.sort(key=lambda rows: reach(rows).start - reach(rows).stop)
    first = best(parts[0])
    whole = first.new_empty(*first.shape[:2], count, budget)  # `cat` would hold the indices twice
    for part in parts:
        whole[:, :, part] = first if part is parts[0] else best(part)
    return whole


def over_budget(config: TopKConfig) -> str:
    """The message for a row whose first and local keys do not fit."""
    return (
        "the TopK budget is too small for the first and local keys: raise keys, or lower first or "
        f"local. {config.advice()}"
    )


def clipped(config: TopKConfig, index: BlockIndex) -> TopKConfig:
    """`config`, with a block that is no larger than the mask."""
    height, width = map(min, (config.height, config.width), index.shape)
    return config._replace(height=height, width=width)


def chunk_size(elements: int) -> int:
    """How many items of so many elements to process together."""
    return max(1, _ELEMENTS_AT_ONCE // elements)


def _check_budget_on_host(
    index: BlockIndex, options: AttentionOptions, config: TopKConfig, groups: int
) -> None:
    """The CPU's check, for the part of the mask that is known while PopTorch traces."""
    queries, keys = index.shape
    step = config.height * chunk_size(index.groups * keys * config.height)
    for own in slices(0, queries, step):
        forced = _blocks_on_host(index, own, options, config)[1].float()
        forced = sum_by_row(forced, min(groups, forced.shape[1]), config.height) > 0
        if (forced.sum(-1) > config.blocks).any():
            raise ValueError(over_budget(config))


def _blocks_on_host(
    index: BlockIndex, own: slice, options: AttentionOptions, config: TopKConfig
) -> tuple[Tensor, Tensor]:
    """`_seen_and_forced` under the layout alone, as CPU tensors even while PopTorch traces."""
    key = torch.from_numpy(np.arange(index.shape[1]))
    return _seen_and_forced(layout_lookup.kept(index, own, key), key, own, options, config)


def _seen_and_forced(
    visible: Tensor, key: Tensor, own: slice, options: AttentionOptions, config: TopKConfig
) -> tuple[Tensor, Tensor]:
    """Bool `[B, H, queries, blocks]`: those with a `visible` key, and with a first or local one."""
    forced = _forced(visible, key, own, options, config)
    return _any_by_block(visible, config.width), _any_by_block(forced, config.width)


def pools_by_query(options: AttentionOptions, config: TopKConfig) -> bool:
    """Whether the keys that count in a block depend on the query."""
    if config.by_kept_keys or options.q_segments is None:
        return config.by_kept_keys
    return options.q_segments.shape[1] != 1 or blocks.is_export_or_ipu_trace()


class Scorer:
    """Scores blocks against queries. Unless it works `by_query`, `pooled` has every block's key."""

    def __init__(
        self, k: Tensor, options: AttentionOptions, config: TopKConfig, given: BlockSummaries | None
    ) -> None:
        self._k, self._options, self._config = k, options, config
        self.by_query, self.key_mask = pools_by_query(options, config), options.key_mask
        if self.by_query or blocks.is_export_or_ipu_trace():  # which read each key many times
            self._k = k.to(acc_dtype(k.dtype))
        if self.by_query:
            return
        if options.k_segments is not None:  # to a single query, segments are a key mask
            own: Any = options.k_segments == options.q_segments
            self.key_mask = own if self.key_mask is None else own & self.key_mask
        kept = self.key_mask
        # Finding the blocks that were pooled under another mask would synchronize with a device.
        if kept is not None and not (k.is_cpu and tracing.may_branch_on(k)):
            given = None
        start = 0 if given is None else given.values.shape[2] * config.width
        counted = None if kept is None else kept[:, start:]
        self.pooled = _pool_blocks(self._k[:, :, start:], counted, config.width, config.bounds)
        if given is not None:
            known = given.values if kept is None else _repooled(given, k, kept, config)
            self.pooled = torch.cat([known, self.pooled], 2)

    def scores(self, q: Tensor, own: slice, visible: Tensor) -> Tensor:
        """`[B, H, queries, blocks]`, for the queries `own`, which `q` holds."""
        k, width, bounds = self._k, self._config.width, self._config.bounds
        q = q.to(acc_dtype(k.dtype))
        q = by_sign(q) if bounds else q
        if not self.by_query:
            return products(q, self.pooled)
        counted = visible
        if not self._config.by_kept_keys:
            counted = layout_lookup.in_segment(self._options, own)
            counted = counted if self.key_mask is None else counted & self.key_mask[:, None, None]
        if not bounds:
            by_key = by_block(products(q, k), width)[..., None]
            return _pool(by_key, by_block(counted, width), False)[..., 0]
        parts = []
        for keys, kept in _in_chunks(k, counted, width, q.shape[:3].numel() * k.shape[3]):
            keys = keys[:, :, None, None].expand(-1, -1, q.shape[1] // k.shape[1], -1, -1, -1, -1)
            parts.append((_pool(keys.flatten(1, 2), kept, True) * q[:, :, :, None]).sum(-1))
        return torch.cat(parts, 3)


def _pool(keys: Tensor, counted: Tensor, bounds: bool) -> Tensor:
    """From `[..., width, D]` and bool `[..., width]`, to `[..., D]`, or `[..., 2D]` for bounds."""
    keys, counted = keys.to(acc_dtype(keys.dtype)), counted[..., None]
    count = counted.to(keys.dtype).sum(-2)
    if not bounds:
        total = torch.where(counted, keys, keys.new_zeros(())).sum(-2)
        return total / count.masked_fill(count == 0, 1)
    lowest = keys.new_full((), -_INF)
    highest = [torch.where(counted, x, lowest).amax(-2) for x in (keys, -keys)]
    return torch.cat([highest[0], -highest[1]], -1).masked_fill(count == 0, 0)


def _pool_blocks(k: Tensor, kept: Tensor | None, width: int, bounds: bool) -> Tensor:
    """`[B, Hkv, blocks, D or 2D]`. The last block may be partial."""
    kept = k.new_ones((1, k.shape[2]), dtype=torch.bool) if kept is None else kept
    elements = max(k.shape[0], kept.shape[0]) * k.shape[1] * k.shape[3]
    chunks = _in_chunks(k, kept[:, None], width, elements)
    return torch.cat([_pool(keys, mask, bounds) for keys, mask in chunks], 2)


def _repooled(given: BlockSummaries, k: Tensor, kept: Tensor, config: TopKConfig) -> Tensor:
    """`given.values` under the mask `kept`. It reads only the blocks whose count differs."""
    shape = given.counts.shape[1], config.width
    end = shape[0] * shape[1]
    counted = kept[:, :end].reshape(len(kept), *shape)
    counts, values = counted.sum(-1), given.values.expand(len(kept), -1, -1, -1)
    stale = ((counts != given.counts) & (counts > 0)).any(0).nonzero()[:, 0]
    if len(stale) == 0:
        return values
    keys = k[:, :, :end].unflatten(2, shape)[:, :, stale]
    return values.index_copy(2, stale, _pool(keys, counted[:, None, stale], config.bounds))


def _in_chunks(k: Tensor, kept: Tensor, width: int, elements: int) -> Iterator[Any]:
    """Chunks of `k` as `[B, Hkv, blocks, width, D]`, and of `kept` as `[..., blocks, width]`.

    Each key needs so many `elements`.
    """
    parts: Any = [(k, kept)]
    if not blocks.is_export_or_ipu_trace() and k.shape[2] * elements > _ELEMENTS_AT_ONCE:
        step = chunk_size(elements * width) * width
        parts = zip(k.split(step, 2), kept.split(step, -1))
    for keys, own in parts:
        yield by_block(keys.transpose(2, 3), width).permute(0, 1, 3, 4, 2), by_block(own, width)


def _forced(
    visible: Tensor, key: Tensor, own: slice, options: AttentionOptions, config: TopKConfig
) -> Tensor:
    """Which of the `visible` keys, `[B, H, queries, Lk]`, are among a query's first or local."""
    keys = visible.shape[3]
    position = query_positions(own, options, keys, visible)
    through = _cumsum(visible.to(torch.float32 if tracing.running_on_ipu() else torch.int32))
    before = torch.cat([through.new_zeros(*through.shape[:3], 1), through], -1)
    # A key's rank by distance counts the keys between it and its mirror image about the query.
    # Of two at one distance, the earlier wins.
    mirror = blocks.clamp(position + position - key, 0, keys)
    shape = max(visible.shape[0], mirror.shape[0]), *visible.shape[1:]
    at_mirror = _gather(before.expand(*shape[:3], -1), mirror)
    rank = torch.where(key < position, at_mirror - before[..., :-1], through - at_mirror)
    return visible & ((through <= min(config.first, keys)) | (rank <= min(config.local, keys)))


def _gather(x: Tensor, places: Tensor) -> Tensor:
    """`x.gather(3, places)`, for `places` that broadcast. On an IPU they are `[1, 1, rows, n]`."""
    shape = *x.shape[:3], places.shape[3]
    if not tracing.running_on_ipu():
        return x.gather(3, places.expand(shape))
    # If `x` is a constant, PopTorch would fold a gather with int32 indices, which torch refuses.
    starts = blocks.constant(np.arange(x.shape[2])[:, None] * x.shape[3], x)
    return x.flatten(2).index_select(2, (starts + places).flatten()).reshape(shape)


def _cumsum(x: Tensor) -> Tensor:
    if not tracing.running_on_ipu() or x.is_cpu:
        return x.cumsum(-1, dtype=x.dtype)
    shift = 1  # PopART's CumSum multiplies by a triangle, which is quadratic in the length
    while shift < x.shape[-1]:
        x, shift = x + functional.pad(x[..., :-shift], (shift, 0)), 2 * shift
    return x


def _top_blocks(scores: Tensor, seen: Tensor, forced: Tensor, budget: int, own: slice) -> Tensor:
    """The best of the blocks `own`, sorted, and then -1. NaN ranks highest, so that it shows."""
    scores = scores.nan_to_num(torch.finfo(scores.dtype).max)
    ranks = torch.where(seen ^ forced, scores, torch.where(forced, _INF, -_INF))
    best, places = ranks.topk(budget, sorted=False)
    # `torch.topk` breaks a tie for the last place in any way, so put the lowest indices there.
    last = best.amin(3, keepdim=True)
    is_tied = best == last
    ties, wanted = (x.cumsum(3, dtype=torch.int32).contiguous() for x in (ranks == last, is_tied))
    places = torch.where(is_tied, tracing.searchsorted(ties, wanted), places) + own.start
    rising = places.masked_fill(best == -_INF, own.stop).sort(3).values
    return rising.masked_fill(rising == own.stop, -1)


def _traced_top_blocks(
    scores: Tensor, seen: Tensor, forced: Tensor, budget: int, key: Tensor
) -> Tensor:
    """As `_top_blocks`, in the ops that ONNX and PopTorch have."""
    count, most = scores.shape[-1], torch.finfo(scores.dtype).max
    ranks = scores.masked_fill(~(scores < most), most).masked_fill(scores < -most, -most)
    ranks = ranks.masked_fill(~seen, -_INF).masked_fill(forced, _INF)
    if not tracing.running_on_ipu():
        best, order = (x[..., :budget] for x in ranks.sort(dim=-1, descending=True, stable=True))
        rising = order.masked_fill(best == -_INF, count).sort(-1).values
        return rising.masked_fill(rising == count, -1)
    # PopTorch's sort is not stable, so take one maximum at a time. That leaves them in rank order.
    from_end = count - key.narrow(0, 0, count).float()
    chosen = []
    for _ in range(budget):
        best = ranks.amax(-1, keepdim=True)
        place = torch.where(ranks == best, from_end, ranks.new_zeros(())).amax(-1, keepdim=True)
        chosen.append((count - place).masked_fill(best == -_INF, -1))
        ranks = ranks.masked_fill(from_end == place, -_INF)
    return torch.cat(chosen, -1).int()


def slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def by_block(x: Tensor, width: int) -> Tensor:
    """`[..., keys]` as `[..., blocks, width]`, padded with zeros."""
    if x.shape[-1] % width:
        x = torch.cat([x, x.new_zeros(*x.shape[:-1], -x.shape[-1] % width)], -1)
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def _any_by_block(x: Tensor, width: int) -> Tensor:
    return by_block(x, width).to(torch.float32).sum(-1) > 0


def sum_by_row(x: Tensor, groups: int, height: int) -> Tensor:
    """Sums `[B, H, queries, blocks]` to `[B, groups, rows, blocks]`."""
    batch, heads, _, count = x.shape
    of_groups = x.reshape(batch, groups, heads // groups, -1, count).sum(2)
    return by_block(of_groups.transpose(2, 3), height).sum(-1).transpose(2, 3)


def by_sign(q: Tensor) -> Tensor:
    """`[..., 2D]`: the positive part, for a block's maxima, then the negative, for its minima."""
    return torch.cat([q.masked_fill(q < 0, 0), q.masked_fill(q > 0, 0)], -1)


def products(q: Tensor, rows: Tensor) -> Tensor:
    """The dot products of `[B, H, queries, n]` and `[B or 1, Hkv, rows, n]`."""
    (batch, heads, queries, n), kv_heads = q.shape, rows.shape[1]
    stacked = q.reshape(batch, kv_heads, heads // kv_heads * queries, n)
    with autocast.off(q):
        return (stacked @ rows.transpose(2, 3)).reshape(batch, heads, queries, rows.shape[2])


def query_positions(own: slice, options: AttentionOptions, keys: int, like: Tensor) -> Tensor:
    """`[B or 1, 1, queries, 1]`: where the queries `own` lie among the keys, from -1 to `keys`."""
    first, end = own.start - int(options.distance), own.stop - int(options.distance)
    if options.distances is not None:
        found = blocks.arange(first, end, like)[:, None] - options.distances[:, None, None, None]
        return found.clamp(-1, keys)
    if tracing.running_on_ipu():  # clipped on the host, as an IPU has only 32 bits
        return blocks.constant(np.arange(first, end)[None, None, :, None].clip(-1, keys), like)
    return blocks.arange(first, end, like).view(1, 1, -1, 1).clamp(-1, keys)
