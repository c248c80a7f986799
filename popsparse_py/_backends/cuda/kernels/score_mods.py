"""Device functions that turn attention's products into scores and weights, for every kernel.

Scores are in base 2 unless there is a bias, which may be so low that the change of base would
overflow. A row's softmax statistics are its largest score and the base-2 logarithm of its sum of
weights, or infinity if it is empty. They are stored apart, since a large score would absorb the
logarithm.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..arguments import KeySource, Matrices, Scoring
from .kv_iteration import Tokens, load_each, of_keys, of_queries, restrict
from .memory import FULL, LOG2_E, MASKED

EMPTY = tl.constexpr(float("inf"))
_LN_2 = tl.constexpr(0.6931471805599453)


class Scalars(NamedTuple):
    """The numbers of a `Scoring` that may lie in memory. They are read before the loop."""

    scale: Any
    distance: Any
    query_salt: Any
    key_salt: Any


@triton.jit
def load_scalars(scoring: Scoring, sample: tl.tensor) -> Scalars:
    scale = scoring.scale if scoring.scale_tensor is None else tl.load(scoring.scale_tensor)
    distance = scoring.distance
    if scoring.distances is not None:
        distance = tl.load(scoring.distances + sample)
    query_salt, key_salt = 0, 0
    if scoring.seed is not None:  # Philox is too slow to run for each element
        query_salt, key_salt, _third, _fourth = tl.randint4x(tl.load(scoring.seed), sample)
    return Scalars(scale, distance, query_salt, key_salt)


@triton.jit
def unmasked(keys: Tokens, scoring: Scoring) -> Tokens:
    """Marks the keys that `key_mask` masks as invalid: they may hold NaN, so must not be read."""
    valid = keys.valid
    if scoring.key_mask is not None:
        valid = load_each(scoring.key_mask, keys) != 0
    return Tokens(keys.sample, keys.head, keys.first, keys.within, valid)


@triton.jit
def _capped(scores: tl.tensor, cap: tl.tensor) -> tl.tuple:
    """`cap * tanh(scores / cap)` and its derivative. The GPU's own tanh has only 11 bits."""
    x = scores * (1 / cap)
    square, decay = x * x, tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    size = (1 - decay) / (1 + decay)  # which cancels near zero, where the series takes over
    capped = tl.where(square < 1 / 16, scores * series, tl.where(x < 0, -size, size) * cap)
    tanh = capped * (1 / cap)
    return capped, 1 - tanh * tanh


@triton.jit
def _relative_bias(
    table: Matrices,
    distance: tl.tensor,
    source: KeySource,
    queries: Tokens,
    keys: Tokens,
    T: tl.constexpr,
) -> tl.tensor:
    reach = table.rows // 2
    centres = (queries.first + queries.within).to(tl.int64) - distance
    centres = tl.minimum(tl.maximum(centres, -reach), source.keys + reach).to(tl.int32)
    slots = of_keys(keys.first + keys.within, T) - of_queries(centres - reach, T)
    slots = tl.minimum(tl.maximum(slots, 0), 2 * reach)
    heads = tl.cast(queries.head, tl.int64) * table.batch_stride + tl.zeros_like(centres)
    return tl.load(table.data + of_queries(heads, T) + slots.to(tl.int64) * table.row_stride)


@triton.jit
def _bias(bias: Matrices, queries: Tokens, keys: Tokens, T: tl.constexpr) -> tl.tensor:
    origin = bias.data + (
        tl.cast(queries.sample, tl.int64) * bias.batch_stride
        + tl.cast(queries.first, tl.int64) * bias.row_stride
        + tl.cast(keys.first, tl.int64) * bias.col_stride
    )
    rows = tl.cast(queries.head, tl.int64) * bias.group_stride
    rows += queries.within.to(tl.int64) * bias.row_stride
    offsets = of_queries(rows, T) + of_keys(keys.within.to(tl.int64) * bias.col_stride, T)
    inside = of_queries(queries.valid, T) & of_keys(keys.within < bias.cols - keys.first, T)
    return tl.load(origin + offsets, inside, 0.0).to(tl.float32)


@triton.jit
def _mask_tokens(
    scores: tl.tensor, queries: Tokens, keys: Tokens, scoring: Scoring, T: tl.constexpr
) -> tl.tensor:
    if scoring.key_mask is not None:
        scores = tl.where(of_keys(keys.valid, T), scores, MASKED)
    if scoring.q_segments is not None:
        own = of_queries(load_each(scoring.q_segments, queries), T)
        scores = tl.where(own == of_keys(load_each(scoring.k_segments, keys), T), scores, MASKED)
    return scores


@triton.jit
def scores_of(
    products: tl.tensor,
    queries: Tokens,
    keys: Tokens,
    spot: tl.tuple,
    scalars: Scalars,
    scoring: Scoring,
    source: KeySource,
    T: tl.constexpr,
) -> tl.tuple:
    """The scores, with `MASKED` for all that is not kept, and the softcap's derivative."""
    UNIT: tl.constexpr = LOG2_E if scoring.bias is None and scoring.relative_bias is None else 1.0
    if scoring.softcap is None:
        scores, slope = products * (scalars.scale * UNIT), 1.0
    else:
        scores, slope = _capped(products * scalars.scale, scoring.softcap)
        scores *= UNIT
    if scoring.relative_bias is not None:
        scores += _relative_bias(scoring.relative_bias, scalars.distance, source, queries, keys, T)
    if scoring.bias is not None:
        scores += _bias(scoring.bias, queries, keys, T)
    if source.narrowed is None:
        scores = _mask_tokens(scores, queries, keys, scoring, T)
    else:
        masked = scores
        if spot[0] != FULL:
            masked = _mask_tokens(scores, queries, keys, scoring, T)
        scores = tl.where(spot[0] != FULL, masked, scores)  # as in `restrict`
    return restrict(scores, source, queries, keys, spot, T), slope


@triton.jit
def in_base_2(difference: tl.tensor, scoring: Scoring) -> tl.tensor:
    """Converts a difference of two scores."""
    if scoring.bias is not None or scoring.relative_bias is not None:
        difference *= LOG2_E
    return difference


@triton.jit
def log_sum_exp(row_max: tl.tensor, log_sum: tl.tensor, scoring: Scoring) -> tl.tensor:
    """From a row's statistics. It is zero if the row is empty."""
    if scoring.bias is None and scoring.relative_bias is None:
        row_max *= _LN_2
    return tl.where(log_sum == EMPTY, 0.0, row_max + log_sum * _LN_2)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's finalizer: a permutation of uint32 in which each bit affects all."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def dropout_keeps(
    queries: Tokens, keys: Tokens, scalars: Scalars, scoring: Scoring, T: tl.constexpr
) -> tl.tensor:
    """The dropout mask. It depends on positions alone, so every tiling and direction agrees."""
    head = _mix(queries.head.to(tl.uint32) + scalars.query_salt)
    rows = _mix(_mix((queries.first + queries.within).to(tl.uint32) ^ scalars.query_salt) + head)
    cols = _mix((keys.first + keys.within).to(tl.uint32) ^ scalars.key_salt)
    threshold = tl.cast(scoring.dropout_p * 2147483648.0, tl.uint32)
    return _mix(of_queries(rows, T) + of_keys(cols, T)) >> 1 >= threshold
