"""Data-dependent block selection: explicit block indices, and the top-k selector."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ._backends import device_tables
from ._backends.interface import TopKConfig
from ._compat import autocast, tracing
from ._layout import limits
from ._layout.arithmetic import Pair
from ._ops.attention import checks as attention_checks
from ._ops.attention.offsets import check_offsets
from ._ops.topk import select
from ._ops.topk.block_summaries import PooledKeys, summarise
from ._utils import checks
from .layout import Layout
from .patterns import Pattern

__all__ = ["Selection", "Summaries", "TopK"]

_SCORES = ("mean", "bound")


class Selection:
    """The key blocks that each row of queries may attend to, for `attention(..., select=...)`.

    Args:
        indices: Integers `[B or 1, G, ceil(Lq / height), K]` on the device of `q`, with `G` equal
            to 1, `Hkv` or `H`. Row `r` lists blocks for the queries from `r * height`. Block `n` is
            the keys from `n * width`, counted in `k` whatever `k_offset` is. Order is irrelevant,
            a repeat counts once, and an index that is negative or past the end is ignored.
        block: `(height, width)`, or one number for both.

    Examples:
        >>> q, v = torch.zeros(1, 1, 2, 1), torch.arange(4.0).view(1, 1, 4, 1)
        >>> selection = ps.Selection(torch.tensor([[[[0], [1]]]]), block=(1, 2))
        >>> ps.attention(q, v, v, P.full(), select=selection).flatten()
        tensor([0.5000, 2.5000])
    """

    def __init__(self, indices: Tensor, block: checks.Block) -> None:
        checks.tensor("indices", indices)
        checks.integers("indices", indices)
        if indices.dim() != 4:
            raise ValueError(
                f"indices must be [batch, groups, rows, blocks], got shape {tuple(indices.shape)}"
            )
        self._indices, self._block = indices, _checked_block(block)

    @property
    def indices(self) -> Tensor:
        """The block indices, as given."""
        return self._indices

    @property
    def block(self) -> Pair:
        """`(height, width)`."""
        return self._block

    def __repr__(self) -> str:
        return f"Selection(indices of shape {tuple(self._indices.shape)}, block={self._block})"


class Summaries:
    """The pooled keys of a KV cache, from `TopK.summarise`. They are never changed in place.

    Examples:
        >>> ps.TopK(256).summarise(torch.randn(1, 2, 100, 8)).length
        100
    """

    def __init__(self, parts: PooledKeys, width: int, score: str) -> None:
        self._parts, self._width, self._score = parts, width, score

    @property
    def length(self) -> int:
        """The number of keys that they cover."""
        return self._parts.length(self._width)

    def reorder(self, samples: Tensor) -> Summaries:
        """Follows a beam search's reordering of the KV cache.

        Args:
            samples: int64 or int32 `[new batch]`: the batch element that each new one continues.

        Returns:
            The pooled keys of `k[samples]`.
        """
        checks.tensor("samples", samples)
        if samples.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"samples must be int64 or int32, got {samples.dtype}")
        if samples.dim() != 1:
            raise ValueError(f"samples must have one dimension, got shape {tuple(samples.shape)}")
        batch = len(self._parts.counts)
        is_valid = (samples >= 0) & (samples < batch)
        if tracing.is_compiling():
            tracing.assert_in_graph(is_valid.all(), "samples must be indices into the batch")
        else:
            tracing.require(is_valid, f"samples must lie in [0, {batch}), the summaries' batch")
        samples = device_tables.moved(samples, self._parts.counts)
        parts: Any = [
            x if x is None or len(x) < batch else x.index_select(0, samples) for x in self._parts
        ]
        return Summaries(PooledKeys(*parts), self._width, self._score)


@dataclasses.dataclass(frozen=True)
class TopK:
    """A selector that gives each row of queries its `keys // width` most relevant key blocks.

    A row gets the blocks that hold its `first` and `local` keys, and then the highest scoring of
    the others that the mask allows. Ties go to the lower index, and no gradient flows through the
    selection. Selectors are hashable and picklable.

    Args:
        keys: The budget for each row, in keys.
        block: `(height, width)`, or one number for both. The queries of a row select together, by
            their summed scores.
        local: How many of the unmasked keys nearest to each query are always kept.
        first: How many of each query's earliest unmasked keys are always kept.
        score: `"mean"` is the query times the mean of the block's keys. `"bound"` is Quest's: the
            most that any key between the block's minimum and maximum could score.
        shared: Whether the heads of a GQA group select together, by their summed scores.

    Raises:
        ValueError: `keys` is too small for `first` and `local`.

    Examples:
        >>> q, k = torch.ones(1, 1, 1, 4), torch.zeros(1, 1, 64, 4)
        >>> k[0, 0, 21] = 1.0  # in block 2
        >>> selector = ps.TopK(24, block=(1, 8), local=1, first=1)
        >>> selector.choose(q, k, P.causal(), q_offset=63).indices
        tensor([[[[0, 2, 7]]]])
        >>> ps.attention(k, k, k, P.causal(), select=selector).shape
        torch.Size([1, 1, 64, 4])
    """

    keys: int
    block: Any = (1, 16)
    local: int = 64
    first: int = 16
    score: str = "mean"
    shared: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "block", _checked_block(self.block))
        for name, low in (("keys", 1), ("local", 1), ("first", 0)):
            number = checks.integer(name, getattr(self, name), low, limits.MAX_POSITION)
            object.__setattr__(self, name, number)
        if self.score not in _SCORES:
            raise ValueError(f'score must be "mean" or "bound", got {self.score!r}')
        if not isinstance(self.shared, bool):
            raise TypeError(f"shared must be True or False, got {self.shared!r}")
        height, width = self.block
        # Rows start at multiples of `step` within a key block. Count the blocks at the worst one.
        step = math.gcd(height, width)
        before = -(-(self.local - 1) // step) * step
        forced = -(-self.first // width) + -(-(before + height - step) // width) + 1
        if self.keys // width < forced:
            raise ValueError(
                f"keys must be at least {forced * width}, since first={self.first} and "
                f"local={self.local} can take {forced} blocks of {self.block}, got {self.keys}. "
                f"{self._config().advice()}"
            )

    def choose(
        self,
        q: Tensor,
        k: Tensor,
        mask: Layout | Pattern | Sequence[Pattern],
        *,
        key_mask: Tensor | None = None,
        segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
        q_offset: int | Tensor | None = None,
        k_offset: int | Tensor = 0,
        summaries: Summaries | None = None,
    ) -> Selection:
        """Selects the blocks that `attention(..., select=self)` would use.

        Args:
            q: Queries, `[B, H, Lq, D]`.
            k: Keys, `[B or 1, Hkv, Lk, D]`.
            mask: As for `attention`.
            key_mask: As for `attention`.
            segment_ids: As for `attention`.
            q_offset: As for `attention`. `Lq != Lk` needs it, even under `full()`.
            k_offset: As for `attention`.
            summaries: The pooled keys of `k`. With them, selection reads almost none of `k`.

        Returns:
            The selection. Each row's indices are sorted, and padded with -1.

        Raises:
            ValueError: The `first` and `local` keys exceed the budget, or `summaries` are stale.
        """
        q, k, _ = attention_checks.operands(q, k, k, has_v=False)
        pooled = None if summaries is None else self._pooled_keys("summaries", summaries, k)
        if pooled is not None:
            length, batch = pooled.length(self.block[1]), pooled.counts.shape[0]
            if length != k.shape[2]:
                cure = "call summarise after each change to the cache"
                if length > k.shape[2]:
                    cure = (
                        "after rolling the cache back, summarise it without previous, "
                        "since a k shorter than previous is taken for new keys and added to it"
                    )
                raise ValueError(f"summaries cover {length} keys, but k has {k.shape[2]}: {cure}")
            if batch not in (1, q.shape[0]):
                raise ValueError(
                    f"summaries were made with a key_mask for a batch of {batch}, "
                    f"but q has {q.shape[0]}"
                )
        mask = attention_checks.mask(mask, q, k)
        starts = check_offsets(q_offset, k_offset, q, k, mask, needed=True, allowed=True)
        masks = attention_checks.masks(key_mask, segment_ids, q, k)
        indices = select.choose(q, k, mask, masks, starts, self._config(), pooled)
        return Selection(indices, self.block)

    def summarise(
        self, k: Tensor, key_mask: Tensor | None = None, previous: Summaries | None = None
    ) -> Summaries:
        """Pools a KV cache's keys by block, for `choose`.

        Args:
            k: The whole cache, `[B, Hkv, Lk, D]`. With `previous` it may also be the new keys
                alone, if they are fewer than `previous.length`.
            key_mask: The key mask of the keys in `k`.
            previous: The pooled keys of the start of the cache. Only the new keys are then pooled.

        Returns:
            The pooled keys of the whole cache.

        Raises:
            ValueError: `previous` is stale. In a long cache, only a sample of keys is compared.
        """
        checks.tensor("k", k)
        if k.dim() != 4 or k.shape[1] == 0:
            raise ValueError(f"k must be [batch, heads, length, head_dim], got {tuple(k.shape)}")
        checks.floating("k", k)
        if autocast.is_on_anywhere():
            (k,) = autocast.cast(k)
        k, kept = k.detach() if k.requires_grad else k, None
        if key_mask is not None:
            checks.tensor("key_mask", key_mask)
            is_shared = k.shape[0] == 1 and key_mask.dim()
            like = k.expand(key_mask.shape[0], -1, -1, -1) if is_shared else k
            kept = attention_checks.bool_key_mask(key_mask, like, k)
        old = None if previous is None else self._pooled_keys("previous", previous, k)
        if old is not None and kept is not None:
            batch = old.counts.shape[0]
            if batch != 1 and kept.shape[0] not in (1, batch):
                raise ValueError(
                    f"previous was made with a key_mask for a batch of {batch}, "
                    f"but this one has {kept.shape[0]}"
                )
        width = self.block[1]
        return Summaries(summarise(k, kept, width, self.score == "bound", old), width, self.score)

    def _config(self) -> TopKConfig:
        height, width = self.block
        blocks, bounds = self.keys // width, self.score == "bound"
        return TopKConfig(height, width, blocks, self.first, self.local, bounds, self.shared, False)

    def _pooled_keys(self, name: str, summaries: Any, k: Tensor) -> PooledKeys:
        if not isinstance(summaries, Summaries):
            raise TypeError(f"{name} must come from summarise, got {type(summaries).__name__}")
        if (summaries._width, summaries._score) != (self.block[1], self.score):
            raise ValueError(
                f"{name} must come from a TopK with this one's width and score, "
                f"{(self.block[1], self.score)}, got {(summaries._width, summaries._score)}"
            )
        rest = summaries._parts.rest
        checks.same_device(name, rest, "k", k)
        (batch, heads, _, head_dim), shape = rest.shape, k.shape
        if batch != shape[0] or heads != shape[1] or head_dim != shape[3]:
            raise ValueError(
                f"{name} is for keys of shape [{batch}, {heads}, length, {head_dim}], "
                f"got k of shape {tuple(shape)}"
            )
        return summaries._parts


def _checked_block(block: Any) -> Pair:
    height, width = checks.block(block)
    limits.check("a side of block", max(height, width), limits.MAX_SIDE)
    return height, width
