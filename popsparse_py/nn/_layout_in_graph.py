"""Passes a layer's layout into a compiled or exported graph. `state` is its `LayoutState`."""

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
    """A placeholder for what `state.current` returns when the graph runs."""
    if not dispatch.custom_ops_unavailable():
        if for_product and not torch.is_grad_enabled() and buffer is state.buffer:
            # With no backward pass to hand it to, the product's custom op can look it up.
            return Layout._in_graph(state._handle, state.layout)
        handle = _layer_layout_operator(buffer, state._handle, _compiled_for(state.layout))
        return Layout._in_graph(handle, state.layout)
    if not tracing.is_exporting():
        return tracing.uncompiled(state.current)(buffer, for_product)
    if for_product:
        return Layout._in_graph(None, state.layout, _token=state._token, _buffer=buffer)
    layout = Layout._in_graph(None, state.layout, _token=state._token)
    dispatch.call_outside_dynamo(_require_in_graph, buffer, layout, state._is_int8)
    return layout


def for_tracer(layout: Layout, buffer: Tensor, is_int8: bool, for_product: bool) -> Layout:
    """Under `keep_kernels` the custom op reads the buffer. Otherwise the layout is a constant."""
    if for_product and keep_kernels.is_on():
        return Layout._in_graph(layout._handle, layout, _buffer=buffer)
    _require_in_graph(buffer, layout, is_int8)
    return layout


def sizes(layout: Layout) -> tuple[int, ...]:
    return (*layout.shape, layout.num_blocks, *layout.block, int(layout.grouped))


def _compiled_for(layout: Layout) -> list[int]:
    return [*sizes(layout), layout._rotation]


def _require_in_graph(buffer: Tensor, layout: Layout, is_int8: bool) -> Tensor:
    """Adds a check to a traced program, since a state with another layout can be loaded into it."""
    if not buffer.is_meta:
        traced = torch.from_numpy(_int8.encode(layout, is_int8)).to(buffer.device)
        same = (buffer == traced).all() if buffer.shape == traced.shape else traced.new_zeros(())
        tracing.assert_in_graph(same, "this program was exported with another layout")
    return buffer


@custom_op(lambda buffer, state, compiled_for: torch.empty_like(state))
def _layer_layout_operator(buffer: Tensor, state: Tensor, compiled_for: list[int]) -> Tensor:
    """A handle of the layout, which must have the sizes that the graph was compiled for."""
    owner = handles.resolve(state)
    if buffer is owner.buffer:
        owner()
    # Only the graph has the weight that goes with another buffer, as in `functional_call`.
    layout = owner.layout if buffer is owner.buffer else owner.reconcile(buffer, traced=True)
    if _compiled_for(layout) != compiled_for:
        raise ValueError(f"a compiled layer takes only layouts of its own sizes, got {layout}")
    return handles.make(owner._checked_index if layout is owner.layout else layout._index)
