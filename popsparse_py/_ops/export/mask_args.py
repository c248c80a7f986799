"""Writes layouts and patterns as arguments of the `*_v1` ops, and reads and validates them."""

from __future__ import annotations

import functools
import json
import operator
import weakref
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ... import patterns
from ..._compat import tracing
from ..._layout import int8_form, serialization
from ..._layout.index import BlockIndex
from ..._layout.lowering import Spec
from ...layout import Layout
from ...patterns import Pattern

_JOINS = {"&": operator.and_, "|": operator.or_}
_MAKERS = set(patterns.__all__) - {"Pattern", "from_function"}

# Keyed by the address of the serialized layout, for as long as its storage lives.
_layouts: dict[int, tuple[bytes, Layout]] = {}


def write_layout(layout: Layout) -> Tensor:
    """Returns a layer's own buffer, or a constant that all uses of the layout share."""
    return layout._index.derived(_constant, _constant) if layout._buffer is None else layout._buffer


def _constant(index: BlockIndex) -> Tensor:
    with tracing.disable_tracing_modes():  # or the program would copy the tensor at each run
        return torch.from_numpy((int8_form if index.rotation > 1 else serialization).encode(index))


def read_layout(tensor: Tensor) -> Layout:
    """Decodes once, but compares at every call, since `load_state_dict` writes in place."""
    if tensor.dtype is not torch.int32 or tensor.dim() != 1:
        raise ValueError(
            "the layout is corrupt: it must be a one-dimensional int32 tensor, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
        )
    memory, address = tensor.cpu().contiguous().numpy().data, tensor.data_ptr()
    known = _layouts.get(address)
    if known is not None and len(known[0]) == memory.nbytes and known[0].startswith(memory):
        return known[1]
    found = memory.tobytes()
    array = np.frombuffer(found, np.int32)
    layout = Layout(int8_form.decode(array))
    if known is None:
        weakref.finalize(tensor.untyped_storage(), _layouts.pop, address, None)
    _layouts[address] = found, layout
    return layout


def write_patterns(specs: Sequence[Spec]) -> str:
    """Returns JSON: for each pattern, a list of its name and then its arguments and its parts."""

    def listed(spec: Spec) -> list[Any]:
        return [spec.name, *spec.arguments, *map(listed, spec.parts)]

    return json.dumps(list(map(listed, specs)), default=int)  # `int` specializes a SymInt


@functools.lru_cache(256)
def read_patterns(text: str) -> Pattern | tuple[Pattern, ...]:
    """Returns one pattern for all heads, or a tuple with one for each."""
    try:
        found = tuple(_pattern(*listed) for listed in json.loads(text))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the program's patterns are corrupt: {error}") from None
    return found[0] if len(found) == 1 else found


def _pattern(name: str, *rest: Any) -> Pattern:
    """Rebuilds a pattern through the public functions, which check its arguments."""
    if name == "~":
        (part,) = rest
        return ~_pattern(*part)
    if name == "shifted":
        n, part = rest
        return _pattern(*part).shifted(n)
    if name in _JOINS:
        return functools.reduce(_JOINS[name], [_pattern(*part) for part in rest])
    if name not in _MAKERS:
        raise ValueError(f"unknown pattern {name!r}, which may need a later release")
    return getattr(patterns, name)(*rest)
