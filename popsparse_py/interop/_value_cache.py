"""An LRU cache of layouts, keyed by the contents of the tensors from which they were lowered.

A tensor's version counter would be quicker to compare. But it misses writes through `.data` or
NumPy, and a tensor from inference mode has none.
"""

from __future__ import annotations

import os
import threading
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from .._compat import tracing
from .._utils import checks
from ..layout import Layout

_MAX_ENTRIES = 32
_MAX_BYTES = 2**27  # the latest entry stays whatever its size, as the next layer will want it


class _Entry(NamedTuple):
    key: Any
    layout: Layout
    nbytes: int


_entries: list[_Entry] = []  # the latest first
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def readable(what: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Their values, to read under `disable_tracing_modes`."""
    found: list[Any] = [tracing.values_of(x) for x in tensors]
    if any(values is None or values.dim() != x.dim() for values, x in zip(found, tensors)):
        raise ValueError(
            f"{what} decide which blocks are stored, so they cannot be exported, traced or mapped "
            "over: use torch.compile, or call popsparse_py.attention with a Layout"
        )
    return found


def lowered(settings: Any, tensors: Sequence[Tensor], lower: Callable[[], Layout]) -> Layout:
    """Returns `lower()`, which must depend on nothing but `settings` and what `tensors` hold."""
    contents = [_bytes_of(x) for x in tensors]
    key = settings, [(x.shape, x.stride(), x.dtype) for x in tensors], contents
    with _lock:
        for n, entry in enumerate(_entries):
            if entry.key == key:
                _entries.insert(0, _entries.pop(n))
                return entry.layout
    layout = lower()
    with _lock:
        _entries.insert(0, _Entry(key, layout, layout._index.nbytes + sum(map(len, contents))))
        del _entries[_MAX_ENTRIES:]
        while len(_entries) > 1 and sum(entry.nbytes for entry in _entries) > _MAX_BYTES:
            _entries.pop()
    return layout


def _bytes_of(x: Tensor) -> bytes:
    x = checks.without_repeats(x.detach()).cpu().resolve_conj().resolve_neg()
    as_integers = x.dtype is torch.bfloat16 or (x.is_floating_point() and x.element_size() == 1)
    return (x.view(_SAME_SIZE[x.element_size()]) if as_integers else x).numpy().tobytes()


_SAME_SIZE = {1: torch.uint8, 2: torch.int16}  # for the floats that NumPy lacks
