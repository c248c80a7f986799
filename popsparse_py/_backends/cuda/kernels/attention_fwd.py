"""The forward kernels of attention. `softmax_stats` is `[B, H, Lq, 2]`, and `lse` `[B, H, Lq]`."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import KeySource, Matrices, Scoring
from .kv_iteration import begin, load_rows, next_tokens, numbered, own_queries, store_rows
from .memory import LOWEST, MASKED, store
from .score_mods import (
    EMPTY,
    dropout_keeps,
    in_base_2,
    load_scalars,
    log_sum_exp,
    scores_of,
    unmasked,
)


@triton.jit
def _finish_rows(
    row_max: tl.tensor,
    row_sum: tl.tensor,
    places: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    softmax_stats: tl.tensor,
    lse: tl.tensor,
    scoring: Scoring,
) -> tl.tensor:
    """Writes some rows' softmax statistics, and returns the factor for their weighted sums."""
    log_sum = tl.where(row_sum == 0, EMPTY, tl.log2(row_sum))
    tl.store(softmax_stats + 2 * places, row_max, valid)
    tl.store(softmax_stats + 2 * places + 1, log_sum, valid)
    total, factor = log_sum_exp(row_max, log_sum, scoring), 1 / tl.where(row_sum == 0, 1.0, row_sum)
    if lse is not None:
        tl.store(lse + places, tl.where(row_sum == 0, MASKED, total), valid)
    if scoring.sinks is not None:
        factor /= 1 + tl.exp(tl.load(scoring.sinks + heads) - total)
    return factor


@triton.jit
def forward(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    out: Matrices,
    softmax_stats: tl.tensor,
    lse: tl.tensor,
    scoring: Scoring,
    source: KeySource,
    T: tl.constexpr,
) -> None:
    """The parts of a row have their results side by side, in `out` and in `softmax_stats`."""
    queries, head, line, part = own_queries(source, T)
    scalars = load_scalars(scoring, queries.sample)
    q_rows = load_rows(q, queries, T.dim)
    row_max = tl.full((T.rows,), LOWEST, tl.float32)
    row_sum = tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, T.value_dim), tl.float32)
    steps, cursor = begin(source, queries, head, line, part, T)
    for step in range(steps):
        cursor, listed, spot = next_tokens(
            source, cursor, step, queries.sample, head // source.sharing, T
        )
        keys = unmasked(listed, scoring)
        k_rows, v_rows = load_rows(k, keys, T.dim), load_rows(v, keys, T.value_dim)
        products = tl.dot(q_rows, tl.trans(k_rows), input_precision=T.precision)
        scores, _slope = scores_of(products, queries, keys, spot, scalars, scoring, source, T)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(in_base_2(scores - new_max[:, None], scoring))
        decay = tl.exp2(in_base_2(row_max - new_max, scoring))
        row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
        if scoring.seed is not None:
            weights = tl.where(dropout_keeps(queries, keys, scalars, scoring, T), weights, 0)
        total *= decay[:, None]
        total = tl.dot(weights.to(v_rows.dtype), v_rows, total, input_precision=T.precision)
    first, places = numbered(source, queries)
    places = (first + places) * source.parts + part
    factor = _finish_rows(
        row_max, row_sum, places, queries.head, queries.valid, softmax_stats, lse, scoring
    )
    store_rows(out, queries, total * (factor * scoring.survivor_scale)[:, None], part * T.value_dim)


@triton.jit
def merge(
    part_outs: Matrices,
    part_stats: tl.tensor,
    out: Matrices,
    softmax_stats: tl.tensor,
    lse: tl.tensor,
    scoring: Scoring,
    heads: tl.tensor,
    queries: tl.tensor,
    parts: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Merges the parts of each row by their log-sum-exp. `out` has all rows in one matrix."""
    top = tl.program_id(0) * T.rows
    rows = top + tl.arange(0, T.rows)
    row_max = tl.full((T.rows,), LOWEST, tl.float32)
    row_sum = tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, T.value_dim), tl.float32)
    for start in range(0, parts, T.step):
        own = start + tl.arange(0, T.step)[None, :]
        places = rows[:, None].to(tl.int64) * parts + own
        valid = (rows < out.rows)[:, None] & (own < parts)
        part_maxes = tl.load(part_stats + 2 * places, valid, LOWEST)
        log_sums = tl.load(part_stats + 2 * places + 1, valid, EMPTY)
        cells = places[:, :, None] * T.value_dim + tl.arange(0, T.value_dim)[None, None, :]
        outs = tl.load(part_outs.data + cells, valid[:, :, None], 0.0)
        new_max = tl.maximum(row_max, tl.max(part_maxes, 1))
        part_sums = tl.exp2(in_base_2(part_maxes - new_max[:, None], scoring) + log_sums)
        part_sums = tl.where(log_sums == EMPTY, 0.0, part_sums)
        decay = tl.exp2(in_base_2(row_max - new_max, scoring))
        row_max, row_sum = new_max, row_sum * decay + tl.sum(part_sums, 1)
        total = total * decay[:, None] + tl.sum(outs * part_sums[:, :, None], 1)
    head = rows // queries % heads
    factor = _finish_rows(
        row_max, row_sum, rows.to(tl.int64), head, rows < out.rows, softmax_stats, lse, scoring
    )
    store(out, (0, 0, top, 0), total * factor[:, None])
