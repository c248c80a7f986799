"""Blocks of keys that are chosen from the data: given as a `Selection`, or by the rule `TopK`."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Sequence

from torch import Tensor

from ._backends.interface import BlockSummaries, Rule
from ._common import checks
from ._index import limits
from ._index.arithmetic import Pair
from ._ops import choosing
from ._ops.summaries import Summarised, checked_cache, summarise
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
        if indices.dtype not in checks.INTEGER_DTYPES:
            raise TypeError(f"indices must hold integers, got {indices.dtype}")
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
        return self._parts.values.shape[2] * self._width + self._parts.rest.shape[2]

    def reorder(self, samples: Tensor) -> Summaries:
        """Those of `k[samples]`, for a cache that a beam search has reordered."""
        batch = len(self._parts.counts)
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
                f"local={self.local} can take {forced} blocks of {self.block}, got {self.keys}"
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
        whole = None
        if summaries is not None:
            self._check_summaries("summaries", summaries, k)
            if summaries.length != k.shape[2]:
                raise ValueError(
                    f"summaries cover {summaries.length} keys, but k has {k.shape[2]}: "
                    "call summarise after each change to the cache"
                )
            if key_mask is not None or summaries._parts.kept is None:
                whole = BlockSummaries(summaries._parts.values, summaries._parts.counts)
        masks = key_mask, segment_ids
        indices = choosing.choose(q, k, mask, *masks, q_offset, k_offset, self._rule(), whole)
        return Selection(indices, self.block)

    def summarise(
        self, k: Tensor, key_mask: Tensor | None = None, previous: Summaries | None = None
    ) -> Summaries:
        """The summaries of a cache of keys `[B, Hkv, Lk, D]`, for `choose`.

        Given those of its earlier keys as `previous`, it reads only the new ones. `k` and
        `key_mask` may also be the new part alone, if that is shorter than the earlier one.
        """
        k, kept = checked_cache(k, key_mask)
        if previous is not None:
            self._check_summaries("previous", previous, k)
        width, earlier = self.block[1], None if previous is None else previous._parts
        parts = summarise(k, kept, width, self.score == "bound", earlier)
        return Summaries(parts, width, self.score)

    def _rule(self) -> Rule:
        height, width = self.block
        blocks, bounds = self.keys // width, self.score == "bound"
        return Rule(height, width, blocks, self.first, self.local, bounds, self.shared, False)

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
