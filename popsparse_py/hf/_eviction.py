"""Which cached keys later queries can see, and attention on a cache that has dropped some."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from .._ops.attention.pattern_queries import columns_in_use
from ..layout import Layout
from ._attention import pieces, warnings
from ._attention.inputs import Call
from ._attention.registry import DENSE, Sparsity

LOAN = "popsparse_loan"  # the attribute under which an EvictingCache's keys carry their `Loan`


def may_lack_keys(call: Call, sparsity: Sparsity) -> bool:
    """Whether a sliding cache has dropped keys that the model's own mask does not hide."""
    q_slot, k_slot, before = call.places.q_slot, call.places.k_slot, call.reach.before
    if k_slot == 0 or sparsity.is_dense():  # then the cache's window is what its user asked for
        return False
    return before == -1 or isinstance(q_slot, Tensor) or q_slot - before < k_slot


def attend_checked(call: Call, sparsity: Sparsity) -> Tensor:
    """`[B, Lq, H, Dv]`."""
    if may_lack_keys(call, sparsity) and _sees_any(call, sparsity, np.arange(call.places.k_slot)):
        raise ValueError(
            f"the cache has dropped its first {call.places.k_slot} keys, and the pattern sees some "
            "of them: use ps.hf.EvictingCache(model), which keeps those"
        )
    if _scores_cut_block(call, sparsity):
        warnings.of_cut_block()
    return pieces.attend(call, sparsity)


def _scores_cut_block(call: Call, sparsity: Sparsity) -> bool:
    """With `first`, the earliest block in sight is kept whatever its score."""
    rule, k_slot = sparsity.select, call.places.k_slot
    if rule is None or rule.first > 0 or k_slot == 0:
        return False
    (queries, keys), width = (x.shape[2] for x in call.operands[:2]), rule.block[1]
    if queries <= sparsity.dense_tail or keys + width - 1 <= rule.keys // width * width:
        return False
    for start in _starts(call):
        rest = np.arange(k_slot - start, -((start - k_slot) // width) * width)
        if _in_use(call, sparsity, int(call.places.q_slot) - start, rest).any():
            return True
    return False


class Loan:
    """The keys of one layer of an EvictingCache, for one forward pass.

    Args:
        slots: int64 `[keys]`, rising: where each of them would lie in an ordinary cache.
        length: of that ordinary cache.
        may_roll_back: whether this pass's tokens may yet be taken back.
        keep: tells the cache which of them to keep, as bool `[keys]`.
    """

    def __init__(
        self, slots: np.ndarray, length: int, may_roll_back: bool, keep: Callable[..., None]
    ) -> None:
        self._slots, self._length, self._may_roll_back = slots, length, may_roll_back
        self._keep, self._wanted = keep, np.zeros(len(slots), bool)

    def spread(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """As an ordinary cache has them. The gaps are never written or read."""
        if len(self._slots) == self._length:
            return key, value
        slots = torch.from_numpy(self._slots).to(key.device)
        key, value = (
            x.new_empty(*x.shape[:2], self._length, x.shape[3]).index_copy_(2, slots, x)
            for x in (key, value)
        )
        return key, value

    def checked(self, call: Call, sparsity: Sparsity, memo: dict[Any, Any]) -> Call:
        """A call on the keys from `spread`, with the gaps hidden."""
        if len(self._slots) == self._length:
            return call
        x = call.operands
        topic = "held", sparsity, self._slots.tobytes(), x.key.device
        if topic not in memo:
            held = np.zeros(self._length, bool)
            held[self._slots] = True
            if _sees_any(call, sparsity, np.flatnonzero(~held)):
                raise ValueError(
                    "this EvictingCache has dropped keys that the model now needs, as after a "
                    "change of pattern or a crop: start a new one"
                )
            kept = torch.from_numpy(held).to(x.key.device).expand(len(x.key), -1)
            memo[topic] = kept if x.key_mask is None else kept & x.key_mask
        return call._replace(operands=x._replace(key_mask=memo[topic]))

    def evict(self, call: Call, sparsity: Sparsity, memo: dict[Any, Any]) -> None:
        """Layers that share their keys each call it, and what any of them wants is kept."""
        topic = "wanted", sparsity, self._slots.tobytes()
        if topic not in memo:
            first = int(call.places.q_slot) if self._may_roll_back else self._length
            width = 1 if sparsity.select is None else sparsity.select.block[1]
            memo[topic] = np.zeros(len(self._slots), bool)
            for start in _starts(call):
                seen = _in_use(call, sparsity, first - start, self._slots - start)
                blocks = (self._slots - start) // width  # a block's score depends on all its keys
                memo[topic] |= np.isin(blocks, blocks[seen])
        self._wanted |= memo[topic]
        self._keep(self._wanted)


def _starts(call: Call) -> set[int]:
    return {0} if call.places.starts is None else set(call.places.starts.tolist())


def _widest_patterns(call: Call, sparsity: Sparsity) -> list[Any]:
    return call.reach.limit((DENSE if sparsity.dense_tail else sparsity).patterns)


def _in_use(call: Call, sparsity: Sparsity, first_query: int, positions: np.ndarray) -> np.ndarray:
    patterns = _widest_patterns(call, sparsity)
    return (positions >= 0) & columns_in_use(patterns, max(first_query, 0), positions)


def _sees_any(call: Call, sparsity: Sparsity, slots: np.ndarray) -> bool:
    """Whether a query of this call sees a key in one of these slots."""
    for start in _starts(call):
        first_query, positions = int(call.places.q_slot) - start, slots - start
        doubted = positions[_in_use(call, sparsity, first_query, positions)]
        if len(doubted):  # bounds tell nothing of a user's function, so look
            shape = call.operands.query.shape[2], int(doubted[-1]) + 1
            patterns = _widest_patterns(call, sparsity)
            layout = Layout.from_pattern(patterns, shape, (shape[0], 1), row_offset=first_query)
            if np.isin(layout.block_indices()[2].numpy(), doubted).any():
                return True
    return False
