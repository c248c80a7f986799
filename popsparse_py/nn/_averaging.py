"""Supports weight averages (EMA, SWA): copies of a layer that are updated in place from it.

Such an update can do two things that torch does not report. After the original's layout has
changed, it mixes blocks from different places. And if it treats integers as floats, it rounds the
serialized layout: `0.9 * 7 + 0.1 * 7` is just under 7, and is truncated to 6.
"""

from __future__ import annotations

import weakref
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ..layout import Layout
from ._layout_in_graph import sizes

_SAMPLED_BLOCKS = 4
_DRIFT = 2**-9  # relative error of a large word, over many steps at a slow decay
_EXACT_BELOW = 2**16  # smaller words are only ever truncated towards zero


class CopyWatch:
    """Links a copy of a layer to its original, until the copy is trained.

    While the original has another layout, the copy's weight must not be written. It is compared
    with a sample, since writes through `.data` leave no other trace.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.weight: Callable[[], Any] = lambda: None
        self.sample: Tensor | None = None  # empty once the weight has been mixed
        self.saves = 0  # calls of `state_dict`
        self.original: Callable[[], CopyWatch | None] = lambda: None
        self.copies: weakref.WeakSet[Any] = weakref.WeakSet()  # the `LayoutState` of each
        self._saves_of_original = self._first_block = 0

    def link(self, original: CopyWatch, state: Any) -> None:
        """Makes this watch, which is that of `state`, a copy of `original`."""
        self.original, self._saves_of_original = weakref.ref(original), original.saves
        original.copies.add(state)

    def unlink(self) -> None:
        self.original, self.sample = lambda: None, None

    def linked_copies(self) -> list[Any]:
        return [state for state in self.copies if state.copy_watch.original() is self]

    def change(self, layout: Layout) -> None:
        """The layer takes a new layout."""
        for copy in [state.copy_watch for state in self.linked_copies()]:
            if copy.sample is None and copy.layout == self.layout:
                copy.guard(layout)
            elif copy.layout == layout and not copy.was_written():
                copy.sample = None
        self.sample, self.layout = None, layout

    def guard(self, other: Layout) -> None:
        """Samples blocks that lie elsewhere in `other`. Weights of unequal size cannot be mixed."""
        own, weight, self.sample = self.layout, self.weight(), None
        if other == own or sizes(other) != sizes(own) or weight is None or weight.is_meta:
            return
        if weight.is_floating_point():
            moved = np.not_equal(own._index.coordinates(), other._index.coordinates()).any(0)
            self._first_block = int(moved.argmax()) if len(weight) == len(moved) else 0
            self.sample = self._blocks_of(weight).clone()

    def accept_write(self) -> None:
        """After a write that mixes nothing: a load or a move."""
        original = self.original()
        if self.sample is not None:
            self.guard(self.layout if original is None else original.layout)

    def was_written(self) -> bool:
        weight = None if self.sample is None else self.weight()
        if weight is None or weight.is_meta:
            return False
        return not _equal(self._blocks_of(weight), self.sample)

    def accept_full_copy(self) -> bool:
        """Whether a write gave the copy its original's layout and values. If not, it stays bad."""
        original = self.original()
        same_layout = original is not None and original.layout == self.layout
        is_equal = _equal(self.weight(), original.weight() if original and same_layout else None)
        self.sample = None if is_equal else torch.empty(0)
        return is_equal

    def may_be_averaged(self, through_state_dict: bool) -> bool:
        """Whether there is an original with the same layout, which an average can have read."""
        original = self.original()
        if original is None or original.layout != self.layout:
            return False
        return original.saves > self._saves_of_original or not through_state_dict

    def _blocks_of(self, weight: Tensor) -> Tensor:
        return weight.detach()[self._first_block : self._first_block + _SAMPLED_BLOCKS]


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
