"""The layouts to which attention lowers its patterns, of which the latest are remembered."""

from __future__ import annotations

import collections
import os
import threading
from typing import Hashable, Sequence

import torch
from torch import Tensor

from .. import _backends
from .._index import lowering
from .._index.index import Geometry
from .._torch import handles, tracing
from .._torch.library import operator
from ..layout import Layout
from ..patterns import Pattern
from . import pattern_text
from .pattern_text import PatternText
from .positions import Positions

_MAX_ENTRIES = 64
_MAX_BYTES = 2**27  # the latest entry stays whatever its size, as the next layer will want it

_entries: collections.OrderedDict[Hashable, Layout] = collections.OrderedDict()
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def lower(
    patterns: Sequence[Pattern] | PatternText,
    q: Tensor,
    k: Tensor,
    positions: Positions,
    backend: str,
) -> Layout:
    """For attention from `q` to `k`: one group for each pattern, at each sample's position."""
    if isinstance(patterns, PatternText):
        specs, calls_function = pattern_text.read(patterns), len(patterns.functions) > 0
    elif tracing.is_compiling():
        text = pattern_text.write(patterns)
        numbers = [0 if isinstance(x, Tensor) else x for x in positions]
        tensors = [x if isinstance(x, Tensor) else None for x in positions]
        handle = _lower_operator(q.detach(), k.detach(), *text, *numbers, *tensors, backend)
        return Layout._in_graph(handle)
    else:
        specs, calls_function = [], False
        for pattern in patterns:
            specs.append(pattern._spec)
            calls_function = calls_function or len(pattern._functions) > 0
    shape, block = (int(q.shape[2]), int(k.shape[2])), _backends.load(backend).pattern_block(q, k)
    offsets = positions.offsets()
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


def _remember(key: Hashable, layout: Layout) -> None:
    with _lock:
        _entries[key] = layout
        size = sum([entry._index.nbytes for entry in _entries.values()])
        while len(_entries) > _MAX_ENTRIES or (size > _MAX_BYTES and len(_entries) > 1):
            _, oldest = _entries.popitem(last=False)
            size -= oldest._index.nbytes


@operator(lambda *_: torch.empty(1, dtype=torch.int64, device="cpu"))
def _lower_operator(
    q: Tensor,
    k: Tensor,
    form: str,
    numbers: list[int],
    functions: list[Tensor],
    q_offset: int,
    k_offset: int,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    backend: str,
) -> Tensor:
    """An operator of its own, so that backward gets the very layout that forward had."""
    text = PatternText(form, numbers, functions)
    positions = Positions(
        q_offset if q_offsets is None else q_offsets, k_offset if k_offsets is None else k_offsets
    )
    return handles.make(lower(text, q, k, positions, backend)._index)
