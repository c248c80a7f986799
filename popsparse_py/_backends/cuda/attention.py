"""Kernels of fused attention.

The forward pass and the queries' gradient walk along block rows. The gradients of keys and values
walk along block columns, with every window transposed. So each output element has one writer.

`statistics` is `[B, H, 2, Lq]`: each row's largest score, and the base-2 logarithm of its mass.
The two are kept apart, since beside a large score their sum would lose the mass. Scores are in base
2 unless there is a bias, which may be so low that the change of base would overflow.
"""

from __future__ import annotations

import triton
import triton.language as tl

from .access import (
    LOG2_E,
    LOWEST,
    MASKED,
    advance,
    assignment,
    begin,
    hide,
    load,
    load_row,
    store,
    store_row,
)
from .arguments import Matrices, Scoring, Walk


@triton.jit
def _keys_and_values(
    k: Matrices, v: Matrices, scoring: Scoring, at: tl.tuple, COUNT: tl.constexpr, T: tl.constexpr
) -> tl.tuple:
    """Also which of them are visible. The others may hold NaN, so they are not read."""
    if scoring.key_mask is None:
        visible = tl.full((COUNT,), 1, tl.int1)
    else:
        visible = load_row(scoring.key_mask, (at[0], 0, 0, at[2]), COUNT) != 0
    return load(k, at, COUNT, T.depth, visible), load(v, at, COUNT, T.value_depth, visible), visible


@triton.jit
def _scores(
    a: tl.tensor, b: tl.tensor, visible: tl.tensor, scoring: Scoring, at: tl.tuple, T: tl.constexpr
) -> tl.tensor:
    """The window of scores `at` sample, head, row and column, before the layout's mask."""
    scores = tl.dot(a, tl.trans(b), input_precision=T.precision)
    if scoring.bias is None:
        scores *= scoring.scale * LOG2_E
    else:
        scores = scores * scoring.scale + load(scoring.bias, at, T.rows, T.step).to(tl.float32)
    if scoring.key_mask is not None:
        scores = tl.where(visible, scores, MASKED)
    if scoring.row_segments is not None:
        of_rows = load_row(scoring.row_segments, (at[0], 0, 0, at[2]), T.rows)
        of_cols = load_row(scoring.col_segments, (at[0], 0, 0, at[3]), T.step)
        scores = tl.where(of_rows[:, None] == of_cols[None, :], scores, MASKED)
    return scores


@triton.jit
def _exp(difference: tl.tensor, scoring: Scoring) -> tl.tensor:
    if scoring.bias is not None:
        difference *= LOG2_E
    return tl.exp2(difference)


@triton.jit
def _probabilities(
    scores: tl.tensor, peak: tl.tensor, log_mass: tl.tensor, scoring: Scoring
) -> tl.tensor:
    exponent = scores - peak
    if scoring.bias is not None:
        exponent *= LOG2_E
    return tl.exp2(exponent - log_mass)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's finaliser: a permutation of uint32 in which each bit affects all."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _salts(scoring: Scoring, matrix: tl.tensor) -> tl.tuple:
    """Two random words for each head of each sample: Philox is too dear for each element."""
    of_queries, of_keys = 0, 0
    if scoring.seed is not None:
        of_queries, of_keys, _third, _fourth = tl.randint4x(tl.load(scoring.seed), matrix)
    return of_queries, of_keys


@triton.jit
def _survives(
    scoring: Scoring,
    row_salt: tl.tensor,
    col_salt: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    T: tl.constexpr,
) -> tl.tensor:
    """Dropout's choice. It depends on positions alone, so every tiling and direction agrees."""
    rows = _mix((row + tl.arange(0, T.rows)).to(tl.uint32) ^ row_salt)
    cols = _mix((col + tl.arange(0, T.step)).to(tl.uint32) ^ col_salt)
    threshold = tl.cast(scoring.dropout_p * 2147483648.0, tl.uint32)
    return _mix(rows[:, None] + cols[None, :]) >> 1 >= threshold


@triton.jit
def forward(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    out: Matrices,
    statistics: Matrices,
    scoring: Scoring,
    heads: tl.tensor,
    sharing: tl.tensor,
    walk: Walk,
    T: tl.constexpr,
) -> None:
    """`sharing` query heads share each head of keys and values."""
    matrix, line, top = assignment(walk, T)
    sample, head, row = matrix // heads, matrix % heads, line * T.height + top
    queries = load(q, (sample, head, row, 0), T.rows, T.depth)
    peak = tl.full((T.rows,), LOWEST, tl.float32)
    mass = tl.zeros((T.rows,), tl.float32)
    total = tl.zeros((T.rows, T.value_depth), tl.float32)
    query_salt, key_salt = _salts(scoring, matrix)
    steps, cursor = begin(walk, head % walk.groups, line, T)
    for step in range(steps):
        cursor, _block, tile, left, col = advance(walk, cursor, step, T)
        at = (sample, head // sharing, col, 0)
        keys, values, visible = _keys_and_values(k, v, scoring, at, T.step, T)
        scores = _scores(queries, keys, visible[None, :], scoring, (sample, head, row, col), T)
        scores = hide(scores, MASKED, walk, tile, top, left, T)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = _exp(scores - new_peak[:, None], scoring), _exp(peak - new_peak, scoring)
        peak, mass = new_peak, mass * decay + tl.sum(weights, 1)
        if scoring.seed is not None:
            weights = tl.where(_survives(scoring, query_salt, key_salt, row, col, T), weights, 0)
        total *= decay[:, None]
        total = tl.dot(weights.to(values.dtype), values, total, input_precision=T.precision)
    mass = tl.where(mass == 0, 1.0, mass)
    store(out, (sample, head, row, 0), total * (scoring.survivor_scale / mass)[:, None])
    store_row(statistics, (sample, head, 0, row), peak)
    store_row(statistics, (sample, head, 1, row), tl.log2(mass))


@triton.jit
def backward_queries(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    out: Matrices,
    grad: Matrices,
    statistics: Matrices,
    means: Matrices,
    grad_q: Matrices,
    scoring: Scoring,
    heads: tl.tensor,
    sharing: tl.tensor,
    walk: Walk,
    T: tl.constexpr,
) -> None:
    """Also writes `means`, `[B, H, 1, Lq]`: the weighted mean of each row's weights' gradients."""
    matrix, line, top = assignment(walk, T)
    sample, head, row = matrix // heads, matrix % heads, line * T.height + top
    own = (sample, head, row, 0)
    queries, upstream = load(q, own, T.rows, T.depth), load(grad, own, T.rows, T.value_depth)
    mean = tl.sum(upstream.to(tl.float32) * load(out, own, T.rows, T.value_depth), 1)
    store_row(means, (sample, head, 0, row), mean)
    peak = load_row(statistics, (sample, head, 0, row), T.rows)[:, None]
    log_mass = load_row(statistics, (sample, head, 1, row), T.rows)[:, None]
    total = tl.zeros((T.rows, T.depth), tl.float32)
    query_salt, key_salt = _salts(scoring, matrix)
    steps, cursor = begin(walk, head % walk.groups, line, T)
    for step in range(steps):
        cursor, _block, tile, left, col = advance(walk, cursor, step, T)
        at = (sample, head // sharing, col, 0)
        keys, values, visible = _keys_and_values(k, v, scoring, at, T.step, T)
        scores = _scores(queries, keys, visible[None, :], scoring, (sample, head, row, col), T)
        scores = hide(scores, MASKED, walk, tile, top, left, T)
        weights = _probabilities(scores, peak, log_mass, scoring)
        grad_weights = tl.dot(upstream, tl.trans(values), input_precision=T.precision)
        if scoring.seed is not None:
            survives = _survives(scoring, query_salt, key_salt, row, col, T)
            grad_weights = tl.where(survives, grad_weights * scoring.survivor_scale, 0)
        grad_scores = weights * (grad_weights - mean[:, None])
        total = tl.dot(grad_scores.to(keys.dtype), keys, total, input_precision=T.precision)
    store(grad_q, own, total * scoring.scale)


@triton.jit
def backward_keys(
    q: Matrices,
    k: Matrices,
    v: Matrices,
    grad: Matrices,
    statistics: Matrices,
    means: Matrices,
    grad_k: Matrices,
    grad_v: Matrices,
    scoring: Scoring,
    heads: tl.tensor,
    sharing: tl.tensor,
    walk: Walk,
    T: tl.constexpr,
) -> None:
    """Here a row is a key and a column a query."""
    matrix, line, top = assignment(walk, T)
    sample, key_head = matrix // (heads // sharing), matrix % (heads // sharing)
    row = line * T.height + top
    own = (sample, key_head, row, 0)
    keys, values, visible = _keys_and_values(k, v, scoring, own, T.rows, T)
    for_keys = tl.zeros((T.rows, T.depth), tl.float32)
    for_values = tl.zeros((T.rows, T.value_depth), tl.float32)
    for member in range(sharing):
        head = key_head * sharing + member
        query_salt, key_salt = _salts(scoring, sample * heads + head)
        steps, cursor = begin(walk, head % walk.groups, line, T)
        for step in range(steps):
            cursor, _block, tile, left, col = advance(walk, cursor, step, T)
            queries = load(q, (sample, head, col, 0), T.step, T.depth)
            upstream = load(grad, (sample, head, col, 0), T.step, T.value_depth)
            peak = load_row(statistics, (sample, head, 0, col), T.step)[None, :]
            log_mass = load_row(statistics, (sample, head, 1, col), T.step)[None, :]
            mean = load_row(means, (sample, head, 0, col), T.step)[None, :]
            scores = _scores(keys, queries, visible[:, None], scoring, (sample, head, row, col), T)
            scores = hide(scores, MASKED, walk, tile, top, left, T)
            weights = _probabilities(scores, peak, log_mass, scoring)
            grad_weights = tl.dot(values, tl.trans(upstream), input_precision=T.precision)
            used = weights
            if scoring.seed is not None:
                survives = _survives(scoring, key_salt, query_salt, row, col, T)
                grad_weights = tl.where(survives, grad_weights * scoring.survivor_scale, 0)
                used = tl.where(survives, weights, 0)
            grad_scores = (weights * (grad_weights - mean)).to(queries.dtype)
            used = used.to(upstream.dtype)
            for_values = tl.dot(used, upstream, for_values, input_precision=T.precision)
            for_keys = tl.dot(grad_scores, queries, for_keys, input_precision=T.precision)
    store(grad_k, own, for_keys * scoring.scale)
    store(grad_v, own, for_values * scoring.survivor_scale)
