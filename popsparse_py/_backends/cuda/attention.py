"""Allocates attention's results, and launches its kernels."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Collection, cast

import torch
from torch import Tensor

from ..._layout.index import BlockIndex
from ..interface import AttentionGradOutput, AttentionOptions, AttentionOutput
from . import tables, tuning
from .arguments import KeySource, Narrowed, Scoring, Tiling, matrices, per_token
from .kernels import attention_bwd, attention_fwd, skip_masked_blocks
from .launch import launch
from .tuning import KernelConfig

_FARTHEST = 2**31 - 1  # a distance that lies beyond every table
_LONGEST = 2**29  # of the queries, the keys and a bias table, so that their sums fit in 32 bits
_SMALL_GRID = 2**24  # blocks


def is_within_limits(q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions) -> bool:
    """Whether 32 bits can count the tokens, and a selection's `Lookup` is small enough."""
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
        self.batch, self.heads, self.queries, head_dim = q.shape
        self.key_batch, self.key_heads, self.keys, value_dim = v.shape
        self.device, self.index, self.options = q.device, index, options
        self.groups = index.groups // index.samples
        kind = tuning.precision_of(q.dtype)
        self.work = tuning.Work(tuning.chip(self.device), kind, head_dim, value_dim)
        self.scoring = _scoring(q, self.keys, options)

    def key_source(self, parts: int, *sources: Any) -> KeySource:
        sizes = self.batch, self.key_batch, self.heads, self.heads // self.key_heads
        stride = self.groups if self.index.samples > 1 else 0
        return KeySource(*sizes, self.queries, self.keys, self.groups, stride, parts, *sources)

    def by_queries(
        self, splits: bool = False
    ) -> tuple[KernelConfig, KeySource, Callable[[Tiling], int]]:
        """Returns the config, the key source, and the number of programs for a tiling."""
        index, indices = self.index, self.options.block_indices
        if indices is not None:
            height, width = self._list_block()
            team = self.heads // max(self.key_heads, indices.shape[1])
            config = tuning.selected((height, width), self.work, False, team)
            lines, keys = indices.shape[2], min(indices.shape[3] * width, self.keys)
        elif splits:
            team = self.heads // max(self.key_heads, self.groups)
            config = tuning.decoding(index.block, self.work, team, self.queries)
            height, lines, keys = self.queries, 1, index.num_blocks * index.block[1] // index.groups
        else:
            team, config = 1, tuning.attention(index.block, self.work, False)
            height, lines, keys = index.block[0], index.grid[0], 0
        count, rows = self.batch * self.heads // team * lines, team * height
        parts = 1
        if splits:
            parts = tuning.parts(self.work.chip, count * -(-rows // config.tiling.rows), keys)
        source = self._walk(config.tiling, parts) if indices is None else self._lists(False, parts)
        return config, source, lambda tiling: count * parts * -(-rows // tiling.rows)

    def by_keys(self) -> tuple[KernelConfig, KeySource, Callable[[Tiling], int]]:
        indices = self.options.block_indices
        if indices is None:
            config = tuning.attention(self.index.block[::-1], self.work, True)
            source = self._walk(config.tiling, 1)
        else:
            team = self.heads // max(self.key_heads, indices.shape[1])
            config = tuning.selected(self._list_block()[::-1], self.work, True, team)
            source = self._lists(True, 1)
        width = config.tiling.height
        count = self.key_batch * self.key_heads * -(-self.keys // width)
        return config, source, lambda tiling: count * -(-width // tiling.rows)

    def _walk(self, tiling: Tiling, parts: int) -> KeySource:
        walk = tables.walk(self.index, self.device, tiling.by_keys)
        if self.options.key_mask is None and self.options.q_segments is None:
            return self.key_source(parts, walk)
        blocks, programs = self.index.num_blocks, self.batch * self.groups * walk.lines * parts
        copies, stride = (1, 0) if self.index.samples > 1 else (self.batch, blocks)
        sizes = [copies * blocks, copies * blocks, programs]
        cols, tile_ids, counts = walk.cols.new_empty(sum(sizes)).split(sizes)
        source = self.key_source(parts, walk, Narrowed(cols, tile_ids, counts, stride))
        config = tuning.narrowing((tiling.height, tiling.width), tiling.by_keys)
        masks = self.scoring.key_mask, self.scoring.q_segments, self.scoring.k_segments
        launch(skip_masked_blocks.narrow, config, self.device, lambda _: programs, *masks, source)
        return source

    def _list_block(self) -> tuple[int, int]:
        """Clamps an oversized block, coarsely, since each block size compiles its own kernel."""
        height = 1 if self.queries == 1 else tuning.padded(self.queries)
        width = max(1024, tuning.padded(self.keys))
        return min(self.options.q_block_size, height), min(self.options.kv_block_size, width)

    def _lists(self, by_keys: bool, parts: int) -> KeySource:
        indices = cast(Tensor, self.options.block_indices)
        blocks = -(-self.keys // self._list_block()[1])
        listed = (tables.lists_by_blocks if by_keys else tables.lists_by_rows)(indices, blocks)
        return self.key_source(parts, None, None, listed, tables.lookup(self.index, self.device))


def attend(
    q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
) -> AttentionOutput:
    call = _Call(q, v, index, options)
    batch, heads, queries, value_dim = call.batch, call.heads, call.queries, call.work.value_dim
    out = q.new_empty(batch, heads, queries, value_dim)
    softmax_stats = q.new_empty(batch, heads, queries, 2, dtype=torch.float32)
    lse = softmax_stats.new_empty(batch, heads, queries) if options.returns_lse else None
    if not batch * queries:
        return AttentionOutput(out, softmax_stats, lse)
    splits = queries <= tuning.FEW_QUERIES
    config, source, programs = call.by_queries(splits)
    qkv = matrices(q), matrices(k), matrices(v)
    forward = partial(launch, attention_fwd.forward, config, call.device, programs, *qkv)
    if not splits:
        forward(matrices(out), softmax_stats, lse, call.scoring, source)
        return AttentionOutput(out, softmax_stats, lse)
    # Even a single part is merged, so that a growing KV cache never needs another kernel.
    rows, parts, scoring = batch * heads * queries, source.parts, call.scoring
    width = parts * config.tiling.value_dim
    part_outs = matrices(softmax_stats.new_empty(batch, heads, queries, width))
    part_stats = softmax_stats.new_empty(rows * parts * 2)
    without_sinks = scoring if scoring.sinks is None else scoring._replace(sinks=None)
    forward(part_outs, part_stats, None, without_sinks, source)
    results = matrices(out.view(1, 1, rows, value_dim)), softmax_stats, lse
    arguments = part_outs, part_stats, *results, scoring, heads, queries, parts
    config = tuning.merging(value_dim)
    launch(attention_fwd.merge, config, call.device, lambda t: -(-rows // t.rows), *arguments)
    return AttentionOutput(out, softmax_stats, lse)


def differentiate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    results: AttentionOutput,
    grad_output: AttentionGradOutput,
    wanted: Collection[str],
) -> dict[str, Tensor]:
    call = _Call(q, v, index, options)
    softmax_stats = cast(Tensor, results.softmax_stats).contiguous()
    operands = map(matrices, (q, k, v, grad_output.out))
    shared = *operands, softmax_stats, torch.empty_like(softmax_stats)
    grads = {"q": q.new_empty(q.shape)}
    for_scale, for_sinks = (
        None if x is None else softmax_stats.new_empty(q.shape[:3])
        for x in (options.scale_tensor, options.sinks)
    )
    grad_lse = None if grad_output.lse is None else grad_output.lse.contiguous()
    own = matrices(results.out), grad_lse, matrices(grads["q"]), for_scale, for_sinks
    config, source, programs = call.by_queries()
    kernel = attention_bwd.backward_queries
    launch(kernel, config, q.device, programs, *shared, *own, call.scoring, source)
    if "k" in wanted or "v" in wanted:
        grads["k"], grads["v"] = k.new_empty(k.shape), v.new_empty(v.shape)
        outs = matrices(grads["k"]), matrices(grads["v"])
        config, source, programs = call.by_keys()
        kernel = attention_bwd.backward_keys
        launch(kernel, config, q.device, programs, *shared, *outs, call.scoring, source)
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
    config = tuning.diagonals(index.block, call.work)
    side = config.tiling.rows
    walk = tables.diagonals(index, call.device, side)
    sums = table.new_zeros(call.batch, call.heads, 2, (walk.lines + 1) * side)
    kernel, programs = attention_bwd.backward_diagonals, call.batch * call.heads * walk.lines
    source = call.key_source(1, walk)
    launch(kernel, config, call.device, lambda _: programs, *shared, sums, scoring, source)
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
