"""`load_sparse`: makes a fresh dense model into a saved sparse one."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import modules
from ..layout import Layout
from ..nn import BlockSparseLinear, QuantizedBlockSparseLinear, _checkpoint, _int8
from . import find_modules, hf_checkpoint
from .replace import (
    Model,
    has_own_forward,
    has_own_hooks,
    is_dense,
    is_sparse,
    matrix_of,
    quantized_like,
    replace,
    sparse_like,
)


def load_sparse(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Load a sparse model's `state_dict`, converting each layer that has a layout in it.

    Such a layer becomes float or int8, as it was saved, whatever it is now.
    Every layout, key and value is checked first: after a `ValueError`, the model is as it was.
    Of tied tensors, one is enough, as safetensors and `save_pretrained` store them.
    """
    find_modules.check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to tensors, got {type(state_dict).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have memory to load into, but it is on 'meta': see to_empty")
    expected: dict[str, Any] = model.state_dict(keep_vars=True)
    saved = with_tied_entries(hf_checkpoint.restore(model, state_dict, expected), expected)
    replacements, paths = {}, {}
    for layer, names in find_modules.names_of(model).items():
        prefixes = [name + "." if name else "" for name in names]
        found = saved_form(layer, prefixes, saved)
        if found is None:
            continue
        layout, is_int8 = found
        if not isinstance(layer, QuantizedBlockSparseLinear if is_int8 else BlockSparseLinear):
            replacements[layer] = _empty_like(names[0], layer, layout, is_int8)
            paths[layer] = prefixes[0]
        for prefix in prefixes:
            if layer in replacements:
                for key in layer.state_dict(prefix=prefix):
                    del expected[key]
                expected.update(replacements[layer].state_dict(prefix=prefix))
            else:
                expected.update(_resized(layer, saved, prefix, layout))
    _check_entries(saved, expected)
    _keep_ties(replacements, paths, saved)
    warn_of_lost_code(paths)  # first, since a warning can be an error
    replace(model, replacements)
    model.load_state_dict(saved)
    return model


def with_tied_entries(state_dict: Mapping[str, Tensor], own: Mapping[str, Any]) -> dict[str, Any]:
    saved = modules.copy_of_state_dict(state_dict)
    stored = {id(value): key for key, value in own.items() if key in saved}
    for key, value in own.items():
        if id(value) in stored:
            source = stored[id(value)]
            saved.setdefault(key, saved[source])
            if _beside(key, "weight") == key and _int8.is_marked(saved.get(_beside(key, "layout"))):
                # Scales are tied wherever weights are, though a float model has none to show it.
                with contextlib.suppress(KeyError):
                    saved.setdefault(_beside(key, "scale"), saved[_beside(source, "scale")])
    return saved


def _beside(key: str, name: str) -> str:
    """The key of another tensor of the same module."""
    path, dot, _ = key.rpartition(".")
    return path + dot + name


def saved_form(
    layer: Any, prefixes: list[str], saved: Mapping[str, Any]
) -> tuple[Layout, bool] | None:
    """The saved layout of a linear layer, if it has one, and whether its weight is int8."""
    prefixes = [prefix for prefix in prefixes if prefix + "layout" in saved]
    if not prefixes or not (is_dense(layer) or is_sparse(layer)):
        return None
    rows, cols = layer.layout.shape if is_sparse(layer) else matrix_of(layer).shape
    is_int8 = _int8.is_marked(saved[prefixes[0] + "layout"])
    layouts = [
        _checkpoint.saved_layout(saved, prefix, (rows, cols), is_int8) for prefix in prefixes
    ]
    for prefix, layout in zip(prefixes, layouts):
        _checkpoint.check_saved_values(saved, prefix, layout, is_int8)
    if len(set(layouts)) > 1:
        raise ValueError(f"{prefixes} are one shared layer, but their saved layouts differ")
    return layouts[0], is_int8


def _empty_like(name: str, layer: Any, layout: Layout, is_int8: bool) -> nn.Module:
    """A sparse layer of the saved kind, to load into in place of one of another kind."""
    if is_sparse(layer) and has_own_forward(layer):
        raise ValueError(
            f"layer {name!r} was saved with {'int8' if is_int8 else 'float'} weights, but cannot "
            f"be replaced: this {type(layer).__name__} has a forward of its own"
        )
    like, shape = _checkpoint.current_weight(layer), (layout.num_blocks, *layout.block)
    if not is_int8:
        dtype = layer.dtype if is_sparse(layer) else like.dtype
        return sparse_like(layer, like.new_empty(shape, dtype=dtype), layout)
    weight = nn.Parameter(like.new_empty(shape, dtype=torch.int8), False)
    scale = like.new_empty(layout.shape[0], dtype=torch.float32)
    trains = _checkpoint.trains(layer, "weight")
    return quantized_like(layer, weight, nn.Parameter(scale, trains), layout, like.dtype)


def _keep_ties(
    replacements: Mapping[Any, Any], prefixes: Mapping[Any, str], saved: Mapping[str, Tensor]
) -> None:
    """Layers that shared a weight go on sharing one, unless they were saved with different ones."""
    first: dict[Any, Any] = {}
    for layer, new in replacements.items():
        key = layer.weight if isinstance(layer.weight, nn.Parameter) else layer
        other = first.setdefault((key, type(new), new.layout), layer)
        names = ["weight", "scale"] if isinstance(new, QuantizedBlockSparseLinear) else ["weight"]
        pairs = ((saved[prefixes[layer] + name], saved[prefixes[other] + name]) for name in names)
        if other is not layer and all(a.dtype is b.dtype and a.equal(b.to(a)) for a, b in pairs):
            for name in names:
                setattr(new, name, getattr(replacements[other], name))


def warn_of_lost_code(prefixes: Mapping[Any, str]) -> None:
    """Of the layers to replace. A sparse one with its own forward has been refused."""
    lost = [
        prefix.rstrip(".")
        for layer, prefix in prefixes.items()
        if has_own_hooks(layer) or has_own_forward(layer)
    ]
    if lost:
        warnings.warn(
            f"loading drops the hooks or the own forward of {len(lost)} layers that it "
            f"replaces, starting with {lost[:4]}: add them after loading",
            stacklevel=3,
        )


def _resized(
    layer: Any, saved: Mapping[str, Any], prefix: str, layout: Layout
) -> dict[str, Tensor]:
    """Tensors like the entries that a sparse layer has once it has taken this layout."""
    if layout == layer.layout:
        return {}
    parts = _checkpoint.parts_of_weight(layer)
    shapes = _checkpoint.saved_shapes(parts, layer.layout, saved, prefix, layout)
    resized = {prefix + name: parts[name].new_empty(()).expand(shapes[name]) for name in parts}
    words = _int8.encode(layout, isinstance(layer, QuantizedBlockSparseLinear))
    return {**resized, prefix + "layout": torch.from_numpy(words)}


def _check_entries(saved: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    missing = [key for key in expected if key not in saved]
    unexpected = [key for key in saved if key not in expected]
    faults = [
        f"{len(keys)} keys are {fault}, starting with {keys[:4]}"
        for fault, keys in (("missing", missing), ("unexpected", unexpected))
        if keys
    ]
    if faults:
        raise ValueError(f"state_dict must come from a model like this one: {'; '.join(faults)}")
    for key, value in expected.items():
        if is_lazy(value):  # it takes any shape
            value = torch.empty(getattr(saved[key], "shape", ()), dtype=value.dtype, device="cpu")
        if isinstance(value, Tensor):
            _checkpoint.check_saved(key, saved[key], tuple(value.shape))
            _checkpoint.check_copies(key, saved[key], value)
