"""Which cached keys later queries can attend to, and attention on a cache that has dropped some."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._layout import bitmask
from .._layout.lowering.predicates import Boxes
from .._layout.lowering.registry import Region, predicate_for
from .._ops.attention.pattern_queries import columns_in_use
from .._ops.topk import document_ids
from ..layout import Layout
from ..patterns import Pattern
from ._attention import dense_mask, run
from ._attention.inputs import AttentionInputs, Window
from ._attention.registry import DENSE, Sparsity

HANDLE = "popsparse_eviction"  # the attribute under which keys carry their `EvictionHandle`


def may_lack_keys(x: AttentionInputs, sparsity: Sparsity) -> bool:
    """Whether a sliding cache may have dropped keys that this call needs."""
    if x.k_slot == 0 or sparsity.is_dense():  # then the cache's window is what its user asked for
        return False
    # With `first`, the earliest block that a query can attend to is kept whatever its score.
    scores_first_block = sparsity.select is not None and sparsity.select.first == 0
    if x.has_gaps or scores_first_block or isinstance(x.q_slot, Tensor):
        return True
    return x.window.before == -1 or x.q_slot - x.window.before < x.k_slot


def attend_checked(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """`run.attend`, which raises if a sliding cache lacks keys."""
    if may_lack_keys(x, sparsity):
        positions = _positions(x, sparsity, np.array([x.k_slot, x.q_slot]))
        for dropped, first_query in set(map(tuple, positions.tolist())):
            _require_keys(x, sparsity, dropped, first_query)
    return run.attend(x, sparsity)


def _require_keys(x: AttentionInputs, sparsity: Sparsity, dropped: int, first: int) -> None:
    """For a sequence whose first `dropped` keys are gone, and whose queries start at `first`."""
    patterns, select, queries = _widest(x, sparsity), sparsity.select, x.query.shape[2]
    oldest = 0 if x.window.before == -1 else max(first - x.window.before, 0)
    is_lacking = _attends_to(patterns, first, queries, np.arange(oldest, dropped))
    if select is not None and select.first == 0 and queries > sparsity.dense_tail:
        width = select.block[1]  # a block's score depends on all its keys
        if x.key.shape[2] + width - 1 > select.keys // width * width:
            rest = np.arange(dropped, dropped + -dropped % width)
            is_lacking = is_lacking or bool(columns_in_use(patterns, first, rest).any())
    if is_lacking:
        raise ValueError(
            f"the cache has dropped its first {dropped} keys, and the pattern or a TopK with "
            "first=0 needs some of them: use ps.hf.EvictingCache(model), which keeps those"
        )


@dataclasses.dataclass
class EvictionHandle:
    """Lets attention read one layer of an `EvictingCache` and evict from it, for one forward pass.

    Attributes:
        slots: int64 `[keys]`, rising: where each held key would lie in an ordinary cache.
        length: of that ordinary cache.
        may_roll_back: whether this pass's tokens may yet be cropped.
        keep: tells the cache which keys to keep, as bool `[keys]`, and the next pass's `served`.
        served: for the hash of each setting, the slot and positions from which the cache holds all
            that its queries need. It spares each step a look at the dropped keys.
    """

    slots: np.ndarray
    length: int
    may_roll_back: bool
    keep: Callable[..., None]
    served: dict[int, tuple[int, bytes]]

    def __post_init__(self) -> None:
        self._wanted = np.zeros(len(self.slots), bool)
        self._will_serve: dict[int, tuple[int, bytes]] = {}
        self._is_complete = True  # whether it holds all that the latest setting will ever need

    def attend(self, x: AttentionInputs, sparsity: Sparsity, memo: dict[Any, Any]) -> Tensor:
        """`x` has masks of the ordinary cache's length, but only the held keys and values."""
        if len(self.slots) == self.length or x.documents is not None:
            return run.attend(x, sparsity)  # which refuses documents after a cache
        # Layers that hold the same keys under the same settings share this work.
        served = self.served.get(hash((sparsity, x.window)))
        topic = "plan", sparsity, self.slots.tobytes(), served, x.key.device
        if topic not in memo:
            memo[topic] = self._plan(x, sparsity, served)
        self._is_complete, index, positions, mask = memo[topic]
        if positions is None:  # lay the keys out as an ordinary cache does, with zeros between
            key, value = (
                t.new_zeros(*t.shape[:2], self.length, t.shape[3]).index_copy_(2, index, t)
                for t in (x.key, x.value)
            )
            return run.attend(x._replace(key=key, value=value), sparsity)
        if x.bias is not None and x.bias.shape[3] > 1:
            x = x._replace(bias=x.bias.index_select(3, index))
        if mask is not None:
            x, sparsity = dense_mask.add_to_bias(x, mask), DENSE._replace(select=sparsity.select)
        return run.attend(x.with_positions_of(positions), sparsity)

    def _plan(self, x: AttentionInputs, sparsity: Sparsity, served: Any) -> tuple[Any, ...]:
        """`_is_complete`, the slots, and any positions and mask for attending to the held keys."""
        is_served = served and served[0] <= x.q_slot and served == _mark(x, sparsity, served[0])
        is_complete = is_served or self._check(x, sparsity)
        index = torch.from_numpy(self.slots).to(x.key.device)
        if self.slots[0] + len(self.slots) == self.length:
            return is_complete, index, self._as_sliding_cache(x, sparsity), None
        if is_complete and self._suits_dense_mask(x, sparsity):
            return is_complete, index, *self._as_dense_mask(x, sparsity)
        return is_complete, index, None, None

    def _as_sliding_cache(self, x: AttentionInputs, sparsity: Sparsity) -> AttentionInputs:
        """The positions of the held keys, if those are the latest."""
        k_slot, starts = int(self.slots[0]), x.starts
        real = None if x.key_mask is None else x.key_mask[:, k_slot:]
        if x.has_gaps and real is not None and not sparsity.is_dense():
            dropped = torch.from_numpy(_positions(x, sparsity, self.slots[:1])[:, 0])
            starts = k_slot + real.byte().argmax(1) - dropped.to(real.device)
        return x._replace(key_mask=real, k_slot=k_slot, starts=starts)

    def _check(self, x: AttentionInputs, sparsity: Sparsity) -> bool:
        """Raises if this call needs a dropped key. Returns False if a later one may."""
        dropped = np.setdiff1d(np.arange(self.length), self.slots, assume_unique=True)
        patterns, queries = _widest(x, sparsity), x.query.shape[2]
        wanted = _wanted(x, sparsity, np.arange(self.length), x.q_slot)[:, dropped]
        for row, lacking in zip(_positions(x, sparsity, np.append(dropped, x.q_slot)), wanted):
            is_scored = sparsity.select is not None and lacking.any()
            if is_scored or _attends_to(patterns, int(row[-1]), queries, row[:-1][lacking]):
                raise ValueError(
                    "this EvictingCache has dropped keys that the model now needs, as after a "
                    "change of pattern or a crop: start a new one"
                )
        return not wanted.any()

    def _suits_dense_mask(self, x: AttentionInputs, sparsity: Sparsity) -> bool:
        """Whether a mask over the held keys is enough, and smaller than a whole cache."""
        if sparsity.dense_tail or not sparsity.has_pattern:
            return False
        if sparsity.select is not None:  # which pools each document's part of a block apart
            specs = [pattern._spec for pattern in _widest(x, sparsity)]
            if document_ids.borders(specs) != document_ids.Borders([], []):
                return False
        _, heads, held, head_dim = x.key.shape
        return len(sparsity.patterns) * x.query.shape[2] * held <= self.length * heads * head_dim

    def _as_dense_mask(self, x: AttentionInputs, sparsity: Sparsity) -> tuple[Any, Tensor]:
        """Positions as if no key were dropped, and the patterns as a mask over the held keys."""
        queries, slots, patterns = x.query.shape[2], self.slots, _widest(x, sparsity)
        wanted, real = _wanted(x, sparsity, slots, x.q_slot), None
        rows = zip(_positions(x, sparsity, slots), wanted)
        kept = np.array([_evaluate(patterns, row[-queries:], row) & own for row, own in rows])
        if sparsity.select is not None:  # whole blocks, so each still starts at a block's border
            real = x.beside_queries(torch.from_numpy(wanted))
        x = x._replace(window=Window(after=0) if x.window.after == 0 else Window())
        mask = dense_mask.additive(torch.from_numpy(kept), x.query, len(slots))
        return x.with_padding(real, len(slots) - queries), mask

    def evict(self, x: AttentionInputs, sparsity: Sparsity, memo: dict[Any, Any]) -> None:
        """Layers that share their keys each call this, and what any of them needs is kept."""
        slot = x.q_slot if self.may_roll_back else self.length
        topic = "wanted", sparsity, self.slots.tobytes()
        if topic not in memo:
            wanted = _wanted(x, sparsity, self.slots, slot).any(0)
            if sparsity.dense_tail or not sparsity.has_pattern:  # only padding could lie between
                wanted = np.maximum.accumulate(wanted)
            memo[topic] = wanted, _mark(x, sparsity, slot)
        wanted, mark = memo[topic]
        if self._is_complete:
            self._will_serve[hash((sparsity, x.window))] = mark
        self._wanted |= wanted
        self.keep(self._wanted, self._will_serve)


def _positions(x: AttentionInputs, sparsity: Sparsity, slots: np.ndarray) -> np.ndarray:
    """int64 `[B or 1, slots]`: the position of the next real token from each slot on."""
    if x.key_mask is None or sparsity.is_dense():  # a model's own window counts slots
        starts = np.zeros(1, np.int64) if x.starts is None else x.starts.cpu().numpy()
        return np.maximum(slots - starts[:, None], 0)
    counts = functional.pad(x.key_mask.cumsum(1), (1, 0))[:, slots - x.k_slot]
    return (x.first_key()[:, None] + counts).cpu().numpy()


def _mark(x: AttentionInputs, sparsity: Sparsity, slot: int) -> tuple[int, bytes]:
    return slot, _positions(x, sparsity, np.array([slot])).tobytes()


def _wanted(x: AttentionInputs, sparsity: Sparsity, slots: np.ndarray, q_slot: int) -> np.ndarray:
    """Bool `[B or 1, slots]`: the keys that a query from `q_slot` on may need."""
    positions, found = _positions(x, sparsity, np.append(slots, q_slot)), {}
    for row in {row.tobytes(): row for row in positions}.values():
        wanted = columns_in_use(_widest(x, sparsity), int(row[-1]), row[:-1])
        if sparsity.select is not None:  # a block's score depends on all its keys
            blocks = row // sparsity.select.block[1]
            wanted = np.isin(blocks[:-1], blocks[:-1][wanted]) | (blocks[:-1] >= blocks[-1])
        found[row.tobytes()] = wanted
    wanted = np.array([found[row.tobytes()] for row in positions])
    return wanted if x.key_mask is None else wanted & x.key_mask[:, slots].cpu().numpy()


def _widest(x: AttentionInputs, sparsity: Sparsity) -> list[Pattern]:
    """The patterns of the queries that attend to most."""
    return x.window.limit((DENSE if sparsity.dense_tail else sparsity).patterns)


def _evaluate(patterns: list[Pattern], rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Bool `[patterns, rows, cols]` at rising positions, of which the rows lie close together."""
    top, bottom = int(rows[0]), int(rows[-1])
    region = Region(range(top, bottom + 1), range(cols[0], cols[-1] + 1))
    boxes = Boxes(np.full_like(cols, top), np.full_like(cols, bottom), cols, cols)
    block = bottom + 1 - top, 1
    tiles = (predicate_for(pattern._spec, [region]).tiles(boxes, block) for pattern in patterns)
    return np.array([bitmask.unpack(x, block)[:, rows - top, 0].T for x in tiles])


def _attends_to(patterns: list[Pattern], first: int, queries: int, keys: np.ndarray) -> bool:
    """Whether one of so many queries from position `first` attends to one of these positions."""
    doubted = keys[columns_in_use(patterns, first, keys)]
    if not len(doubted):
        return False
    # Bounds tell nothing of a user's function, so look.
    shape = queries, int(doubted[-1]) + 1
    layout = Layout.from_pattern(patterns, shape, (queries, 1), row_offset=first)
    return bool(np.isin(layout.block_indices()[2].numpy(), doubted).any())
