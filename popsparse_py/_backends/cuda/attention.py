"""Allocates attention's results, and launches its kernels."""

from __future__ import annotations

from typing import Any, Callable, Collection, cast

import torch
from torch import Tensor

from ..._layout.index import BlockIndex
from ..interface import AttentionGradOutput, AttentionOptions, AttentionOutput
from . import lists, tables, tuning
from .arguments import Narrowed, Route, Scoring, Tiling, matrices, per_token
from .kernels import attention_bwd, attention_fwd, skip_masked_blocks
from .launch import launch
from .tuning import Plan

_FARTHEST = 2**31 - 1  # a distance that lies beyond every table
_LONGEST = 2**29  # of the queries, the keys and a table: sums of a few of them have 32 bits
_SMALL_GRID = 2**24  # blocks


def is_within_limits(q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions) -> bool:
    """Whether 32 bits can count the tokens, and a selection's `Lookup` is not out of proportion."""
    table, indices = options.relative_bias, options.block_indices
    if max(q.shape[1] * q.shape[2], v.shape[2], 0 if table is None else table.shape[1]) > _LONGEST:
        return False
    return indices is None or (
        indices.shape[2] * indices.shape[3] < 2**31
        and index.geometry.grid_blocks <= max(_SMALL_GRID, 4 * index.num_blocks)
    )


def _scoring(q: Tensor, keys: int, options: AttentionOptions) -> Scoring:
    bias, distances, sinks, p = options.bias, options.distances, options.sinks, options.dropout_p
    return Scoring(
        float(options.scale),
        options.scale_tensor,
        float(options.softcap) or None,
        per_token(options.relative_bias),
        max(-_FARTHEST, min(options.distance, _FARTHEST)),
        None if distances is None else (distances + options.distance).contiguous(),
        None if bias is None else matrices(bias.expand(*q.shape[:3], keys)),
        per_token(options.key_mask),
        per_token(options.q_segments),
        per_token(options.k_segments),
        None if sinks is None else sinks.contiguous(),
        options.seed,
        float(p),
        1 / (1 - p) if p < 1 else 0.0,
    )


class _Call:
    """What the kernels of one pass have in common."""

    def __init__(self, q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions) -> None:
        self.batch, self.heads, self.queries, depth = q.shape
        self.key_batch, self.key_heads, self.keys, value_depth = v.shape
        self.device, self.index, self.options = q.device, index, options
        self.groups = index.groups // index.samples
        kind = tuning.numbers(q.dtype)
        self.work = tuning.Work(tuning.chip(self.device), kind, depth, value_depth)
        self.scoring = _scoring(q, self.keys, options)

    def route(self, parts: int, *sources: Any) -> Route:
        return Route(
            self.batch,
            self.key_batch,
            self.heads,
            self.heads // self.key_heads,
            self.queries,
            self.keys,
            self.groups,
            self.groups if self.index.samples > 1 else 0,
            parts,
            *sources,
        )

    def by_queries(self, splits: bool = False) -> tuple[Plan, Route, Callable[[Tiling], int]]:
        """A plan, its route, and the number of programs for a tiling."""
        index, indices = self.index, self.options.block_indices
        if indices is not None:
            height, width = self._list_block()
            team = self.heads // max(self.key_heads, indices.shape[1])
            plan = tuning.selected((height, width), self.work, False, team)
            lines, met = indices.shape[2], min(indices.shape[3] * width, self.keys)
        elif splits:
            team = self.heads // max(self.key_heads, self.groups)
            plan = tuning.decoding(index.block, self.work, team, self.queries)
            height, lines, met = self.queries, 1, index.num_blocks * index.block[1] // index.groups
        else:
            team, plan = 1, tuning.attention(index.block, self.work, False)
            height, lines, met = index.block[0], index.grid[0], 0
        count, rows = self.batch * self.heads // team * lines, team * height
        parts = 1
        if splits:
            parts = tuning.parts(self.work.chip, count * -(-rows // plan.tiling.rows), met)
        route = self._walk(plan.tiling, parts) if indices is None else self._lists(False, parts)
        return plan, route, lambda tiling: count * parts * -(-rows // tiling.rows)

    def by_keys(self) -> tuple[Plan, Route, Callable[[Tiling], int]]:
        indices = self.options.block_indices
        if indices is None:
            plan = tuning.attention(self.index.block[::-1], self.work, True)
            route = self._walk(plan.tiling, 1)
        else:
            team = self.heads // max(self.key_heads, indices.shape[1])
            plan = tuning.selected(self._list_block()[::-1], self.work, True, team)
            route = self._lists(True, 1)
        width = plan.tiling.height
        count = self.key_batch * self.key_heads * -(-self.keys // width)
        return plan, route, lambda tiling: count * -(-width // tiling.rows)

    def _walk(self, tiling: Tiling, parts: int) -> Route:
        walk = tables.walk(self.index, self.device, tiling.by_keys)
        if self.options.key_mask is None and self.options.q_segments is None:
            return self.route(parts, walk, None, None, None)
        blocks, programs = self.index.num_blocks, self.batch * self.groups * walk.lines * parts
        copies, stride = (1, 0) if self.index.samples > 1 else (self.batch, blocks)
        sizes = [copies * blocks, copies * blocks, programs]
        cols, tile_ids, counts = walk.cols.new_empty(sum(sizes)).split(sizes)
        route = self.route(parts, walk, Narrowed(cols, tile_ids, counts, stride), None, None)
        plan = tuning.narrowing((tiling.height, tiling.width), tiling.by_keys)
        masks = self.scoring.key_mask, self.scoring.q_segments, self.scoring.k_segments
        launch(skip_masked_blocks.narrow, plan, self.device, lambda _: programs, *masks, route)
        return route

    def _list_block(self) -> tuple[int, int]:
        """A side far past the end is cut, though not to each length, as it is a constant."""
        height = 1 if self.queries == 1 else tuning.padded(self.queries)
        width = max(1024, tuning.padded(self.keys))
        return min(self.options.q_block_size, height), min(self.options.kv_block_size, width)

    def _lists(self, by_keys: bool, parts: int) -> Route:
        indices, blocks = (
            cast(Tensor, self.options.block_indices),
            -(-self.keys // self._list_block()[1]),
        )
        listed = (lists.by_blocks if by_keys else lists.by_rows)(indices, blocks)
        return self.route(parts, None, None, listed, tables.lookup(self.index, self.device))


def attend(
    q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
) -> AttentionOutput:
    call = _Call(q, v, index, options)
    batch, heads, queries, depth = call.batch, call.heads, call.queries, call.work.value_depth
    out = q.new_empty(batch, heads, queries, depth)
    softmax_stats = q.new_empty(batch, heads, queries, 2, dtype=torch.float32)
    lse = softmax_stats.new_empty(batch, heads, queries) if options.returns_lse else None
    if not batch * queries:
        return AttentionOutput(out, softmax_stats, lse)
    splits = queries <= tuning.FEW_QUERIES
    plan, route, programs = call.by_queries(splits)
    start = (
        attention_fwd.forward,
        plan,
        call.device,
        programs,
        matrices(q),
        matrices(k),
        matrices(v),
    )
    if not splits:
        launch(*start, matrices(out), softmax_stats, lse, call.scoring, route)
        return AttentionOutput(out, softmax_stats, lse)
    # Even a single part is merged, so that a growing cache never needs another kernel.
    rows, parts, scoring = batch * heads * queries, route.parts, call.scoring
    width = parts * plan.tiling.value_depth
    of_parts = (
        matrices(softmax_stats.new_empty(batch, heads, queries, width)),
        softmax_stats.new_empty(rows * parts * 2),
    )
    without_sinks = scoring if scoring.sinks is None else scoring._replace(sinks=None)
    launch(*start, *of_parts, None, without_sinks, route)
    launch(
        attention_fwd.merge,
        tuning.merging(depth),
        call.device,
        lambda tiling: -(-rows // tiling.rows),
        *of_parts,
        matrices(out.view(1, 1, rows, depth)),
        softmax_stats,
        lse,
        scoring,
        heads,
        queries,
        parts,
    )
    return AttentionOutput(out, softmax_stats, lse)


def differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    results: AttentionOutput,
    upstream: AttentionGradOutput,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    call, softmax_stats = (
        _Call(q, v, index, options),
        cast(Tensor, results.softmax_stats).contiguous(),
    )
    operands = map(matrices, (q, k, v, upstream.out))
    shared = *operands, softmax_stats, torch.empty_like(softmax_stats)
    grads = {"q": q.new_empty(q.shape)}
    for_scale, for_sinks = (
        None if x is None else softmax_stats.new_empty(q.shape[:3])
        for x in (options.scale_tensor, options.sinks)
    )
    grad_lse = None if upstream.lse is None else upstream.lse.contiguous()
    own = matrices(results.out), grad_lse, matrices(grads["q"]), for_scale, for_sinks
    plan, route, programs = call.by_queries()
    launch(
        attention_bwd.backward_queries, plan, q.device, programs, *shared, *own, call.scoring, route
    )
    if "k" in wanted or "v" in wanted:
        grads["k"], grads["v"] = k.new_empty(k.shape), v.new_empty(v.shape)
        outs = matrices(grads["k"]), matrices(grads["v"])
        plan, route, programs = call.by_keys()
        launch(
            attention_bwd.backward_keys,
            plan,
            q.device,
            programs,
            *shared,
            *outs,
            call.scoring,
            route,
        )
    if for_scale is not None:
        grads["scale_tensor"] = for_scale.sum()
    if for_sinks is not None:
        grads["sinks"] = for_sinks.sum((0, 2))
    if "relative_bias" in wanted:
        grads["relative_bias"] = _relative_bias_gradient(call, shared)
    return grads


def _relative_bias_gradient(call: _Call, shared: tuple[Any, ...]) -> Tensor:
    table, index, scoring = cast(Tensor, call.options.relative_bias), call.index, call.scoring
    if not index.num_blocks:
        return table.new_zeros(table.shape)
    plan = tuning.diagonals(index.block, call.work)
    side = plan.tiling.rows
    walk = tables.diagonals(index, call.device, side)
    sums = table.new_zeros(call.batch, call.heads, 2, (walk.lines + 1) * side)
    launch(
        attention_bwd.backward_diagonals,
        plan,
        call.device,
        lambda _: call.batch * call.heads * walk.lines,
        *shared,
        sums,
        scoring,
        call.route(1, walk, None, None, None),
    )
    distance = scoring.distance if scoring.distances is None else scoring.distances[:, None, None]
    start = (tables.lowest_diagonal(index, side) - 1) * side + distance
    by_head = _into_slots(sums.sum(2), start, table.shape[1] // 2).sum(0)
    return by_head if len(table) > 1 else by_head.sum(0, keepdim=True)


def _into_slots(sums: Tensor, start: int | Tensor, reach: int) -> Tensor:
    """`[B, H, distances from start]` as `[B, H, 2 * reach + 1]`, whose ends take the far ones."""
    if not reach:
        return sums.sum(2, keepdim=True)
    count = sums.shape[2]
    distances = torch.arange(count, device=sums.device) + start
    places = torch.arange(1 - reach, reach, device=sums.device) - start
    nearest = places.clamp(0, count - 1)
    inner = sums.gather(2, nearest.expand(*sums.shape[:2], -1)).where(nearest == places, 0)
    before, after = (
        sums.where(is_far, 0).sum(2, keepdim=True)
        for is_far in (distances <= -reach, distances >= reach)
    )
    return torch.cat([before, inner, after], 2)
