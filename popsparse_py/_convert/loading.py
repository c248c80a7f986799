"""`load_sparse`: makes a fresh dense model into a saved sparse one."""

from __future__ import annotations

import collections
from typing import Any, Mapping

from torch import Tensor, nn

from ..nn import _selection
from ..nn.linear import BlockSparseLinear, _check_saved, _saved_layout
from . import pretrained
from .layers import Model, is_dense, matrix_of, replace, sparse_like

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)  # they take any shape


def load_sparse(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Load a sparse model's `state_dict`, converting each layer that has a layout in it.

    Every layout, key and shape is checked first: after a `ValueError`, the model is as it was.
    Of tied tensors, one is enough, as safetensors and `save_pretrained` store them.
    """
    _selection.check_model(model)
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must map names to tensors, got {type(state_dict).__name__}")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("model must have memory to load into, but it is on 'meta': see to_empty")
    expected: dict[str, Any] = model.state_dict(keep_vars=True)
    saved = _with_tied_entries(pretrained.restore(model, state_dict, expected), expected)
    replacements = {}
    for layer, names in _selection.names_of(model).items():
        prefixes = [name + "." if name else "" for name in names]
        sparse = _sparse_layer(layer, prefixes, saved)
        if sparse is None:
            continue
        if not isinstance(layer, BlockSparseLinear):
            replacements[layer] = sparse
        for prefix in prefixes:
            for key in layer.state_dict(prefix=prefix):
                del expected[key]
            expected.update(sparse.state_dict(prefix=prefix))
    _check_entries(saved, expected)
    replace(model, replacements)
    model.load_state_dict(saved)
    return model


def _with_tied_entries(state_dict: Mapping[str, Tensor], own: Mapping[str, Any]) -> dict[str, Any]:
    saved: Any = collections.OrderedDict(state_dict)
    saved._metadata = getattr(state_dict, "_metadata", None)  # the versions of torch's modules
    stored = {id(value): saved[key] for key, value in own.items() if key in saved}
    for key, value in own.items():
        if id(value) in stored:
            saved.setdefault(key, stored[id(value)])
    return saved


def _sparse_layer(
    layer: Any, prefixes: list[str], saved: Mapping[str, Any]
) -> BlockSparseLinear | None:
    """`layer` on its saved layout, if it has one."""
    prefixes = [prefix for prefix in prefixes if prefix + "layout" in saved]
    if not prefixes or not (is_dense(layer) or isinstance(layer, BlockSparseLinear)):
        return None
    shape = layer.layout.shape if isinstance(layer, BlockSparseLinear) else matrix_of(layer).shape
    layout, *others = {_saved_layout(saved, prefix, (shape[0], shape[1])) for prefix in prefixes}
    if others:
        raise ValueError(f"{prefixes} are one shared layer, but their saved layouts differ")
    blocks = layer.weight.new_empty(layout.num_blocks, *layout.block)
    return sparse_like(layer, blocks, layout)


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
        if isinstance(value, Tensor) and not isinstance(value, _LAZY):
            _check_saved(key, saved[key], tuple(value.shape))
