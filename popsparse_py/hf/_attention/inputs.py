"""One layer's call, in the form to which every kind of mask is brought."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import Tensor

from ... import patterns
from ...patterns import Pattern


class Reach(NamedTuple):
    """The part of a model's own mask that is a pattern. -1 means no limit."""

    before: int = -1
    after: int = -1
    chunk: int = -1

    def limit(self, given: Sequence[Pattern]) -> list[Pattern]:
        is_causal = self.before == -1 and self.after == 0
        own = [patterns.causal() if is_causal else patterns.band(self.before, self.after)]
        if self.chunk != -1:
            own = [own[0] & patterns.block_diagonal(self.chunk)]
        return [own[0] if pattern == patterns.full() else own[0] & pattern for pattern in given]


class Operands(NamedTuple):
    """The tensors that follow a batch when it is cut. A size of 1 in `bias` stands for all."""

    query: Tensor  # [B, H, Lq, D]
    key: Tensor  # [B, Hkv, Lk, D]
    value: Tensor  # [B, Hkv, Lk, Dv]
    key_mask: Tensor | None  # bool [B, Lk]
    bias: Tensor | None  # [B, H, Lq, Lk]
    sinks: Tensor | None  # [B, H, Lq]
    sunk: Tensor | None  # [B, H, Lq, Dv]: the values that the sinks' weight goes to, if not zeros
    indices: Tensor | None  # [B, G, Lq, K]: the blocks of keys that the model itself chose

    def split(self, axis: str, sizes: list[int]) -> list[Operands]:
        """Along "samples", "queries" or "keys". Slices would each have a full-size gradient."""
        columns = [_split(x, sizes, dim) for x, dim in zip(self, _DIMENSIONS[axis])]
        return [Operands(*parts) for parts in zip(*columns)]


_DIMENSIONS: dict[str, Sequence[int | None]] = {
    "samples": (0, 0, 0, 0, 0, 0, 0, 0),
    "queries": (2, None, None, None, 2, 2, 2, 2),
    "keys": (None, 2, 2, 1, 3, None, None, None),
}


def _split(x: Tensor | None, sizes: list[int], dim: int | None) -> Sequence[Any]:
    if x is None or dim is None or len(sizes) == 1 or x.shape[dim] != sum(sizes):
        return [x] * len(sizes)
    return x.split(sizes, dim)


class Places(NamedTuple):
    """Where the tokens lie. A slot counts from the start of the cache, padding included."""

    q_slot: int | Tensor  # of the first query
    k_slot: int  # of the first key
    starts: Tensor | None  # [B]: the slot of each sample's first real token, if not 0
    documents: Tensor | None  # [B, Lq]: packed documents' numbers. Then there is no cache.


class Scoring(NamedTuple):
    scale: float
    softcap: float  # 0 for none
    dropout_p: float
    index_width: int  # the keys in each block of `Operands.indices`


class Call(NamedTuple):
    operands: Operands
    places: Places
    reach: Reach
    scoring: Scoring
