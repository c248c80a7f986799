"""Supports weight averages (EMA, SWA): copies of a layer that are updated in place from it.

Such an update can do two things that torch does not report. After the original's layout has
changed, it mixes blocks from different places. And if it treats integers as floats, it rounds the
serialized layout: `0.9 * 7 + 0.1 * 7` is just under 7, and is truncated to 6.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..layout import Layout
from ._layout_in_graph import sizes

_SNAPSHOT_BLOCKS = 4
_DRIFT = 2**-9  # relative error of a large integer, over many steps at a slow decay
_EXACT_BELOW = 2**16  # smaller integers are only ever truncated towards zero


class CopyTracker:
    """The part of `LayoutState` that links a copy of a layer to its original, until it is trained.

    While the original has another layout, the copy's weight must not be written. A few of its
    blocks are compared with a snapshot, since writes through `.data` leave no other trace.
    """

    layout: Layout

    def __init__(self) -> None:
        self.snapshot: Tensor | None = None  # empty once the weight has been mixed
        self._first_block = 0
        # Nearest first, for a copy of a copy. The value says whether its `state_dict` was taken.
        self.originals: weakref.WeakKeyDictionary[CopyTracker, bool] = weakref.WeakKeyDictionary()
        self._copies: weakref.WeakSet[Any] = weakref.WeakSet()

    def plain_weight(self) -> Any:
        raise NotImplementedError

    def link(self, original: CopyTracker) -> None:
        chain = {x: False for x in (original, *original.originals) if x is not self}
        self.originals = weakref.WeakKeyDictionary(chain)
        for each in chain:
            each._copies.add(self)

    def unlink(self) -> None:
        """The layer has values of its own from now on."""
        for original in list(self.originals):
            for each in (self, *self.copies()):
                each.originals.pop(original, None)
        self.snapshot = None

    def copies(self) -> list[Any]:
        return [x for x in self._copies if self in x.originals]

    def guard_copies(self, layout: Layout) -> None:
        """Call it before the layer takes a new layout."""
        for copy in self.copies():
            if copy.snapshot is None and copy.layout == self.layout:
                copy.guard(layout)
            elif copy.layout == layout and not copy.was_written():
                copy.snapshot = None

    def guard(self, other: Layout) -> None:
        """Snapshots blocks that lie elsewhere in `other`. Weights of unequal size cannot mix."""
        own, weight, self.snapshot = self.layout, self.plain_weight(), None
        if other == own or sizes(other) != sizes(own) or weight is None or weight.is_meta:
            return
        if weight.is_floating_point():
            moved = np.not_equal(own._index.coordinates(), other._index.coordinates()).any(0)
            self._first_block = int(moved.argmax()) if len(weight) == moved.size else 0
            self.snapshot = self._blocks_of(weight).clone()

    def accept_write(self) -> None:
        """Call it after a write that mixes nothing: a load or a move."""
        if self.snapshot is not None:
            others = (x.layout for x in self.originals if x.layout != self.layout)
            self.guard(next(others, self.layout))

    def was_written(self) -> bool:
        weight = None if self.snapshot is None else self.plain_weight()
        if weight is None or weight.is_meta:
            return False
        return not _equal(self._blocks_of(weight), self.snapshot)

    def accept_full_copy(self) -> bool:
        """Whether a write gave the copy its original's layout and values. Otherwise it is mixed."""
        alike = (x.plain_weight() for x in self.originals if x.layout == self.layout)
        is_equal = any(_equal(self.plain_weight(), weight) for weight in alike)
        self.snapshot = None if is_equal else torch.empty(0)
        return is_equal

    def _blocks_of(self, weight: Tensor) -> Tensor:
        return weight.detach()[self._first_block : self._first_block + _SNAPSHOT_BLOCKS]


def _equal(now: Any, before: Any) -> bool:
    """Allows for a cast or a move since `before`."""
    if now is None or before is None or before.is_meta or now.shape != before.shape:
        return False
    before = before.to(now)
    return torch.equal(now, before) or torch.allclose(now, before, 0, 0, equal_nan=True)


def may_be_rounded(serialized: bytes, found: bytes) -> bool:
    """Whether averaging a serialized layout with itself, in floats, can give `found`."""
    if len(serialized) != len(found):
        return False
    old, new = (np.frombuffer(x, np.int32).astype(np.int64) for x in (serialized, found))
    close = np.abs(new - old) <= 1 + np.abs(old) * _DRIFT
    close &= (np.abs(new) <= np.abs(old)) | (np.abs(old) >= _EXACT_BELOW)
    may_overflow = old >= 2**31 * (1 - _DRIFT)
    order = np.argsort(old)
    equal_stay_equal = not np.diff(new[order])[np.diff(old[order]) == 0].any()
    return bool((close | may_overflow).all()) and equal_stay_equal
