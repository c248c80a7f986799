"""The arguments of one layer's attention, normalised from every kind of mask."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ... import patterns
from ..._compat.tracing import is_compiling
from ...patterns import Pattern


class Window(NamedTuple):
    """The part of a model's own mask that is a pattern. -1 means no limit."""

    before: int = -1
    after: int = -1
    chunk: int = -1

    def is_local(self) -> bool:
        return self.before != -1 or self.after > 0 or self.chunk != -1

    def limit(self, given: tuple[Pattern, ...]) -> list[Pattern]:
        """Intersects each pattern with this window."""
        return (_limit if is_compiling() else _cached_limit)(self, given)

    def keeps(self, i: Tensor, j: Tensor) -> Tensor:
        kept = (i - j <= self.before) | (self.before == -1)
        kept = kept & ((j - i <= self.after) | (self.after == -1))
        return kept if self.chunk == -1 else kept & (i // self.chunk == j // self.chunk)


def _limit(window: Window, given: tuple[Pattern, ...]) -> list[Pattern]:
    before, after, chunk = window
    own = patterns.causal() if before == -1 and after == 0 else patterns.band(before, after)
    if chunk != -1:
        own = own & patterns.block_diagonal(chunk)
    return [own if pattern == patterns.full() else own & pattern for pattern in given]


_cached_limit = functools.lru_cache(64)(_limit)


class AttentionInputs(NamedTuple):
    """A layer's tensors, where their tokens lie, and how they are scored.

    A slot is an index into the whole KV cache, padding included. A position counts real tokens
    only, and is what patterns are evaluated on. A `Mask` holds one of these with positions alone.
    """

    # Tensors or None. Only `bias` broadcasts over tokens.
    query: Any = None  # [B, H, Lq, D]
    key: Any = None  # [B, Hkv, Lk, D]
    value: Any = None  # [B, Hkv, Lk, Dv]
    bias: Any = None  # [B, H, Lq, Lk]
    sinks: Any = None  # [B, H, Lq]
    sink_values: Any = None  # [B, H, Lq, Dv]: what the sinks' weight multiplies, if not zeros
    indices: Any = None  # [B, G, Lq, K]: the key blocks that the model itself selected
    key_mask: Any = None  # bool [B, Lk]
    starts: Any = None  # [B]: slot minus position of the first real key, if not 0
    documents: Any = None  # [B, Lq] ids of packed documents, or a pair for queries and keys

    q_slot: Any = 0  # of the first query: an int, or a tensor
    k_slot: Any = 0  # of the first key
    has_gaps: bool = False  # whether padding may lie between real tokens
    index_width: int = 1  # the keys in each block of `indices`
    drafts: int = 0  # how many of the last queries are speculative tokens
    window: Window = Window()
    scale: float = 1.0
    softcap: float = 0.0  # 0 for none
    dropout_p: float = 0.0

    def split(self, axis: str, sizes: list[int]) -> list[AttentionInputs]:
        """Splits along "batch", "queries" or "keys". Each slice would have a full-size gradient."""
        columns = {name: _split(getattr(self, name), sizes, dim) for name, dim in _AXES[axis]}
        parts, q_slot = [], self.q_slot
        for n, size in enumerate(sizes):
            own = {name: column[n] for name, column in columns.items()}
            parts.append(self._replace(q_slot=q_slot, **own))
            q_slot = q_slot + size if axis == "queries" else q_slot
        return parts

    def gather(self, axis: str, index: Tensor) -> AttentionInputs:
        """Takes the "queries" or "keys" that `index`, `[B, n]`, lists for each batch element."""
        gathered: dict[str, Any] = {}
        for name, dim in _AXES[axis]:
            x = getattr(self, name)
            if x is not None and not (name == "bias" and x.shape[dim] == 1):
                gathered[name] = gather(x, dim, index)
        return self._replace(**gathered)

    def first_key(self) -> Tensor:
        """`[B]`: the position of the first real key. It needs a key mask."""
        slots = self.k_slot + self.key_mask.byte().argmax(1)
        return slots if self.starts is None else slots - self.starts

    def real_queries(self, queries: int) -> Any:
        """Bool `[B, Lq]` for self-attention, or None if there is no padding."""
        if self.key_mask is None:
            return None
        slots = torch.arange(queries, device=self.key_mask.device) + (self.q_slot - self.k_slot)
        return self.key_mask.index_select(1, slots.clamp(max=self.key_mask.shape[1] - 1))

    def with_padding(self, key_mask: Tensor | None, q_slot: Any) -> AttentionInputs:
        """For keys that are a whole KV cache, so that the first real one has position 0."""
        starts = None if key_mask is None else key_mask.byte().argmax(1)
        return self._replace(key_mask=key_mask, starts=starts, q_slot=q_slot, k_slot=0).simplified()

    def simplified(self) -> AttentionInputs:
        """Sets `has_gaps`, and drops `starts` and `key_mask` where they have no effect."""
        real = self.key_mask
        if torch.compiler.is_compiling():
            return self._replace(has_gaps=real is not None)
        starts = self.starts if self.starts is not None and self.starts.any() else None
        if real is None or real.all():
            return self._replace(starts=starts, has_gaps=False, key_mask=None)
        runs = (real[:, 0] | (self.first_key() > 0)) + (real[:, 1:] > real[:, :-1]).sum(1)
        return self._replace(starts=starts, has_gaps=bool((runs > 1).any()))

    def with_positions_of(self, other: AttentionInputs) -> AttentionInputs:
        return self._replace(
            key_mask=self.beside_queries(other.key_mask),
            starts=self.beside_queries(other.starts),
            q_slot=other.q_slot,
            k_slot=other.k_slot,
            has_gaps=other.has_gaps,
            window=other.window,
        )

    def beside_queries(self, x: Tensor | None) -> Tensor | None:
        """`x` on the queries' device, and with their batch size."""
        if x is None:
            return None
        x, batch = x.to(self.query.device), self.query.shape[0]
        return x if x.shape[0] == batch else x.expand(batch, *x.shape[1:])


TENSORS = AttentionInputs._fields.index("q_slot")  # how many of the first fields are tensors
# The fields that have each axis, and its dimension in them.
_AXES = {
    "batch": [(name, 0) for name in AttentionInputs._fields[:TENSORS]],
    "queries": [(name, 2) for name in ("query", "bias", "sinks", "sink_values", "indices")],
    "keys": [("key", 2), ("value", 2), ("bias", 3), ("key_mask", 1)],
}


def _split(x: Tensor | None, sizes: list[int], dim: int) -> Sequence[Any]:
    if x is None or len(sizes) == 1 or x.shape[dim] != sum(sizes):
        return [x] * len(sizes)
    return x.split(sizes, dim)


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x[b].index_select(dim - 1, index[b])` for each `b`. The batch of `x` may be 1."""
    batch = torch.arange(index.shape[0], device=index.device).unsqueeze(1)
    return x.expand(index.shape[0], *x.shape[1:]).movedim(dim, 1)[batch, index].movedim(1, dim)
