"""What converting, pruning and loading do to linear layers, dense or block-sparse."""

from __future__ import annotations

import weakref
from typing import Any, Mapping

import torch
from torch import Tensor, distributed, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from .._compat import modules
from .._layout.arithmetic import Pair
from .._ops import weight_memory
from .._utils import checks
from ..layout import Layout
from . import _int8, _layout_buffer, _weights

_wrapper_of: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Any]] = weakref.WeakKeyDictionary()


def copy_of(parameter: Tensor | None) -> nn.Parameter | None:
    if parameter is None:
        return None
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)


def lasting_bias(layer: Any) -> nn.Parameter | None:
    """For the layer that replaces this one: the same parameter, which other modules may share."""
    bias = layer.bias
    if bias is None or isinstance(bias, nn.Parameter):
        return bias
    return nn.Parameter(bias.detach(), trains(layer, "bias"))  # it was masked, and so computed


def current_weight(layer: Any) -> Tensor:
    """Under a mask of `torch.nn.utils.prune`, `weight` is only as new as the last forward pass."""
    for hook in modules.pre_forward_hooks(layer):
        if isinstance(hook, prune.BasePruningMethod):
            hook(layer, None)
    return layer.weight


def parts_of_weight(layer: nn.Module) -> dict[str, Tensor]:
    """`weight` or, under a mask or a parametrization, the tensors that it is computed from."""
    stored = [*layer.named_parameters(), *layer.named_buffers()]
    own = ("weight", "parametrizations.weight.")
    return {name: tensor for name, tensor in stored if name.startswith(own)}


def trains(layer: nn.Module, name: str) -> bool:
    """Under a pruning mask the tensor is computed, and a parameter of a longer name trains."""
    return any(p.requires_grad for full_name, p in layer.named_parameters() if name in full_name)


def choose_layout(
    name: str, matrix: Tensor, block: Pair, density: float | None, exact: bool
) -> Layout:
    """The blocks of `matrix`, `[out, in]`, that a sparse layer should keep."""
    if isinstance(matrix, nn.UninitializedParameter) or matrix.is_meta:
        raise ValueError(f"the weight of {name} must hold values, but it is lazy or on 'meta'")
    checks.floating(f"the weight of {name}", matrix)
    kept = _weights.kept_elements(matrix.detach(), block, density)
    return Layout.from_dense_mask(kept & (matrix != 0) if exact else kept, block)


def note_wrapper(layer: nn.Module, wrapper: nn.Module) -> None:
    _wrapper_of[layer] = weakref.ref(wrapper)


def sum_over_ranks(layer: nn.Module, tensor: Tensor) -> None:
    """In place, over the ranks that share `layer`, if DistributedDataParallel wraps it."""
    wrapper = _wrapper_of[layer]() if layer in _wrapper_of else None
    if wrapper is not None:
        distributed.all_reduce(tensor, group=wrapper.process_group)


def plan_load(
    load: modules.Load, parts: Mapping[str, Tensor], own: Layout | None, last: Layout, is_int8: bool
) -> tuple[Layout, dict[str, Tensor] | None]:
    """Validates a load. Returns the layout after it and, if that is new, values for `parts`.

    `own` is None for a layer in error, which a load repairs. `last` is its last valid layout.
    """
    saved, prefix, old = load.state_dict, load.prefix, own or last
    if prefix + "layout" not in saved:
        check_saved_kind(saved, prefix, is_int8)
        shape = (old.num_blocks, *old.block)
        if _has_shape(saved.get(prefix + "weight")) and saved[prefix + "weight"].shape != shape:
            raise ValueError(
                f"size mismatch for {prefix}weight: it belongs to another layout, but "
                f"{prefix}layout is missing. {_int8.SHARDS_REMEDY}"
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
    source = weight_memory.find(state_dict.get(prefix + "weight"))
    if source is not None:
        source.catch_up()  # the saved layout may be the buffer of that weight's layer
    try:
        layout = Layout.from_tensor(_int8.without_tag(state_dict[prefix + "layout"], is_int8))
        _layout_buffer.require_fit(layout, shape)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {prefix}layout: {error}") from None
    return layout


def check_saved_kind(state_dict: Mapping[str, Any], prefix: str, is_int8: bool) -> None:
    """What holds for a saved layer even if its layout is missing."""
    (_int8.check_complete if is_int8 else _int8.check_float_weight)(state_dict, prefix)


def check_saved_values(
    state_dict: Mapping[str, Any], prefix: str, layout: Layout, is_int8: bool
) -> None:
    """That the other tensors of one saved layer go with its layout."""
    check_saved_kind(state_dict, prefix, is_int8)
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
    """The shapes of `parts`, now on `own`, once on a saved `layout`. That needs them all saved."""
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
    """By trying it, since torch has many kinds of tensor that `copy_` refuses."""
    if own.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"cannot load {key} outside inference_mode, in which the model was made")
    try:
        is_dense = own.layout is torch.strided and not own.is_quantized
        (own.new_empty(saved.shape) if is_dense else own.clone()).copy_(saved)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"cannot load {key}: {str(error).splitlines()[0]}") from None
