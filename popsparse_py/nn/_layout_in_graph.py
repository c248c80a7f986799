"""How a layer's layout enters a compiled or an exported graph. `state` is its `LayoutState`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._compat import handles, tracing
from .._compat.custom_op import custom_op
from .._ops import dispatch
from .._ops.export import keep_kernels
from ..layout import Layout
from . import _int8


def for_compiler(state: Any, buffer: Tensor, for_product: bool) -> Layout:
    """Stands for what `state.current` will give when the graph runs."""
    if not dispatch.custom_ops_unavailable():
        if for_product and not torch.is_grad_enabled() and buffer is state.buffer:
            # With no backward pass to hand it to, the product's own operator can look it up.
            return Layout._in_graph(state._handle, state.layout)
        handle = _layer_layout_operator(buffer, state._handle, list(sizes(state.layout)))
        return Layout._in_graph(handle, state.layout)
    if not tracing.is_exporting():
        return tracing.uncompiled(state.current)(buffer, for_product)
    if for_product:
        return Layout._in_graph(None, state.layout, _token=state._token, _buffer=buffer)
    layout = Layout._in_graph(None, state.layout, _token=state._token)
    dispatch.call_outside_dynamo(_require_in_graph, buffer, layout, state._is_int8)
    return layout


def for_tracer(layout: Layout, buffer: Tensor, is_int8: bool, for_product: bool) -> Layout:
    """A stored operator reads the buffer itself. For torch's ops, the layout becomes constants."""
    if for_product and keep_kernels.is_on():
        return Layout._in_graph(layout._handle, layout, _buffer=buffer)
    _require_in_graph(buffer, layout, is_int8)
    return layout


def sizes(layout: Layout) -> tuple[int, ...]:
    return (*layout.shape, layout.num_blocks, *layout.block, int(layout.grouped))


def _require_in_graph(buffer: Tensor, layout: Layout, is_int8: bool) -> Tensor:
    """Adds a check to a traced program, since a state with another layout can be loaded into it."""
    if not buffer.is_meta:
        words = torch.from_numpy(_int8.encode(layout, is_int8)).to(buffer.device)
        same = (buffer == words).all() if buffer.shape == words.shape else words.new_zeros(())
        tracing.assert_in_graph(same, "this program was exported with another layout")
    return buffer


@custom_op(lambda buffer, state, compiled_for: torch.empty_like(state))
def _layer_layout_operator(buffer: Tensor, state: Tensor, compiled_for: list[int]) -> Tensor:
    """A handle of the layout, which must have the sizes that the graph was compiled for."""
    owner = handles.resolve(state)
    layout = owner.current(buffer)
    if list(sizes(layout)) != compiled_for:
        raise ValueError(f"a compiled layer takes only layouts of its own sizes, got {layout}")
    return handles.make(owner._checked_index if layout is owner.layout else layout._index)
