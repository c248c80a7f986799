"""Supports weight averages (EMA, SWA): copies of a layer that are updated in place from it.

Such an update can do two things that torch does not report. After the original's layout has
changed, it mixes blocks from different places. And if it treats integers as floats, it rounds the
serialized layout: `0.9 * 7 + 0.1 * 7` is just under 7, and is truncated to 6.
"""

from __future__ import annotations

import itertools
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

_clock = itertools.count(1)  # orders copies and calls of `state_dict`


class CopyWatch:
    """Links a copy of a layer to its original, until the copy is trained.

    While the original has another layout, the copy's weight must not be written. It is compared
    with a sample, since writes through `.data` leave no other trace.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.weight: Callable[[], Any] = lambda: None
        self.sample: Tensor | None = None  # empty once the weight has been mixed
        self.last_save = self._linked_at = self._first_block = 0
        self.originals: list[weakref.ref[CopyWatch]] = []  # nearest first, for a copy of a copy
        self.copies: weakref.WeakSet[Any] = weakref.WeakSet()  # the `LayoutState` of each

    def link(self, original: CopyWatch, state: Any) -> None:
        """Makes this watch, which is that of `state`, a copy of `original`."""
        chain = [x for x in (original, *original._living_originals()) if x is not self]
        self.originals, self._linked_at = list(map(weakref.ref, chain)), next(_clock)
        for each in chain:
            each.copies.add(state)

    def inherit(self, original: CopyWatch, state: Any) -> None:
        """`link`, for a new deep copy, which is as far behind as its original."""
        self.link(original, state)
        self.sample, self._first_block = original.sample, original._first_block

    def unlink(self) -> None:
        """The layer has values of its own from now on."""
        for copy in [state.copy_watch for state in self.linked_copies()]:
            copy.originals = [x for x in copy.originals if x not in self.originals]
        self.originals, self.sample = [], None

    def linked_copies(self) -> list[Any]:
        return [x for x in self.copies if self in x.copy_watch._living_originals()]

    def note_save(self) -> None:
        self.last_save = next(_clock)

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
        if self.sample is not None:
            others = (x.layout for x in self._living_originals() if x.layout != self.layout)
            self.guard(next(others, self.layout))

    def was_written(self) -> bool:
        weight = None if self.sample is None else self.weight()
        if weight is None or weight.is_meta:
            return False
        return not _equal(self._blocks_of(weight), self.sample)

    def accept_full_copy(self) -> bool:
        """Whether a write gave the copy its original's layout and values. If not, it stays bad."""
        alike = [x for x in self._living_originals() if x.layout == self.layout]
        is_equal = any(_equal(self.weight(), original.weight()) for original in alike)
        self.sample = None if is_equal else torch.empty(0)
        return is_equal

    def may_be_averaged(self, through_state_dict: bool) -> bool:
        """Whether there is an original with the same layout, which an average can have read."""
        return any(
            x.layout == self.layout and (x.last_save > self._linked_at or not through_state_dict)
            for x in self._living_originals()
        )

    def _living_originals(self) -> list[CopyWatch]:
        return [x for x in (reference() for reference in self.originals) if x is not None]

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
