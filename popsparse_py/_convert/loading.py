"""`load_sparse`: makes a fresh dense model into a saved sparse one."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._internal import layers, modules, naming
from ..layout import Layout
from ..nn import BlockSparseLinear
from . import pretrained
from .layers import Model, is_dense, matrix_of, replace, sparse_like


def load_sparse(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Load a sparse model's `state_dict`, converting each layer that has a layout in it.

    Every layout, key and value is checked first: after a `ValueError`, the model is as it was.
    Of tied tensors, one is enough, as safetensors and `save_pretrained` store them.
    """
    naming.check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to tensors, got {type(state_dict).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have memory to load into, but it is on 'meta': see to_empty")
    expected: dict[str, Any] = model.state_dict(keep_vars=True)
    saved = _with_tied_entries(pretrained.restore(model, state_dict, expected), expected)
    replacements = {}
    for layer, names in naming.names_of(model).items():
        prefixes = [name + "." if name else "" for name in names]
        layout = _layout_for(layer, prefixes, saved)
        if layout is None:
            continue
        if not isinstance(layer, BlockSparseLinear):
            blocks = matrix_of(layer).new_empty(layout.num_blocks, *layout.block)
            replacements[layer] = sparse_like(layer, blocks, layout)
        for prefix in prefixes:
            if layer in replacements:
                for key in layer.state_dict(prefix=prefix):
                    del expected[key]
                expected.update(replacements[layer].state_dict(prefix=prefix))
            else:
                expected.update(_resized(layer, saved, prefix, layout))
    _check_entries(saved, expected)
    replace(model, replacements)
    model.load_state_dict(saved)
    return model


def _with_tied_entries(state_dict: Mapping[str, Tensor], own: Mapping[str, Any]) -> dict[str, Any]:
    saved = modules.copy_of_state_dict(state_dict)
    stored = {id(value): saved[key] for key, value in own.items() if key in saved}
    for key, value in own.items():
        if id(value) in stored:
            saved.setdefault(key, stored[id(value)])
    return saved


def _layout_for(layer: Any, prefixes: list[str], saved: Mapping[str, Any]) -> Layout | None:
    """The saved layout of a linear layer, if it has one."""
    prefixes = [prefix for prefix in prefixes if prefix + "layout" in saved]
    if not prefixes or not (is_dense(layer) or isinstance(layer, BlockSparseLinear)):
        return None
    shape = layer.layout.shape if isinstance(layer, BlockSparseLinear) else matrix_of(layer).shape
    layout, *others = {
        layers.saved_layout(saved, prefix, (shape[0], shape[1])) for prefix in prefixes
    }
    if others:
        raise ValueError(f"{prefixes} are one shared layer, but their saved layouts differ")
    return layout


def _resized(
    layer: Any, saved: Mapping[str, Any], prefix: str, layout: Layout
) -> dict[str, Tensor]:
    """Tensors like the entries that a sparse layer has once it has taken this layout."""
    if layout == layer.layout:
        return {}
    parts = layers.parts_of_weight(layer)
    shapes = layers.saved_shapes(parts, layer.layout, saved, prefix, layout)
    resized = {prefix + name: parts[name].new_empty(()).expand(shapes[name]) for name in parts}
    return {**resized, prefix + "layout": layout.to_tensor()}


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
            layers.check_saved(key, saved[key], tuple(value.shape))
            layers.check_copies(key, saved[key], value)
