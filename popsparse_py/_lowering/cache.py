"""Remembers the patterns that attention has lowered lately."""

from __future__ import annotations

import collections
import threading
from typing import Any, Hashable, Sequence

from .._checks import Pair
from .._index import BlockIndex, Geometry
from ..patterns import Pattern
from .search import lower

_MAX_ENTRIES = 64
_MAX_BYTES = 2**27  # the latest entry stays whatever its size, as the next layer will want it

_entries: collections.OrderedDict[Hashable, BlockIndex] = collections.OrderedDict()
_lock = threading.Lock()


def _lower(patterns: Sequence[Pattern], shape: Pair, block: Pair, offset: Pair) -> BlockIndex:
    return lower(patterns, Geometry(shape, block, len(patterns), len(patterns) > 1), offset)


def lower_cached(patterns: Sequence[Pattern], shape: Pair, block: Pair, offset: Pair) -> BlockIndex:
    key: Any = shape, block, offset
    for pattern in patterns:
        if pattern._calls_function:  # it may answer differently next time
            return _lower(patterns, shape, block, offset)
        key += (pattern._spec,)
    with _lock:
        index = _entries.get(key)
        if index is not None:
            _entries.move_to_end(key)
            return index
    index = _lower(patterns, shape, block, offset)
    with _lock:
        _entries[key] = index
        size = sum([entry.nbytes for entry in _entries.values()])
        while len(_entries) > _MAX_ENTRIES or (size > _MAX_BYTES and len(_entries) > 1):
            size -= _entries.popitem(last=False)[1].nbytes
    return index
