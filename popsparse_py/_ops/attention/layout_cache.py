"""Lowers attention's patterns to layouts, and keeps the latest in an LRU cache."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import os
import threading
from typing import Any, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from ... import _backends
from ..._compat import handles, tracing
from ..._compat.custom_op import custom_op
from ..._layout import bitmask, limits, lowering
from ..._layout.arithmetic import Pair
from ..._layout.index import BlockIndex, Geometry
from ...layout import Layout
from . import pattern_args
from .offsets import FROM_ZERO, Offsets
from .pattern_args import PatternText

_SELECTION_BLOCK = 256
_ONE_FULL_BLOCK: Any = [np.array(x, np.int32) for x in ([0, 1], [0], [bitmask.FULL])]
_MAX_ENTRIES = 64
_MAX_BYTES = 2**27  # the latest entry stays whatever its size, as the next layer will want it

_entries: collections.OrderedDict[Hashable, Layout] = collections.OrderedDict()
_bytes = 0  # of those entries
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def lower(mask: Any, q: Tensor, k: Tensor, starts: Offsets, backend: str, selects: bool) -> Layout:
    """Patterns as a layout for `q` and `k`: a group for each, at each batch element's offsets."""
    if isinstance(mask, Layout):
        return mask
    if tracing.is_compiling():
        text = pattern_args.write(mask)
        handle = _lower_operator(q.detach(), k.detach(), *text, *starts, backend, selects)
        return Layout._in_graph(handle)
    specs, names, calls_function = [], set(), False
    for pattern in mask:
        specs.append(pattern._spec)
        names.add(pattern._spec.name)
        calls_function = calls_function or len(pattern._functions) > 0
    queries, keys = shape = int(q.shape[2]), int(k.shape[2])
    # Offsets on a device are read only if the blocks depend on them.
    offsets = (FROM_ZERO if names == {"full"} else starts).pairs()
    if not selects or backend == "ipu":  # whose fused op masks the layout's blocks by a selection
        block = _backends.load(backend).pattern_block(q, k)
    elif queries == 1 and _keeps_all_keys(names, keys, offsets):
        return whole_row(keys)  # lowering that would cost as much as a top-k step
    else:  # its blocks are only looked up, so the fewer the better
        block = max(1, min(queries, _SELECTION_BLOCK)), max(1, min(keys, _SELECTION_BLOCK))
    # A function may answer differently next time.
    key = None if calls_function else (shape, block, offsets, *specs)
    with _lock:
        layout = _entries.get(key)
        if layout is not None:
            _entries.move_to_end(key)
            return layout
    groups = len(specs) * len(offsets)
    layout = Layout(lowering.lower(specs, Geometry(shape, block, groups, groups > 1), offsets))
    if key is not None:
        _remember(key, layout)
    return layout


def _keeps_all_keys(names: set[str], keys: int, offsets: Sequence[Pair]) -> bool:
    """Whether the first query attends to all keys, and they fit in one block."""
    if not (names <= {"full", "causal"} and 0 < keys <= limits.MAX_BLOCK_ELEMENTS):
        return False
    return "causal" not in names or min(itertools.starmap(operator.sub, offsets)) >= keys - 1


@functools.lru_cache(64)
def whole_row(keys: int) -> Layout:
    """The layout of one query that attends to all keys."""
    no_tiles = np.zeros((0, bitmask.byte_count((1, keys))), np.uint8)
    offsets, cols, tile_ids = _ONE_FULL_BLOCK
    return Layout(BlockIndex(Geometry((1, keys), (1, keys)), offsets, cols, tile_ids, no_tiles))


def _remember(key: Hashable, layout: Layout) -> None:
    global _bytes
    with _lock:
        if _entries.setdefault(key, layout) is layout:
            _bytes += layout._index.nbytes
        while len(_entries) > _MAX_ENTRIES or (_bytes > _MAX_BYTES and len(_entries) > 1):
            _, oldest = _entries.popitem(last=False)
            _bytes -= oldest._index.nbytes


@custom_op(lambda *_: torch.empty(1, dtype=torch.int64, device="cpu"))
def _lower_operator(
    q: Tensor, k: Tensor, text: PatternText, starts: Offsets, backend: str, selects: bool
) -> Tensor:
    """A custom op of its own, so that the backward pass gets the forward pass's layout."""
    return handles.make(lower(pattern_args.read(text), q, k, starts, backend, selects)._index)
