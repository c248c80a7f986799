"""`load_sparse`: loads a sparse checkpoint, converting the model's layers to match it."""

from __future__ import annotations

from typing import Any, Mapping, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import modules
from ..layout import Layout
from ..nn import _checkpoint, _copying, _int8
from . import find_modules, hf_checkpoint, replace, tables
from .transformers4 import pipelining

# The entries of a layer's state that its replacement redefines. The others carry over.
_REDEFINED = {"weight", "bias", "layout", "scale", "absmax", "_extra_state", *replace.MASK_NAMES}


def load_sparse(model: replace.Model, state_dict: Mapping[str, Tensor]) -> replace.Model:
    """Loads a sparse model's `state_dict`, converting each layer that has a layout in it.

    Each such linear layer or 1 x 1 convolution becomes float or int8, as it was saved, and so does
    an embedding table that was int8. Its hooks, custom attributes, mode and `requires_grad` carry
    over. Tied weights stay tied unless their saved values differ. A converted layer has a new
    weight, so make the optimizer afterwards.

    Args:
        model: A dense or sparse model, not on `meta`. It keeps its dtype and device.
        state_dict: The saved tensors. One of each set of tied tensors is enough, and the keys may
            be those that transformers' `save_pretrained` writes.

    Returns:
        `model`.

    Raises:
        ValueError: If a layout, key or value is corrupt or does not fit, or a layer to convert has
            its own `forward` or a parametrization. The model is then unchanged.

    Examples:
        >>> model, fresh = (torch.nn.Sequential(torch.nn.Linear(64, 32)) for _ in range(2))
        >>> report = ps.sparsify(model, block=8, density=0.25)
        >>> ps.load_sparse(fresh, model.state_dict())[0].layout == model[0].layout
        True
    """
    find_modules.check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to tensors, got {type(state_dict).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have memory to load into, but it is on 'meta': see to_empty")
    replace.follow_upcast(model)
    expected: dict[str, Any] = model.state_dict(keep_vars=True)
    saved = with_tied_entries(hf_checkpoint.restore(model, state_dict, expected), expected)
    replacements, paths = {}, {}
    for layer, names in find_modules.names_of(model).items():
        prefixes = [name + "." if name else "" for name in names]
        found = saved_form(layer, prefixes, saved)
        if found is None:
            if not tables.was_saved_in_int8(layer, prefixes, saved) or tables.is_int8(layer):
                continue
            _require_plain(names[0], layer, "an int8 table", for_inference=True)
            replacements[layer] = tables.empty_like(layer)
        elif replace.is_sparse(layer) and replace.is_int8(layer) == found[1]:
            parts, own, layout = _copying.parts_of(layer), cast(Layout, layer.layout), found[0]
            for prefix in prefixes if layout != own else ():
                zeros = _checkpoint.placeholders(parts, own, saved, prefix, layout)
                expected.update({prefix + name: x for name, x in zeros.items()})
                expected[prefix + "layout"] = torch.from_numpy(_int8.encode(*found))
            continue
        else:
            replacements[layer] = _empty(names[0], layer, *found)
        paths[layer] = prefixes[0]
        for prefix in prefixes:
            for key in layer.state_dict():
                if key.partition(".")[0] in _REDEFINED:
                    del expected[prefix + key]
                else:  # earlier releases did not carry it over, so a checkpoint may lack it
                    saved.setdefault(prefix + key, expected[prefix + key])
            expected.update(replacements[layer].state_dict(prefix=prefix))
    _check_entries(saved, expected)
    _keep_ties(replacements, paths, saved)
    replace.replace(model, replacements)
    model.load_state_dict(saved)
    pipelining.prepare(model)
    return model


def with_tied_entries(state_dict: Mapping[str, Tensor], own: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `state_dict` that has each tensor under every key to which `own` ties it."""
    saved = modules.copy_of_state_dict(state_dict)
    stored = {id(value): key for key, value in own.items() if key in saved}
    for key, value in own.items():
        if id(value) in stored:
            source = stored[id(value)]
            saved.setdefault(key, saved[source])
            path, _, name = key.rpartition(".")
            scale = source[: -len("weight")] + "scale"
            # Tied int8 weights have tied scales, which a float model's state cannot show.
            if name == "weight" and scale in saved and _int8.has_tag(saved.get(f"{path}.layout")):
                saved.setdefault(f"{path}.scale", saved[scale])
    return saved


def saved_form(
    layer: Any, prefixes: list[str], saved: Mapping[str, Any]
) -> tuple[Layout, bool] | None:
    """The saved layout of a linear layer, if it has one, and whether its weight is int8."""
    prefixes = [prefix for prefix in prefixes if prefix + "layout" in saved]
    if not prefixes or not (replace.is_dense(layer) or replace.is_sparse(layer)):
        return None
    rows, cols = (layer.layout if replace.is_sparse(layer) else replace.matrix_of(layer)).shape
    is_int8 = _int8.has_tag(saved[prefixes[0] + "layout"])
    layouts = {_checkpoint.saved_layout(saved, x, (rows, cols), is_int8) for x in prefixes}
    if len(layouts) > 1:
        raise ValueError(f"{prefixes} are one shared layer, but their saved layouts differ")
    return layouts.pop(), is_int8


def _require_plain(name: str, layer: Any, kind: str, for_inference: bool) -> None:
    reason = replace.lost_behavior(layer, for_inference=for_inference)
    if reason is not None:
        raise ValueError(
            f"layer {name!r} was saved as {kind}, but cannot become one, since {reason}: put a "
            "plain layer in its place first"
        )


def _empty(name: str, layer: Any, layout: Layout, is_int8: bool) -> nn.Module:
    """An uninitialized replacement for `layer`, of the saved kind."""
    _require_plain(name, layer, f"a block-sparse {'int8' if is_int8 else 'float'} layer", is_int8)
    like, shape = _copying.current_weight(layer), (layout.num_blocks, *layout.block)
    if not is_int8:
        dtype = layer.dtype if replace.is_int8(layer) else like.dtype
        return replace.sparse_like(layer, like.new_empty(shape, dtype=dtype), layout)
    weight = nn.Parameter(like.new_empty(shape, dtype=torch.int8), False)
    scale = like.new_empty(layout.shape[0], dtype=torch.float32)
    scale = nn.Parameter(scale, _copying.trains(layer))
    return replace.quantized_like(layer, weight, scale, layout, like.dtype)


def _keep_ties(
    replacements: Mapping[Any, Any], prefixes: Mapping[Any, str], saved: Mapping[str, Tensor]
) -> None:
    """Ties the replacements of tied layers, unless their saved weights differ."""
    first: dict[Any, Any] = {}
    for layer, new in replacements.items():
        key = layer.weight if isinstance(layer.weight, nn.Parameter) else layer
        other = first.setdefault((key, type(new), getattr(new, "layout", None)), layer)
        names = ["weight", "scale"] if replace.is_int8(new) else ["weight"]
        pairs = ((saved[prefixes[layer] + name], saved[prefixes[other] + name]) for name in names)
        if other is not layer and all(a.dtype is b.dtype and a.equal(b.to(a)) for a, b in pairs):
            for name in names:
                setattr(new, name, getattr(replacements[other], name))


def describe_keys(faults: Mapping[str, Any]) -> str:
    """Counts the keys that have each fault, and names the first few. Empty if there are none."""
    found = [(fault, sorted(keys)) for fault, keys in faults.items() if keys]
    return "; ".join(f"{len(keys)} keys {fault}, starting with {keys[:4]}" for fault, keys in found)


def _check_entries(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    missing = [key for key in expected if key not in saved]
    unexpected = [key for key in saved if key not in expected]
    faults = describe_keys({"are missing": missing, "are unexpected": unexpected})
    if faults:
        raise ValueError(f"state_dict must come from a model like this one: {faults}")
    for key, value in expected.items():
        if is_lazy(value):  # it takes any shape
            value = torch.empty(getattr(saved[key], "shape", ()), dtype=value.dtype, device="cpu")
        if isinstance(value, Tensor):
            _checkpoint.check_saved(key, saved[key], tuple(value.shape))
            _checkpoint.check_copies(key, saved[key], value)
