"""The forward kernels of attention. `softmax_stats` is `[B, H, Lq, 2]`, and `lse` `[B, H, Lq]`."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Matrices, Route, Scoring
from .kv_iteration import begin, load_rows, meet, numbered, own_queries, store_rows
from .memory import LOWEST, MASKED, store
from .score_mods import EMPTY, in_base_2, load_scalars, log_sum_exp, scores_of, survives, unhidden


@triton.jit
def _conclude(
    peak: tl.tensor,
    mass: tl.tensor,
    places: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    softmax_stats: tl.tensor,
    lse: tl.tensor,
    scoring: Scoring,
) -> tl.tensor:
    """Writes the statistics of some rows, and returns the factor for their weighted sums."""
    log_mass = tl.where(mass == 0, EMPTY, tl.log2(mass))
    tl.store(softmax_stats + 2 * places, peak, valid)
    tl.store(softmax_stats + 2 * places + 1, log_mass, valid)
    total, factor = log_sum_exp(peak, log_mass, scoring), 1 / tl.where(mass == 0, 1.0, mass)
    if lse is not None:
        tl.store(lse + places, tl.where(mass == 0, MASKED, total), valid)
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
    route: Route,
    T: tl.constexpr,
) -> None:
    """The parts of a row have their results side by side, in `out` and in `softmax_stats`."""
    queries, head, line, part = own_queries(route, T)
    scalars = load_scalars(scoring, queries.sample)
    q_rows = load_rows(q, queries, T.depth)
    peak = tl.full((T.rows,), LOWEST, tl.float32)
    mass = tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, T.value_depth), tl.float32)
    steps, cursor = begin(route, queries, head, line, part, T)
    for step in range(steps):
        cursor, listed, spot = meet(route, cursor, step, queries.sample, head // route.sharing, T)
        keys = unhidden(listed, scoring)
        k_rows, v_rows = load_rows(k, keys, T.depth), load_rows(v, keys, T.value_depth)
        products = tl.dot(q_rows, tl.trans(k_rows), input_precision=T.precision)
        scores, _slope = scores_of(products, queries, keys, spot, scalars, scoring, route, T)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(in_base_2(scores - new_peak[:, None], scoring))
        decay = tl.exp2(in_base_2(peak - new_peak, scoring))
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        if scoring.seed is not None:
            weights = tl.where(survives(queries, keys, scalars, scoring, T), weights, 0)
        total *= decay[:, None]
        total = tl.dot(weights.to(v_rows.dtype), v_rows, total, input_precision=T.precision)
    first, places = numbered(route, queries)
    places = (first + places) * route.parts + part
    factor = _conclude(peak, mass, places, queries.head, queries.valid, softmax_stats, lse, scoring)
    store_rows(
        out, queries, total * (factor * scoring.survivor_scale)[:, None], part * T.value_depth
    )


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
    """Joins the parts of each row by their log-sum-exp. `out` has all rows in one matrix."""
    top = tl.program_id(0) * T.rows
    rows = top + tl.arange(0, T.rows)
    peak = tl.full((T.rows,), LOWEST, tl.float32)
    mass = tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, T.value_depth), tl.float32)
    for start in range(0, parts, T.step):
        own = start + tl.arange(0, T.step)[None, :]
        places = rows[:, None].to(tl.int64) * parts + own
        valid = (rows < out.rows)[:, None] & (own < parts)
        peaks = tl.load(part_stats + 2 * places, valid, LOWEST)
        log_masses = tl.load(part_stats + 2 * places + 1, valid, EMPTY)
        cells = places[:, :, None] * T.value_depth + tl.arange(0, T.value_depth)[None, None, :]
        outs = tl.load(part_outs.data + cells, valid[:, :, None], 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 1))
        masses = tl.exp2(in_base_2(peaks - new_peak[:, None], scoring) + log_masses)
        masses = tl.where(log_masses == EMPTY, 0.0, masses)
        decay = tl.exp2(in_base_2(peak - new_peak, scoring))
        peak, mass = new_peak, mass * decay + tl.sum(masses, 1)
        total = total * decay[:, None] + tl.sum(outs * masses[:, :, None], 1)
    head = rows // queries % heads
    factor = _conclude(
        peak, mass, rows.to(tl.int64), head, rows < out.rows, softmax_stats, lse, scoring
    )
    store(out, (0, 0, top, 0), total * factor[:, None])
