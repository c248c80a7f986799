"""Blocks of keys that are chosen from the data: given as a `Selection`, or by the rule `TopK`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Sequence

import torch
from torch import Tensor

from ._backends import device_tables
from ._backends.interface import TopKConfig
from ._compat import tracing
from ._layout import limits
from ._layout.arithmetic import Pair
from ._ops.topk import select
from ._ops.topk.block_summaries import Summarised, checked_cache, covered, summarise
from ._utils import checks
from .layout import Layout
from .patterns import Pattern

__all__ = ["Selection", "Summaries", "TopK"]

_SCORES = ("mean", "bound")


class Selection:
    """Which blocks of keys each row of queries may see, for `attention(..., select=...)`.

    Args:
        indices: integers `[B, G, ceil(Lq / height), K]`, with `G` equal to 1, `Hkv` or `H`. Row `r`
            lists blocks for the queries from `r * height`; block `n` is the keys from `n * width`.
            Order is irrelevant, a repeat counts once, and a number that names no block is ignored.
        block: `(height, width)`, or one number for both.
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
        return self._indices

    @property
    def block(self) -> Pair:
        return self._block

    def __repr__(self) -> str:
        return f"Selection(indices of shape {tuple(self._indices.shape)}, block={self._block})"


class Summaries:
    """What `TopK.summarise` knows of a cache of keys. It is never changed in place."""

    def __init__(self, parts: Summarised, width: int, score: str) -> None:
        self._parts, self._width, self._score = parts, width, score

    @property
    def length(self) -> int:
        """How many keys they cover."""
        return covered(self._parts.values, self._parts.rest, self._width)

    def reorder(self, samples: Tensor) -> Summaries:
        """Those of `k[samples]`, for a cache that a beam search has reordered."""
        checks.tensor("samples", samples)
        if samples.dtype not in (torch.int64, torch.int32):
            raise TypeError(f"samples must be int64 or int32, got {samples.dtype}")
        if samples.dim() != 1:
            raise ValueError(f"samples must have one dimension, got shape {tuple(samples.shape)}")
        batch = len(self._parts.counts)
        if not tracing.is_compiling() and not tracing.running_on_ipu():
            fault = f"samples must lie in [0, {batch}), as the summaries are of {batch} samples"
            tracing.require((samples >= 0) & (samples < batch), fault)
        samples = device_tables.moved(samples, self._parts.counts)
        parts: Any = [
            x if x is None or len(x) < batch else x.index_select(0, samples) for x in self._parts
        ]
        return Summaries(Summarised(*parts), self._width, self._score)


@dataclasses.dataclass(frozen=True)
class TopK:
    """A rule that gives each row of queries the `keys // width` blocks of keys that matter most.

    Those are the blocks that hold the `first` earliest and the `local` nearest of the keys that
    its queries can see, and then the best of the others that they can see. Ties go to the lower
    index, and no gradient flows through the choice.

    Args:
        block: `(height, width)`. The queries of a row choose together, by their summed scores.
        score: `"mean"` is the query times the mean of the block's unhidden keys. `"bound"` is
            Quest's: the most that any key between their minimum and maximum could score.
        shared: one list for the heads that share keys, by their summed scores.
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
        # A row starts at a multiple of this within a block, which leaves one worst place.
        step = math.gcd(height, width)
        before = -(-(self.local - 1) // step) * step
        forced = -(-self.first // width) + -(-(before + height - step) // width) + 1
        if self.keys // width < forced:
            raise ValueError(
                f"keys must be at least {forced * width}, since first={self.first} and "
                f"local={self.local} can take {forced} blocks of {self.block}, got {self.keys}. "
                f"{self._rule().advice()}"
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
        """The blocks for `attention` with the same arguments: in rising order, and then -1.

        With the `summaries` of `k`, it reads almost none of `k` itself.
        """
        if summaries is not None:
            self._check_summaries("summaries", summaries, k)
            if summaries.length != k.shape[2]:
                cure = "call summarise after each change to the cache"
                if summaries.length > k.shape[2]:
                    cure = (
                        "after rolling the cache back, summarise it without previous, "
                        "since a k shorter than previous is taken for new keys and added to it"
                    )
                raise ValueError(
                    f"summaries cover {summaries.length} keys, but k has {k.shape[2]}: {cure}"
                )
        masks, parts = (key_mask, segment_ids), None if summaries is None else summaries._parts
        indices = select.choose(q, k, mask, *masks, q_offset, k_offset, self._rule(), parts)
        return Selection(indices, self.block)

    def summarise(
        self, k: Tensor, key_mask: Tensor | None = None, previous: Summaries | None = None
    ) -> Summaries:
        """The summaries of a cache of keys `[B, Hkv, Lk, D]`, for `choose`.

        Given those of its earlier keys as `previous`, it reads only the new ones. `k` and
        `key_mask` may also be the new part alone, if that is shorter than the earlier one. So after
        rolling a cache back, pass no `previous`, or one from before the keys that were dropped.
        """
        k, kept = checked_cache(k, key_mask)
        if previous is not None:
            self._check_summaries("previous", previous, k)
            batch = previous._parts.counts.shape[0]
            if kept is not None and batch != 1 and kept.shape[0] not in (1, batch):
                raise ValueError(
                    f"previous was made with a key_mask for {batch} samples, "
                    f"but this one has {kept.shape[0]}"
                )
        width, earlier = self.block[1], None if previous is None else previous._parts
        parts = summarise(k, kept, width, self.score == "bound", earlier)
        return Summaries(parts, width, self.score)

    def _rule(self) -> TopKConfig:
        height, width = self.block
        blocks, bounds = self.keys // width, self.score == "bound"
        return TopKConfig(height, width, blocks, self.first, self.local, bounds, self.shared, False)

    def _check_summaries(self, name: str, summaries: Any, k: Tensor) -> None:
        if not isinstance(summaries, Summaries):
            raise TypeError(f"{name} must come from summarise, got {type(summaries).__name__}")
        if (summaries._width, summaries._score) != (self.block[1], self.score):
            raise ValueError(
                f"{name} must come from a rule with this one's width and score, "
                f"{(self.block[1], self.score)}, got {(summaries._width, summaries._score)}"
            )
        rest = summaries._parts.rest
        checks.tensor("k", k)
        checks.same_device(name, rest, "k", k)
        if k.dim() != 4 or (rest.shape[:2], rest.shape[3]) != (k.shape[:2], k.shape[3]):
            batch, heads, _, depth = rest.shape
            raise ValueError(
                f"{name} is for keys of shape [{batch}, {heads}, length, {depth}], "
                f"got k of shape {tuple(k.shape)}"
            )


def _checked_block(block: Any) -> Pair:
    height, width = checks.block(block)
    limits.check("a side of block", max(height, width), limits.MAX_SIDE)
    return height, width
