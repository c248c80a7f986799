"""Which cached keys later queries can attend to, and attention on a cache that has dropped some."""

from __future__ import annotations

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
from ._attention.inputs import AttentionInputs, CachePositions, Window
from ._attention.registry import DENSE, Sparsity

HANDLE = "popsparse_eviction"  # the attribute under which keys carry their `EvictionHandle`


def may_lack_keys(inputs: AttentionInputs, sparsity: Sparsity) -> bool:
    """Whether a sliding cache may have dropped keys that this call needs."""
    (q_slot, k_slot, _, has_gaps, _), before = inputs.positions, inputs.window.before
    if k_slot == 0 or sparsity.is_dense():  # then the cache's window is what its user asked for
        return False
    # With `first`, the earliest block that a query can attend to is kept whatever its score.
    scores_first_block = sparsity.select is not None and sparsity.select.first == 0
    if has_gaps or scores_first_block or isinstance(q_slot, Tensor):
        return True
    return before == -1 or q_slot - before < k_slot


def attend_checked(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """`run.attend`, which raises if a sliding cache lacks keys."""
    if may_lack_keys(inputs, sparsity):
        slots = np.array([inputs.positions.k_slot, inputs.positions.q_slot])
        for dropped, first_query in np.unique(_positions(inputs, sparsity, slots), axis=0).tolist():
            _require_keys(inputs, sparsity, dropped, first_query)
    return run.attend(inputs, sparsity)


def _require_keys(inputs: AttentionInputs, sparsity: Sparsity, dropped: int, first: int) -> None:
    """For a sequence whose first `dropped` keys are gone, and whose queries start at `first`."""
    queries, keys = (x.shape[2] for x in inputs.operands[:2])
    patterns, select, before = _widest(inputs, sparsity), sparsity.select, inputs.window.before
    oldest = 0 if before == -1 else max(first - before, 0)
    is_lacking = _attends_to(patterns, first, queries, np.arange(oldest, dropped))
    if select is not None and select.first == 0 and queries > sparsity.dense_tail:
        width = select.block[1]  # a block's score depends on all its keys
        if keys + width - 1 > select.keys // width * width:
            rest = np.arange(dropped, dropped + -dropped % width)
            is_lacking = is_lacking or bool(columns_in_use(patterns, first, rest).any())
    if is_lacking:
        raise ValueError(
            f"the cache has dropped its first {dropped} keys, and the pattern or a TopK with "
            "first=0 needs some of them: use ps.hf.EvictingCache(model), which keeps those"
        )


class EvictionHandle:
    """Lets attention read one layer of an `EvictingCache` and evict from it, for one forward pass.

    Args:
        slots: int64 `[keys]`, rising: where each held key would lie in an ordinary cache.
        length: of that ordinary cache.
        may_roll_back: whether this pass's tokens may yet be cropped.
        keep: tells the cache which keys to keep, as bool `[keys]`.
        served: for the hash of each setting, the slot and positions from which the cache holds all
            that its queries need. It spares each step a look at the dropped keys.
    """

    def __init__(
        self,
        slots: np.ndarray,
        length: int,
        may_roll_back: bool,
        keep: Callable[..., None],
        served: dict[int, tuple[int, bytes]],
    ) -> None:
        self._slots, self.length, self._may_roll_back = slots, length, may_roll_back
        self._keep, self._wanted = keep, np.zeros(len(slots), bool)
        self._served = served
        self._will_serve: dict[int, tuple[int, bytes]] = {}
        self._is_complete = True  # whether it holds all that the latest setting will ever need

    def attend(
        self, inputs: AttentionInputs, key: Tensor, sparsity: Sparsity, memo: dict[Any, Any]
    ) -> Tensor:
        """`inputs` has masks of the ordinary cache's length, but only the held values."""
        x, slots = inputs.operands._replace(key=key), self._slots
        if len(slots) == self.length or inputs.positions.documents is not None:
            # Documents beside a cache that is not empty raise there.
            return run.attend(inputs._replace(operands=x), sparsity)
        # Layers that hold the same keys under the same settings share this work.
        served = self._served.get(hash((sparsity, inputs.window)))
        plan = memo.setdefault(("plan", sparsity, slots.tobytes(), served, key.device), {})
        if not plan:
            is_served = served is not None and served == _mark(inputs, sparsity, served[0])
            is_served = is_served and served[0] <= inputs.positions.q_slot  # type: ignore[index]
            plan["complete"] = is_served or self._check(inputs, sparsity)
            plan["index"] = torch.from_numpy(slots).to(key.device)
            if slots[0] + len(slots) == self.length:
                plan["held"] = self._as_sliding_cache(inputs, sparsity)
            elif plan["complete"] and self._suits_dense_mask(inputs, sparsity):
                plan["held"] = self._as_dense_mask(inputs, sparsity)
        self._is_complete = plan["complete"]
        if "held" not in plan:
            return run.attend(self._spread(inputs, key, plan["index"]), sparsity)
        (positions, key_mask), window, mask = plan["held"]
        if x.bias is not None and x.bias.shape[3] > 1:
            x = x._replace(bias=x.bias.index_select(3, plan["index"]))
        if mask is not None:
            x, sparsity = run.with_mask(x, mask), DENSE._replace(select=sparsity.select)
        x = x._replace(key_mask=key_mask)
        return run.attend(AttentionInputs(x, positions, window, inputs.scoring), sparsity)

    def _as_sliding_cache(self, inputs: AttentionInputs, sparsity: Sparsity) -> tuple[Any, ...]:
        """The positions and key mask, the window, and no mask, if the held keys are the latest."""
        real, positions = inputs.operands.key_mask, inputs.positions
        positions = positions._replace(k_slot=int(self._slots[0]))
        real = None if real is None else real[:, positions.k_slot :]
        if positions.has_gaps and real is not None and not sparsity.is_dense():
            dropped = torch.from_numpy(_positions(inputs, sparsity, self._slots[:1])[:, 0])
            starts = positions.k_slot + real.byte().argmax(1) - dropped.to(real.device)
            positions = positions._replace(starts=starts)
        return (positions, real), inputs.window, None

    def _check(self, inputs: AttentionInputs, sparsity: Sparsity) -> bool:
        """Raises if this call needs a dropped key. Returns False if a later one may."""
        q_slot, queries = inputs.positions.q_slot, inputs.operands.query.shape[2]
        dropped = np.setdiff1d(np.arange(self.length), self._slots, assume_unique=True)
        patterns = _widest(inputs, sparsity)
        positions = _positions(inputs, sparsity, np.append(dropped, q_slot))
        wanted = _wanted(inputs, sparsity, np.arange(self.length), q_slot)[:, dropped]
        for row, lacking in zip(positions, wanted):
            is_scored = sparsity.select is not None and lacking.any()
            if is_scored or _attends_to(patterns, int(row[-1]), queries, row[:-1][lacking]):
                raise ValueError(
                    "this EvictingCache has dropped keys that the model now needs, as after a "
                    "change of pattern or a crop: start a new one"
                )
        return not wanted.any()

    def _suits_dense_mask(self, inputs: AttentionInputs, sparsity: Sparsity) -> bool:
        """Whether a mask over the held keys can say it all, in less memory than a whole cache."""
        (_, heads, _, head_dim), queries = inputs.operands.key.shape, inputs.operands.query.shape[2]
        if sparsity.dense_tail or not sparsity.has_pattern:
            return False
        if sparsity.select is not None:  # which pools each part of a block apart
            specs = [pattern._spec for pattern in _widest(inputs, sparsity)]
            if document_ids.borders(specs) != document_ids.Borders([], []):
                return False
        size = len(sparsity.patterns) * queries * len(self._slots)
        return size <= self.length * heads * head_dim

    def _spread(self, inputs: AttentionInputs, key: Tensor, index: Tensor) -> AttentionInputs:
        """Lays the keys out as an ordinary cache does. No query attends to the zeros between."""
        key, value = (
            x.new_zeros(*x.shape[:2], self.length, x.shape[3]).index_copy_(2, index, x)
            for x in (key, inputs.operands.value)
        )
        return inputs._replace(operands=inputs.operands._replace(key=key, value=value))

    def _as_dense_mask(self, inputs: AttentionInputs, sparsity: Sparsity) -> tuple[Any, ...]:
        """As `_as_sliding_cache`, with the patterns as an additive mask over the held keys."""
        query, slots, patterns = inputs.operands.query, self._slots, _widest(inputs, sparsity)
        queries, wanted = query.shape[2], _wanted(inputs, sparsity, slots, inputs.positions.q_slot)
        rows = zip(_positions(inputs, sparsity, slots), wanted)
        kept = np.array([_evaluate(patterns, row[-queries:], row) & own for row, own in rows])
        real = starts = None
        if sparsity.select is not None:  # whole blocks, so each still starts at a block's border
            real = torch.from_numpy(wanted).to(query.device).expand(len(query), -1)
            starts = real.byte().argmax(1)
        positions = CachePositions(len(slots) - queries, 0, starts)
        window = Window(after=0) if inputs.window.after == 0 else Window()
        mask = dense_mask.additive(torch.from_numpy(kept), query, len(slots))
        return positions.with_padding(real), window, mask

    def evict(self, inputs: AttentionInputs, sparsity: Sparsity, memo: dict[Any, Any]) -> None:
        """Layers that share their keys each call this, and what any of them needs is kept."""
        slot = inputs.positions.q_slot if self._may_roll_back else self.length
        topic = "wanted", sparsity, self._slots.tobytes()
        if topic not in memo:
            wanted = _wanted(inputs, sparsity, self._slots, slot).any(0)
            if sparsity.dense_tail or not sparsity.has_pattern:  # only padding could lie between
                wanted = np.maximum.accumulate(wanted)
            memo[topic] = wanted, _mark(inputs, sparsity, slot)
        wanted, mark = memo[topic]
        if self._is_complete:
            self._will_serve[hash((sparsity, inputs.window))] = mark
        self._wanted |= wanted
        self._keep(self._wanted, self._will_serve)


def _positions(inputs: AttentionInputs, sparsity: Sparsity, slots: np.ndarray) -> np.ndarray:
    """int64 `[B or 1, slots]`: the position of the next real token from each slot on."""
    real, positions = inputs.operands.key_mask, inputs.positions
    if real is None or sparsity.is_dense():  # a model's own window counts slots
        starts = np.zeros(1, np.int64) if positions.starts is None else positions.starts.cpu()
        return np.maximum(slots - np.asarray(starts)[:, None], 0)
    counts = functional.pad(real.cumsum(1), (1, 0))[:, slots - positions.k_slot]
    return (positions.first_key(real)[:, None] + counts).cpu().numpy()


def _mark(inputs: AttentionInputs, sparsity: Sparsity, slot: int) -> tuple[int, bytes]:
    return slot, _positions(inputs, sparsity, np.array([slot])).tobytes()


def _wanted(
    inputs: AttentionInputs, sparsity: Sparsity, slots: np.ndarray, q_slot: int
) -> np.ndarray:
    """Bool `[B or 1, slots]`: the keys that a query from `q_slot` on may need."""
    patterns, real = _widest(inputs, sparsity), inputs.operands.key_mask
    width = 1 if sparsity.select is None else sparsity.select.block[1]
    positions, found = _positions(inputs, sparsity, np.append(slots, q_slot)), {}
    for row in {row.tobytes(): row for row in positions}.values():
        wanted = columns_in_use(patterns, int(row[-1]), row[:-1])
        if sparsity.select is not None:  # a block's score depends on all its keys
            blocks = row // width
            wanted = np.isin(blocks[:-1], blocks[:-1][wanted]) | (blocks[:-1] >= blocks[-1])
        found[row.tobytes()] = wanted
    wanted = np.array([found[row.tobytes()] for row in positions])
    return wanted if real is None else wanted & real[:, slots].cpu().numpy()


def _widest(inputs: AttentionInputs, sparsity: Sparsity) -> list[Pattern]:
    """The patterns of the queries that attend to most."""
    return inputs.window.limit((DENSE if sparsity.dense_tail else sparsity).patterns)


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
