"""The backward kernels of fused attention.

The queries' gradient goes along rows. Those of keys and values go along columns, with every window
transposed, and that of `relative_bias` along diagonals. So each output element has one writer.

The first writes `terms`, `[B, H, Lq, 2]`, for the others. The gradient of a row's scores is
`weights * (gain * grad_weights - mean)`, where `gain` is the share that the sinks leave.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import KeySource, Matrices, Scoring
from .kv_iteration import (
    Tokens,
    begin,
    group_of,
    load_rows,
    next_tokens,
    numbered,
    of_queries,
    own_keys,
    own_queries,
    store_rows,
)
from .memory import span
from .score_mods import (
    EMPTY,
    Scalars,
    dropout_keeps,
    in_base_2,
    load_scalars,
    log_sum_exp,
    scores_of,
    unmasked,
)


@triton.jit
def _load_pairs(pairs: tl.tensor, source: KeySource, queries: Tokens) -> tl.tuple:
    first, places = numbered(source, queries)
    own = pairs + 2 * first + 2 * places
    return tl.load(own, queries.valid, 0.0), tl.load(own + 1, queries.valid, 0.0)


@triton.jit
def _differentiate(
    own: tl.tuple,
    other: tl.tuple,
    queries: Tokens,
    keys: Tokens,
    spot: tl.tuple,
    softmax_stats: tl.tuple,
    terms: tl.tuple,
    scalars: Scalars,
    scoring: Scoring,
    source: KeySource,
    T: tl.constexpr,
) -> tl.tuple:
    """Recomputes the weights of the values, the scores' gradient and the softcap's derivative.

    Of `own` and `other`, one is the rows of `q` and `grad`, and one those of `k` and `v`.
    """
    products = tl.dot(own[0], tl.trans(other[0]), input_precision=T.precision)
    scores, slope = scores_of(products, queries, keys, spot, scalars, scoring, source, T)
    exponents = in_base_2(scores - of_queries(softmax_stats[0], T), scoring)
    weights = tl.exp2(exponents - of_queries(softmax_stats[1], T))
    grad_weights = tl.dot(own[1], tl.trans(other[1]), input_precision=T.precision)
    used = weights
    if scoring.sinks is not None:
        used *= of_queries(terms[1], T)
        grad_weights *= of_queries(terms[1], T)
    if scoring.seed is not None:
        kept = dropout_keeps(queries, keys, scalars, scoring, T)
        used = tl.where(kept, used, 0)
        grad_weights = tl.where(kept, grad_weights * scoring.survivor_scale, 0)
    return used, weights * (grad_weights - of_queries(terms[0], T)), slope


@triton.jit
def backward_queries(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    grad: Matrices,
    softmax_stats: tl.tensor,
    terms: tl.tensor,
    out: Matrices,
    grad_lse: tl.tensor,
    grad_q: Matrices,
    grad_scale: tl.tensor,
    grad_sinks: tl.tensor,
    scoring: Scoring,
    source: KeySource,
    T: tl.constexpr,
) -> None:
    """`grad_scale` and `grad_sinks` get each row's share, `[B, H, Lq]`."""
    queries, head, line, part = own_queries(source, T)
    scalars = load_scalars(scoring, queries.sample)
    first, places = numbered(source, queries)
    places += first
    q_rows, grad_output = load_rows(q, queries, T.dim), load_rows(grad, queries, T.value_dim)
    row_max, log_sum = _load_pairs(softmax_stats, source, queries)
    mean = tl.sum(grad_output.to(tl.float32) * load_rows(out, queries, T.value_dim), 1)
    gain = tl.full((T.rows,), 1.0, tl.float32)
    if scoring.sinks is not None:
        excess = tl.load(scoring.sinks + queries.head) - log_sum_exp(row_max, log_sum, scoring)
        tl.store(grad_sinks + places, -mean / (1 + tl.exp(-excess)), queries.valid)
        gain /= 1 + tl.exp(excess)
        mean *= gain
    if grad_lse is not None:
        mean -= tl.load(grad_lse + places, queries.valid & (log_sum != EMPTY), 0.0)
    tl.store(terms + 2 * places, mean, queries.valid)
    tl.store(terms + 2 * places + 1, gain, queries.valid)
    total = tl.zeros((T.rows, T.dim), tl.float32)
    steps, cursor = begin(source, queries, head, line, part, T)
    for step in range(steps):
        cursor, listed, spot = next_tokens(
            source, cursor, step, queries.sample, head // source.sharing, T
        )
        keys = unmasked(listed, scoring)
        k_rows, v_rows = load_rows(k, keys, T.dim), load_rows(v, keys, T.value_dim)
        _used, grad_scores, slope = _differentiate(
            (q_rows, grad_output),
            (k_rows, v_rows),
            queries,
            keys,
            spot,
            (row_max, log_sum),
            (mean, gain),
            scalars,
            scoring,
            source,
            T,
        )
        grad_scaled = (grad_scores * slope).to(k_rows.dtype)
        total = tl.dot(grad_scaled, k_rows, total, input_precision=T.precision)
    if scoring.scale_tensor is not None:
        tl.store(grad_scale + places, tl.sum(total * q_rows, 1), queries.valid)
    store_rows(grad_q, queries, total * scalars.scale)


@triton.jit
def backward_keys(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    grad: Matrices,
    softmax_stats: tl.tensor,
    terms: tl.tensor,
    grad_k: Matrices,
    grad_v: Matrices,
    scoring: Scoring,
    source: KeySource,
    T: tl.constexpr,
) -> None:
    """Loops over each batch element and each team of heads that shares these keys."""
    TEAM: tl.constexpr = T.team if T.team > 0 else 1
    own, line = own_keys(source, T)
    k_rows, v_rows = load_rows(k, own, T.dim), load_rows(v, own, T.value_dim)
    for_keys = tl.zeros((T.rows, T.dim), tl.float32)
    for_values = tl.zeros((T.rows, T.value_dim), tl.float32)
    teams = source.sharing // TEAM
    for turn in range(source.batch // source.key_batch * teams):
        sample, head = own.sample + turn // teams, own.head * source.sharing + turn % teams * TEAM
        scalars = load_scalars(scoring, sample)
        keys = unmasked(Tokens(sample, own.head, own.first, own.within, own.valid), scoring)
        steps, cursor = begin(source, keys, head, line, 0, T)
        for step in range(steps):
            cursor, queries, spot = next_tokens(source, cursor, step, sample, head, T)
            q_rows = load_rows(q, queries, T.dim)
            grad_output = load_rows(grad, queries, T.value_dim)
            used, grad_scores, slope = _differentiate(
                (k_rows, v_rows),
                (q_rows, grad_output),
                queries,
                keys,
                spot,
                _load_pairs(softmax_stats, source, queries),
                _load_pairs(terms, source, queries),
                scalars,
                scoring,
                source,
                T,
            )
            grad_scaled = grad_scores * slope
            if scoring.key_mask is not None:  # a masked key's NaN can reach only its own row
                grad_scaled = tl.where(keys.valid[:, None], grad_scaled, 0)
            grad_scaled, used = grad_scaled.to(q_rows.dtype), used.to(grad_output.dtype)
            for_values = tl.dot(used, grad_output, for_values, input_precision=T.precision)
            for_keys = tl.dot(grad_scaled, q_rows, for_keys, input_precision=T.precision)
    store_rows(grad_k, own, for_keys * load_scalars(scoring, own.sample).scale)
    store_rows(grad_v, own, for_values * scoring.survivor_scale)


@triton.jit
def backward_diagonals(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    grad: Matrices,
    softmax_stats: tl.tensor,
    terms: tl.tensor,
    sums: tl.tensor,
    scoring: Scoring,
    source: KeySource,
    T: tl.constexpr,
) -> None:
    """Sums the scores' gradient along each diagonal, into `[B, H, 2, (lines + 1) * side]`.

    A line of windows shares diagonals with the line before it and the one after. So it writes those
    below its windows' own diagonal to the first of the two rows, and the rest to the second.
    """
    walk, side = source.walk, tl.arange(0, T.rows)
    matrix, line = tl.program_id(0) // walk.lines, tl.program_id(0) % walk.lines
    line = tl.load(walk.schedule + line)
    sample, head = matrix // source.heads, matrix % source.heads
    scalars = load_scalars(scoring, sample)
    total = tl.zeros((T.rows, T.rows), tl.float32)
    first, count = span(walk, group_of(source, sample, head), line)
    for window in range(first, first + count):
        row, col = tl.load(walk.stored + window) * T.rows, tl.load(walk.cols + window) * T.rows
        top = row % T.height
        queries = Tokens(sample, head, row - top, top + side, side < source.queries - row)
        keys = Tokens(sample, head // source.sharing, col, side, side < source.keys - col)
        keys = unmasked(keys, scoring)
        _used, grad_scores, _slope = _differentiate(
            (load_rows(q, queries, T.dim), load_rows(grad, queries, T.value_dim)),
            (load_rows(k, keys, T.dim), load_rows(v, keys, T.value_dim)),
            queries,
            keys,
            (tl.load(walk.tile_ids + window), col % T.width),
            _load_pairs(softmax_stats, source, queries),
            _load_pairs(terms, source, queries),
            scalars,
            scoring,
            source,
            T,
        )
        total += grad_scores
    cols = side[:, None] + side[None, :]
    turned = tl.gather(total, cols % T.rows, 1)  # each column is now one diagonal of either kind
    below = sums + (matrix.to(tl.int64) * 2 * (walk.lines + 1) + line) * T.rows + side
    tl.store(below, tl.sum(tl.where(cols < T.rows, 0.0, turned), 0))
    tl.store(below + (walk.lines + 2) * T.rows, tl.sum(tl.where(cols < T.rows, turned, 0.0), 0))
