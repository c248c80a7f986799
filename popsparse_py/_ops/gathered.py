"""Attention over a selection for PopTorch and exports, in the few ops that every runtime has."""

from __future__ import annotations

from typing import cast

import numpy as np
import torch
from torch import Tensor

from .._backends.interface import AttentionOptions, AttentionOutput, acc_dtype
from .._backends.portable import blocks, tokens
from .._compat import autocast, tracing
from .._layout import arithmetic
from .._layout.index import BlockIndex
from . import scores

_ELEMENTS_AT_ONCE = 2**25


def attention(
    q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
) -> AttentionOutput:
    """There must be a sample, a query and a key."""
    (batch, heads, queries, depth), keys = q.shape, k.shape[2]
    indices = cast(Tensor, options.block_indices)
    height, width = min(options.q_block_size, queries), min(options.kv_block_size, keys)
    groups = max(indices.shape[1], k.shape[1])
    listed = indices.shape[3] * width
    per_row = batch * (listed * (groups * depth + heads * height) + index.groups * height * keys)
    scale = options.scale if options.scale_tensor is None else options.scale_tensor
    scaled = q.to(acc_dtype(q.dtype)) * scale
    k, v = k.contiguous(), v.contiguous()
    outs, lses = [], []
    for rows in arithmetic.slices(indices.shape[2], max(1, _ELEMENTS_AT_ONCE // per_row)):
        own = slice(rows.start * height, min(rows.stop * height, queries))
        slots = _ListedKeys(
            indices[:, :, rows], own, (height, width), groups, (batch, heads, queries, keys)
        )
        out, lse = _attend(scaled[:, :, own], k, v, slots, index, options)
        outs.append(out)
        lses.append(lse)
    return scores.finish(torch.cat(outs, 2), torch.cat(lses, 2), options, q.dtype)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slots: _ListedKeys,
    index: BlockIndex,
    options: AttentionOptions,
) -> tuple[Tensor, Tensor]:
    keys, values = (slots.rows_of(x, options.key_mask).to(q.dtype) for x in (k, v))
    with autocast.off(q):
        products = slots.by_head(slots.by_list(q) @ keys.transpose(3, 4))
    kept = slots.is_listed() & slots.in_own_rows(tokens.kept(index, slots.queries, q))
    found = scores.from_products(products, slots, options).masked_fill(~kept, scores.MASKED)
    peaks = found.detach().amax(3, keepdim=True)
    peaks = peaks.masked_fill(peaks == scores.MASKED, 0)
    weights = (found - peaks).exp()
    sums = weights.sum(3, keepdim=True)
    is_empty = sums == 0
    sums = sums.masked_fill(is_empty, 1)
    weights = weights / sums
    if options.dropout_p:
        weights = scores.drop(weights, slots, options)
    with autocast.off(q):
        out = slots.by_head(slots.by_list(weights) @ values)
    if options.sinks is None and not options.returns_lse:
        return out, peaks  # which nothing reads
    return out, (peaks + sums.log()).masked_fill(is_empty, scores.MASKED)


class _ListedKeys:
    """The `Slots` of some rows: scores are `[B, H, queries, K * width]`."""

    def __init__(
        self,
        indices: Tensor,
        queries: slice,
        block: tuple[int, int],
        groups: int,
        sizes: tuple[int, int, int, int],
    ) -> None:
        self.sizes, self.queries, self._groups = sizes, queries, groups
        self._height = block[0]
        self._positions, self._is_listed = listed_keys(indices, block[1], sizes[3])
        self._of_queries = self._by_query(self._positions)

    def is_listed(self) -> Tensor:
        return self._by_query(self._is_listed)

    def at(self, x: Tensor) -> Tensor:
        return self.in_own_rows(x[:, :, self.queries] if x.shape[2] > 1 else x)

    def in_own_rows(self, x: Tensor) -> Tensor:
        """As `at`, for a tensor that has only these rows."""
        if x.shape[3] == 1:
            return x
        places = (
            self._range(x.shape[:3].numel(), x).reshape(*x.shape[:3], 1) * x.shape[3]
            + self._of_queries
        )
        return x.reshape(-1).index_select(0, places.flatten()).reshape(places.shape)

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        reach, keys = table.shape[1] // 2, self.sizes[3]
        starts = int(options.distance) - np.arange(self.queries.start, self.queries.stop)[:, None]
        if options.distances is None:  # clipped, as an IPU has only 32 bits
            offsets = blocks.constant(starts.clip(-reach - keys, reach), table)
        else:
            offsets = blocks.constant(starts, table) + options.distances[:, None, None, None]
        slots = self._of_queries + offsets
        slots = slots.masked_fill(slots < -reach, -reach).masked_fill(slots > reach, reach) + reach
        places = slots + self._range(table.shape[0], table)[:, None, None] * table.shape[1]
        return table.reshape(-1).index_select(0, places.flatten()).reshape(places.shape)

    def rows_of(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        """Keys or values as `[B, groups, rows, K * width, depth]`, with zeros for unused ones."""
        batch, heads, keys, depth = x.shape
        positions, used = (
            repeat_groups(y, self._groups) for y in (self._positions, self._is_listed)
        )
        firsts = repeat_groups(
            self._range(batch * heads, x).reshape(batch, heads, 1, 1) * keys, self._groups
        )
        places = firsts + positions
        if key_mask is not None:
            of_mask = self._range(key_mask.shape[0], x)[:, None, None, None] * keys + positions
            used = used & key_mask.reshape(-1).index_select(0, of_mask.flatten()).reshape(
                of_mask.shape
            )
        rows = x.reshape(batch * heads * keys, depth).index_select(0, places.flatten())
        return torch.where(used[..., None], rows.reshape(*places.shape, depth), rows.new_zeros(()))

    def by_list(self, x: Tensor) -> Tensor:
        """`[B, H, queries, n]` as `[B, groups, rows, heads of a group * height, n]`."""
        batch, heads, _, n = x.shape
        rows, sharing = self._positions.shape[2], heads // self._groups
        split = blocks.split_rows(x, self._height)
        split = split.reshape(batch, self._groups, sharing, rows, self._height, n).transpose(2, 3)
        return split.reshape(batch, self._groups, rows, sharing * self._height, n)

    def by_head(self, x: Tensor) -> Tensor:
        """The reverse."""
        batch, groups, rows, _, n = x.shape
        heads = self.sizes[1]
        split = x.reshape(batch, groups, rows, heads // groups, self._height, n).transpose(2, 3)
        return self._own(split.reshape(batch, heads, rows * self._height, n))

    def _by_query(self, x: Tensor) -> Tensor:
        """`[B or 1, G, rows, n]` as `[B or 1, H or 1, queries, n]`."""
        x = x if x.shape[1] == 1 else repeat_groups(x, self.sizes[1])
        return self._own(x[:, :, :, None].expand(-1, -1, -1, self._height, -1).flatten(2, 3))

    def _own(self, padded: Tensor) -> Tensor:
        return padded.narrow(2, 0, self.queries.stop - self.queries.start)

    @staticmethod
    def _range(count: int, like: Tensor) -> Tensor:
        return blocks.constant(np.arange(count), like)


def listed_keys(indices: Tensor, width: int, keys: int) -> tuple[Tensor, Tensor]:
    """`[B or 1, G, rows, K * width]` each: the lists' keys, and which count. The others are 0."""
    indices = indices if tracing.running_on_ipu() else indices.long()
    names_block = (indices >= 0) & (indices < -(-keys // width))
    indices, is_first = _without_repeats(indices.masked_fill(~names_block, -1))
    positions = (indices[..., None] * width + blocks.arange(0, width, indices)).flatten(3)
    is_new = is_first[..., None].expand(-1, -1, -1, -1, width).flatten(3)
    is_listed = is_new & (positions >= 0) & (positions < keys)
    return positions.masked_fill(~is_listed, 0), is_listed


def repeat_groups(x: Tensor, groups: int) -> Tensor:
    """Each entry of dimension 1 in turn, until there are `groups`."""
    return x[:, :, None].expand(-1, -1, groups // x.shape[1], -1, -1).flatten(1, 2)


def _without_repeats(indices: Tensor) -> tuple[Tensor, Tensor]:
    """The lists in some order, and which of their entries are the first of their value."""
    if tracing.running_on_ipu():  # where comparing all pairs is simpler than a sort
        earlier = blocks.constant(np.tri(indices.shape[3], k=-1, dtype=bool), indices)
        repeats = (indices[..., None] == indices[..., None, :]) & earlier
        return indices, repeats.to(torch.float32).sum(-1) == 0
    rising = indices.sort(-1).values
    return rising, rising != torch.cat([rising[..., :1] - 1, rising[..., :-1]], -1)
