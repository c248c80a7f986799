"""The arguments of one layer's attention, normalised from every kind of mask."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from ... import patterns
from ...patterns import Pattern


class Window(NamedTuple):
    """The part of a model's own mask that is a pattern. -1 means no limit."""

    before: int = -1
    after: int = -1
    chunk: int = -1

    def is_local(self) -> bool:
        return self.before != -1 or self.after > 0 or self.chunk != -1

    def limit(self, given: Sequence[Pattern]) -> list[Pattern]:
        is_causal = self.before == -1 and self.after == 0
        own = patterns.causal() if is_causal else patterns.band(self.before, self.after)
        if self.chunk != -1:
            own = own & patterns.block_diagonal(self.chunk)
        return [own if pattern == patterns.full() else own & pattern for pattern in given]

    def keeps(self, i: Tensor, j: Tensor) -> Tensor:
        kept = (i - j <= self.before) | (self.before == -1)
        kept = kept & ((j - i <= self.after) | (self.after == -1))
        return kept if self.chunk == -1 else kept & (i // self.chunk == j // self.chunk)


class Operands(NamedTuple):
    """The tensors that are split or gathered together. Only `bias` broadcasts over tokens."""

    query: Tensor  # [B, H, Lq, D]
    key: Tensor  # [B, Hkv, Lk, D]
    value: Tensor  # [B, Hkv, Lk, Dv]
    key_mask: Tensor | None  # bool [B, Lk]
    bias: Tensor | None  # [B, H, Lq, Lk]
    sinks: Tensor | None  # [B, H, Lq]
    sink_values: Tensor | None  # [B, H, Lq, Dv]: what the sinks' weight multiplies, if not zeros
    indices: Tensor | None  # [B, G, Lq, K]: the key blocks that the model itself selected

    def split(self, axis: str, sizes: list[int]) -> list[Operands]:
        """Splits along "batch", "queries" or "keys". Each slice would have a full-size gradient."""
        columns = [_split(x, sizes, dim) for x, dim in zip(self, _DIMENSIONS[axis])]
        return [Operands(*parts) for parts in zip(*columns)]

    def gather(self, axis: str, index: Tensor) -> Operands:
        """Takes the "queries" or "keys" that `index`, `[B, n]`, lists for each batch element."""
        parts: list[Any] = []
        for field, x, dim in zip(Operands._fields, self, _DIMENSIONS[axis]):
            stays = x is None or dim is None or (field == "bias" and x.shape[dim] == 1)
            parts.append(x if stays else gather(x, dim, index))  # type: ignore[arg-type]
        return Operands(*parts)


_DIMENSIONS: dict[str, Sequence[int | None]] = {
    "batch": (0, 0, 0, 0, 0, 0, 0, 0),
    "queries": (2, None, None, None, 2, 2, 2, 2),
    "keys": (None, 2, 2, 1, 3, None, None, None),
}


def _split(x: Tensor | None, sizes: list[int], dim: int | None) -> Sequence[Any]:
    if x is None or dim is None or len(sizes) == 1 or x.shape[dim] != sum(sizes):
        return [x] * len(sizes)
    return x.split(sizes, dim)


def gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x[b].index_select(dim - 1, index[b])` for each `b`. The batch of `x` may be 1."""
    batch = torch.arange(index.shape[0], device=index.device).unsqueeze(1)
    return x.expand(index.shape[0], *x.shape[1:]).movedim(dim, 1)[batch, index].movedim(1, dim)


class CachePositions(NamedTuple):
    """Where the tokens lie. A slot is an index into the whole KV cache, padding included.

    A position counts real tokens only, and is what patterns are evaluated on.
    """

    q_slot: Any = 0  # of the first query: an int, or a tensor
    k_slot: Any = 0  # of the first key
    starts: Tensor | None = None  # [B]: slot minus position of the first real key, if not 0
    has_gaps: bool = False  # whether padding may lie between real tokens
    documents: Any = None  # [B, Lq] ids of packed documents, or a pair for queries and keys

    def first_key(self, key_mask: Tensor) -> Tensor:
        """`[B]`: the position of the first real key."""
        slots = self.k_slot + key_mask.byte().argmax(1)
        return slots if self.starts is None else slots - self.starts

    def real_queries(self, key_mask: Tensor, queries: int) -> Tensor:
        """Bool `[B, Lq]`, for self-attention."""
        slots = torch.arange(queries, device=key_mask.device) + (self.q_slot - self.k_slot)
        return key_mask.index_select(1, slots.clamp(max=key_mask.shape[1] - 1))

    def with_padding(self, key_mask: Tensor | None) -> tuple[CachePositions, Tensor | None]:
        """Sets `has_gaps`, and drops `starts` and the key mask where they have no effect."""
        if torch.compiler.is_compiling():
            return self._replace(has_gaps=key_mask is not None), key_mask
        starts = self.starts if self.starts is not None and self.starts.any() else None
        if key_mask is None or key_mask.all():
            return self._replace(starts=starts, has_gaps=False), None
        follows_real = key_mask[:, 0] | (self.first_key(key_mask) > 0)
        runs = follows_real + (key_mask[:, 1:] > key_mask[:, :-1]).sum(1)
        return self._replace(starts=starts, has_gaps=bool((runs > 1).any())), key_mask


class Scoring(NamedTuple):
    scale: float
    softcap: float  # 0 for none
    dropout_p: float
    index_width: int  # the keys in each block of `Operands.indices`
    drafts: int  # how many of the last queries are speculative tokens


class AttentionInputs(NamedTuple):
    operands: Operands
    positions: CachePositions
    window: Window
    scoring: Scoring

    def with_padding(self, positions: CachePositions, key_mask: Tensor | None) -> AttentionInputs:
        positions, key_mask = positions.with_padding(key_mask)
        operands = self.operands._replace(key_mask=key_mask)
        return AttentionInputs(operands, positions, self.window, self.scoring)
