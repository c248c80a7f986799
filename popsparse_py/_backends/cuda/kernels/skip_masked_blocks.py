"""The kernel that drops from a walk the blocks that `key_mask` or the segment ids mask entirely.

A test inside attention's loop would keep Triton from pipelining it, and be repeated for each head.
"""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import KeySource, Matrices
from .kv_iteration import Tokens, group_of, load_each, share
from .memory import FULL, span

_MIXED = tl.constexpr(-2)  # the tile id of a full block in which some elements may be masked
_LARGEST = tl.constexpr(2**63 - 1)


@triton.jit
def _segments(
    segments: Matrices, key_mask: Matrices, sample: tl.tensor, places: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """The segment of each of these tokens, and whether it exists and is unmasked."""
    tokens = Tokens(sample, sample, tl.zeros_like(sample), places, places < end)
    ids = tl.zeros_like(places) if segments is None else load_each(segments, tokens)
    valid = tokens.valid if key_mask is None else load_each(key_mask, tokens) != 0
    return ids.to(tl.int64), valid


@triton.jit
def narrow(
    key_mask: Matrices,
    q_segments: Matrices,
    k_segments: Matrices,
    source: KeySource,
    T: tl.constexpr,
) -> None:
    """Fills `source.narrowed`. A block stays if it has an id within the range of its line's ids."""
    walk, narrowed = source.walk, source.narrowed
    slot, part = tl.program_id(0) // source.parts, tl.program_id(0) % source.parts
    matrix, line = slot // walk.lines, slot % walk.lines
    sample = matrix // source.groups
    low, high = tl.full((), _LARGEST, tl.int64), tl.full((), -_LARGEST - 1, tl.int64)
    is_whole = 1
    for top in range(0, T.height, T.rows):
        rows = line * T.height + top + tl.arange(0, T.rows)
        if T.by_keys:
            ids, valid = _segments(k_segments, key_mask, sample, rows, source.keys)
        else:
            ids, valid = _segments(q_segments, None, sample, rows, source.queries)
        low = tl.minimum(low, tl.min(tl.where(valid, ids, low)))
        high = tl.maximum(high, tl.max(tl.where(valid, ids, high)))
        is_whole &= tl.min(valid.to(tl.int32))
    is_whole &= (low == high).to(tl.int32)
    first, count = span(walk, group_of(source, sample, matrix), line)
    first, count = share(first, count, part, source.parts)
    own, found = sample.to(tl.int64) * narrowed.batch_stride + first, 0
    for start in range(0, count, T.dim):
        blocks = start + tl.arange(0, T.dim)
        cols = tl.load(walk.cols + first + blocks, blocks < count, 0)
        stays, is_plain = tl.zeros((T.dim,), tl.int32), tl.full((T.dim,), is_whole, tl.int32)
        for left in range(0, T.width, T.step):
            places = cols[:, None] * T.width + left + tl.arange(0, T.step)[None, :]
            if T.by_keys:
                others, exist = _segments(q_segments, None, sample, places, source.queries)
            else:
                others, exist = _segments(k_segments, key_mask, sample, places, source.keys)
            stays |= tl.max((exist & (low <= others) & (others <= high)).to(tl.int32), 1)
            is_plain &= tl.min((exist & (others == low)).to(tl.int32), 1)
        stays = tl.where(blocks < count, stays, 0)
        targets = own + found + tl.cumsum(stays, 0) - 1
        tile_ids = tl.load(walk.tile_ids + first + blocks, blocks < count)
        tile_ids = tl.where((tile_ids == FULL) & (is_plain == 0), _MIXED, tile_ids)
        tl.store(narrowed.cols + targets, cols, stays != 0)
        tl.store(narrowed.tile_ids + targets, tile_ids, stays != 0)
        found += tl.sum(stays)
    tl.store(narrowed.counts + tl.program_id(0), found)
