"""Finds a selection's keys for PopTorch and exports: no `searchsorted`, no broadcast indices."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from ..._compat import tracing
from ..._layout.arithmetic import Pair
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions
from . import blocks, layout_lookup
from .score_mods import MASKED


class TracedGather:
    """The `ScoreIndexer` of some block rows. Scores are `[B, H, queries, K * width]`."""

    def __init__(
        self,
        index: BlockIndex,
        indices: Tensor,
        queries: slice,
        block: Pair,
        groups: int,
        q: Tensor,
        keys: int,
    ) -> None:
        self.sizes, self._groups = (q.shape[0], q.shape[1], q.shape[2], keys), groups
        self._index, self._queries, self._height = index, queries, block[0]
        self._keys, self._is_selected = selected_keys(indices, block[1], keys)
        self._keys_of_queries = self._for_each_query(self._keys)

    def multiply_keys(self, q: Tensor, k: Tensor) -> Tensor:
        return self._by_head(self._by_group(q) @ k.transpose(3, 4))

    def mask(self, scores: Tensor) -> Tensor:
        """Applies the layout and the selection."""
        in_layout = self._at_keys(layout_lookup.kept(self._index, self._queries, scores))
        return scores.masked_fill(~(self._for_each_query(self._is_selected) & in_layout), MASKED)

    def multiply_values(self, weights: Tensor, v: Tensor) -> Tensor:
        return self._by_head(self._by_group(weights) @ v)

    def by_query(self, x: Tensor) -> Tensor:
        return x

    def at(self, x: Tensor) -> Tensor:
        return self._at_keys(x[:, :, self._queries] if x.shape[2] > 1 else x)

    def _at_keys(self, x: Tensor) -> Tensor:
        """As `at`, for a tensor that has only these queries."""
        if x.shape[3] == 1:
            return x
        rows = blocks.arange(0, math.prod(x.shape[:3]), x).reshape(*x.shape[:3], 1)
        return _take(x, rows * x.shape[3] + self._keys_of_queries)

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        reach, keys = table.shape[1] // 2, self.sizes[3]
        starts = int(options.distance) - np.arange(self._queries.start, self._queries.stop)[:, None]
        if options.distances is None:  # clipped, as an IPU has only 32 bits
            offsets = blocks.constant(starts.clip(-reach - keys, reach), table)
        else:
            offsets = blocks.constant(starts, table) + options.distances.reshape(-1, 1, 1, 1)
        slots = self._keys_of_queries + offsets
        slots = slots.masked_fill(slots < -reach, -reach).masked_fill(slots > reach, reach) + reach
        flat = slots + blocks.arange(0, table.shape[0], table)[:, None, None] * table.shape[1]
        return _take(table, flat)

    def rows_of(self, x: Tensor, key_mask: Tensor | None) -> Tensor:
        """Keys or values as `[B, groups, rows, K * width, head_dim]`, zero where unused."""
        batch, heads, keys, head_dim = x.shape
        positions, used = (repeat_groups(y, self._groups) for y in (self._keys, self._is_selected))
        firsts = repeat_groups(
            blocks.arange(0, batch * heads, x).reshape(batch, heads, 1, 1) * keys, self._groups
        )
        flat = firsts + positions
        if key_mask is not None:
            of_mask = blocks.arange(0, key_mask.shape[0], x).reshape(-1, 1, 1, 1) * keys + positions
            used = used & _take(key_mask, of_mask)
        rows = x.reshape(batch * heads * keys, head_dim).index_select(0, flat.flatten())
        return torch.where(used[..., None], rows.reshape(*flat.shape, head_dim), rows.new_zeros(()))

    def _by_group(self, x: Tensor) -> Tensor:
        """`[B, H, queries, n]` as `[B, groups, rows, heads per group * height, n]`."""
        batch, heads, _, n = x.shape
        rows, sharing = self._keys.shape[2], heads // self._groups
        split = blocks.split_rows(x, self._height)
        split = split.reshape(batch, self._groups, sharing, rows, self._height, n).transpose(2, 3)
        return split.reshape(batch, self._groups, rows, sharing * self._height, n)

    def _by_head(self, x: Tensor) -> Tensor:
        """The reverse of `_by_group`."""
        batch, groups, rows, _, n = x.shape
        heads = self.sizes[1]
        split = x.reshape(batch, groups, rows, heads // groups, self._height, n).transpose(2, 3)
        return self._unpadded(split.reshape(batch, heads, rows * self._height, n))

    def _for_each_query(self, x: Tensor) -> Tensor:
        """`[B or 1, G, rows, n]` as `[B or 1, H or 1, queries, n]`."""
        x = x if x.shape[1] == 1 else repeat_groups(x, self.sizes[1])
        return self._unpadded(x.unsqueeze(3).expand(-1, -1, -1, self._height, -1).flatten(2, 3))

    def _unpadded(self, padded: Tensor) -> Tensor:
        return padded.narrow(2, 0, self._queries.stop - self._queries.start)


def selected_keys(indices: Tensor, width: int, keys: int) -> tuple[Tensor, Tensor]:
    """`[B or 1, G, rows, K * width]` each: the keys, and which are valid. The others are 0."""
    indices = indices if tracing.running_on_ipu() else indices.long()
    is_block = (indices >= 0) & (indices < -(-keys // width))
    indices, is_first = _without_repeats(indices.masked_fill(~is_block, -1))
    positions = (indices[..., None] * width + blocks.arange(0, width, indices)).flatten(3)
    is_new = is_first[..., None].expand(-1, -1, -1, -1, width).flatten(3)
    is_selected = is_new & (positions >= 0) & (positions < keys)
    return positions.masked_fill(~is_selected, 0), is_selected


def repeat_groups(x: Tensor, groups: int) -> Tensor:
    """`repeat_interleave` along dimension 1, up to `groups` entries."""
    return x.unsqueeze(2).expand(-1, -1, groups // x.shape[1], -1, -1).flatten(1, 2)


def _take(x: Tensor, flat_indices: Tensor) -> Tensor:
    """`x.take(flat_indices)`, which PopTorch lacks."""
    return x.reshape(-1).index_select(0, flat_indices.flatten()).reshape(flat_indices.shape)


def _without_repeats(indices: Tensor) -> tuple[Tensor, Tensor]:
    """The indices in some order, and which are the first of their value in their row."""
    if tracing.running_on_ipu():  # where comparing all pairs is simpler than a sort
        earlier = blocks.constant(np.tri(indices.shape[3], k=-1, dtype=bool), indices)
        repeats = (indices[..., None] == indices[..., None, :]) & earlier
        return indices, repeats.to(torch.float32).sum(-1) == 0
    ordered = indices.sort(-1).values
    return ordered, ordered != torch.cat([ordered[..., :1] - 1, ordered[..., :-1]], -1)
