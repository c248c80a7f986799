"""Validates the saved tensors of a layer, float or int8, before any of them is loaded."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._layout.arithmetic import Pair
from .._ops import weight_memory
from ..layout import Layout
from . import _int8, _layout_buffer


def check_without_layout(
    state_dict: Mapping[str, Any], prefix: str, own: Layout, is_int8: bool
) -> None:
    """Checks that a weight that was saved with no layout may lie on the layer's `own`."""
    _int8.check_kind(state_dict, prefix, is_int8)
    weight: Any = state_dict.get(prefix + "weight")
    memory = weight_memory.find(weight)
    is_resized = _has_shape(weight) and weight.shape != (own.num_blocks, *own.block)
    if is_resized or (memory is not None and memory.layout != own):
        raise ValueError(
            f"{prefix}weight belongs to another layout, but {prefix}layout is missing. "
            + _int8.SHARDS_REMEDY
        )


def saved_layout(state_dict: Mapping[str, Any], prefix: str, shape: Pair, is_int8: bool) -> Layout:
    """The layout of one saved layer. Raises unless it fits `shape` and the other saved tensors."""
    try:
        layout = _int8.decode(state_dict[prefix + "layout"], is_int8)
        _layout_buffer.require_fit(layout, shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {prefix}layout: {error}") from None
    _int8.check_kind(state_dict, prefix, is_int8)
    shapes = {"weight": (layout.num_blocks, *layout.block), "bias": layout.shape[:1]}
    if is_int8:
        shapes["scale"] = layout.shape[:1]
    for name, wanted in shapes.items():
        if prefix + name in state_dict:
            check_saved(prefix + name, state_dict[prefix + name], wanted)
    if is_int8:
        _int8.check_values(state_dict, prefix, layout)
    return layout


def placeholders(
    parts: Mapping[str, Tensor], own: Layout, saved: Mapping[str, Any], prefix: str, new: Layout
) -> dict[str, Tensor]:
    """Expanded zeros, in the shapes that `parts` take on a `new` layout. All must be saved."""
    zeros = {}
    for name, part in parts.items():
        if prefix + name not in saved:
            raise ValueError(
                f"{prefix}layout is a new layout, but {prefix}{name} is missing. "
                + _int8.SHARDS_REMEDY
            )
        value = saved[prefix + name]
        holds_blocks = part.shape == (own.num_blocks, *own.block) or not _has_shape(value)
        shape = (new.num_blocks, *new.block) if holds_blocks else tuple(value.shape)
        check_saved(prefix + name, value, shape)
        zeros[name] = part.new_zeros(()).expand(shape)
    return zeros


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
