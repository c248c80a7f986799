"""Validates the saved tensors of a layer, float or int8, before any of them is loaded."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import modules
from .._layout.arithmetic import Pair
from ..layout import Layout
from . import _int8, _layout_buffer


def parts_of_weight(layer: nn.Module) -> dict[str, Tensor]:
    """`weight` or, under a mask or a parametrization, the tensors that it is computed from."""
    stored = [*layer.named_parameters(), *layer.named_buffers()]
    own = ("weight", "parametrizations.weight.")
    return {name: tensor for name, tensor in stored if name.startswith(own)}


def plan_load(
    load: modules.Load,
    parts: Mapping[str, Tensor],
    own: Layout | None,
    last: Layout,
    is_int8: bool,
    source: Any,
) -> tuple[Layout, dict[str, Tensor] | None]:
    """Validates a load. Returns the layout after it and, if that is new, values for `parts`.

    `own` is None for a layer in error, which a load repairs. `last` is its last valid layout.
    `source` is the `WeightMemory` of the saved weight, if a living layer has that.
    """
    saved, prefix, old = load.state_dict, load.prefix, own or last
    if prefix + "layout" not in saved:
        _int8.check_kind(saved, prefix, is_int8)
        weight: Any = saved.get(prefix + "weight")
        is_resized = _has_shape(weight) and weight.shape != (old.num_blocks, *old.block)
        if is_resized or (source is not None and source.layout != old):
            raise ValueError(
                f"{prefix}weight belongs to another layout, but {prefix}layout is missing. "
                + _int8.SHARDS_REMEDY
            )
        load.missing_keys.append(prefix + "layout")
        return old, None
    layout = saved_layout(saved, prefix, old.shape, is_int8)
    check_saved_values(saved, prefix, layout, is_int8)
    if layout == own:
        return layout, None
    shapes = saved_shapes(parts, old, saved, prefix, layout)
    values = {name: part.new_zeros(shapes[name]) for name, part in parts.items()}
    for name, part in {} if load.assigns else parts.items():
        check_copies(prefix + name, saved[prefix + name], part)
        values[name].copy_(saved[prefix + name].detach())
    return layout, values


def saved_layout(state_dict: Mapping[str, Any], prefix: str, shape: Pair, is_int8: bool) -> Layout:
    """The layout of one saved layer. Raises `ValueError` unless it fits `shape`."""
    try:
        layout = _int8.decode(state_dict[prefix + "layout"], is_int8)
        _layout_buffer.require_fit(layout, shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {prefix}layout: {error}") from None
    return layout


def check_saved_values(
    state_dict: Mapping[str, Any], prefix: str, layout: Layout, is_int8: bool
) -> None:
    """Checks that the other tensors of one saved layer fit its layout."""
    _int8.check_kind(state_dict, prefix, is_int8)
    shapes = {"weight": (layout.num_blocks, *layout.block), "bias": layout.shape[:1]}
    if is_int8:
        shapes["scale"] = layout.shape[:1]
    for name, wanted in shapes.items():
        if prefix + name in state_dict:
            check_saved(prefix + name, state_dict[prefix + name], wanted)
    if is_int8:
        _int8.check_values(state_dict, prefix, layout)


def saved_shapes(
    parts: Mapping[str, Tensor],
    own: Layout,
    state_dict: Mapping[str, Any],
    prefix: str,
    layout: Layout,
) -> dict[str, tuple[int, ...]]:
    """The shapes that `parts`, now on `own`, take on a saved `layout`. All must have been saved."""
    shapes = {}
    for name, tensor in parts.items():
        if prefix + name not in state_dict:
            raise ValueError(
                f"{prefix}layout is a new layout, but {prefix}{name} is missing. "
                + _int8.SHARDS_REMEDY
            )
        saved = state_dict[prefix + name]
        holds_blocks = tensor.shape == (own.num_blocks, *own.block) or not _has_shape(saved)
        shapes[name] = (layout.num_blocks, *layout.block) if holds_blocks else tuple(saved.shape)
        check_saved(prefix + name, saved, shapes[name])
    return shapes


def _has_shape(saved: Any) -> bool:
    return isinstance(saved, Tensor) and not saved.is_nested and not is_lazy(saved)


def check_saved(key: str, saved: Any, shape: tuple[int, ...]) -> None:
    found = tuple(saved.shape) if _has_shape(saved) else type(saved).__name__
    if found != shape:
        raise ValueError(f"cannot load {key}: it must be a tensor of shape {shape}, got {found}")


@torch.no_grad()
def check_copies(key: str, saved: Tensor, own: Tensor) -> None:
    """Tries the copy, since `copy_` refuses many kinds of tensor."""
    if own.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"cannot load {key} outside inference_mode, in which the model was made")
    try:
        is_dense = own.layout is torch.strided and not own.is_quantized
        (own.new_empty(saved.shape) if is_dense else own.clone()).copy_(saved)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"cannot load {key}: {str(error).splitlines()[0]}") from None
