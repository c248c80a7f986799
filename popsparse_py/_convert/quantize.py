"""`quantize`: gives the linear layers and embedding tables of a model int8 weights."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from .._compat import modules
from ..layout import Layout
from ..nn import _copying, _int8, _weights, embedding
from ..patterns import full
from . import find_modules, replace, tables
from .report import LayerReport, Report, bytes_of, model_bytes
from .transformers4 import pipelining
from .weight_readers import weight_readers

_ALREADY_INT8 = "it is already int8"
_IN_ADAPTER = "it is part of an adapter"
_SMALL_TABLE = "it is small beside the largest table: name it in include to convert it"
_SMALL_SHARE = 0.05  # such tables hold positions or token types, whose error every token would get
_DENSE_BLOCK = 16, 64  # as wide as the largest rotation
_MAX_NAMED = 3  # layers in the warning


def quantize(
    model: nn.Module,
    *,
    include: find_modules.Include = None,
    dense: bool = False,
    embeddings: bool = False,
) -> Report:
    """Replaces each `BlockSparseLinear` with a `QuantizedBlockSparseLinear`, in place.

    The new layers are for inference. They have per-channel int8 weights and quantize their
    activations dynamically, per token, so they need no calibration. Inputs and outputs stay floats.
    Ties and custom attributes carry over, and a mask or parametrization is applied. Adapters stay
    in floats, and can go on training.

    A layer stays in floats, with a warning and the reason in the report, if:

    - it has hooks or its own `forward`.
    - a parent reads its `.weight`, or reads `.weight.dtype` with no test for integers, and so would
      cast its activations to int8.
    - a parent reads that dtype, and it is wider than the model's, as for T5's `wo` in float16.
    - it is a table that is tied to a layer that stays in floats, so the model would only grow.

    Args:
        model: A model or a single block-sparse layer, which is unchanged if this raises.
        include: The layers to convert, as for `sparsify`.
        dense: Also convert `nn.Linear` and transformers' `Conv1D`, with all their blocks kept. An
            output head that is tied to the embeddings gets a weight of its own.
        embeddings: Also replace each `nn.Embedding` with a `QuantizedEmbedding`, a quarter of its
            size in float32. A table that is tied to an output head needs `dense` too. Without
            `include`, those under a twentieth of the largest stay in floats.

    Returns:
        A report like that of `sparsify`.

    Raises:
        ValueError: If a weight is not finite or is on `meta`, or if an output has over 131,072
            stored inputs, whose integer sum could overflow.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = ps.sparsify(model, block=8, density=0.25)
        >>> ps.quantize(model).converted, model[0].weight.dtype
        (['0'], torch.int8)
    """
    find_modules.check_model(model)
    for name, value in ("dense", dense), ("embeddings", embeddings):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    report, replacements = plan(model, include, dense, embeddings)
    # Before the swap, since a filter can turn a warning into an error.
    _warn(report, _kind(dense, embeddings))
    replace.replace(model, replacements)
    pipelining.prepare(model)
    return report


def plan(
    model: nn.Module, include: Any, dense: bool, embeddings: bool = False
) -> tuple[Report, dict[Any, Any]]:
    """The report, and the int8 replacement of each layer. The model is not changed."""
    linear = replace.candidates(model, False) if dense else {}
    layers = {
        layer: names
        for layer, names in find_modules.names_of(model).items()
        if layer in linear or replace.is_sparse(layer) or (embeddings and tables.is_table(layer))
    }
    included: dict[str, Any] = find_modules.select(layers, include, _kind(dense, embeddings))
    readers, has_adapters = _dtype_readers(model), find_modules.has_adapters(model)
    reasons = {x: _reason_to_skip(name, x, readers.get(x)) for name, x in included.items()}
    reasons.update(_tables_to_skip(model, reasons, spare_small=include is None))
    report, replacements = Report(), {}
    rounded: dict[Any, Any] = {}  # tied weights stay tied
    for name, layer in included.items():
        if reasons[layer] is None and tables.is_table(layer):
            replacements[layer] = _int8_table(f"table {name!r}", layer, rounded)
        elif reasons[layer] is None:
            replacements[layer] = _int8_linear(f"layer {name!r}", layer, rounded)
            replacements[layer].straight_through = has_adapters
        density = layer.layout.density if replace.is_sparse(layer) else 1.0
        sizes = bytes_of(layer), bytes_of(replacements.get(layer, layer))
        report[name] = LayerReport(density, *sizes, reasons[layer])
    report.model_bytes = model_bytes(model)
    return report, replacements


def _kind(dense: bool, embeddings: bool) -> str:
    return ("linear layer" if dense else "block-sparse layer") + " or embedding table" * embeddings


def _int8_linear(name: str, layer: Any, rounded: dict[Any, Any]) -> Any:
    weight = _copying.current_weight(layer)
    form = layer.layout if replace.is_sparse(layer) else find_modules.is_conv1d(layer)
    key = weight if isinstance(weight, nn.Parameter) else layer, form
    if key not in rounded:
        rounded[key] = _rounded(name, layer, weight)
    integers, scale, layout = rounded[key]
    return replace.quantized_like(layer, integers, scale, layout, weight.dtype)


def _int8_table(name: str, table: Any, rounded: dict[Any, Any]) -> Any:
    weight = _copying.current_weight(table)
    if weight not in rounded:
        integers, absmax = embedding.quantized(name, weight)
        rounded[weight] = nn.Parameter(integers, False), absmax
    integers, absmax = rounded[weight]
    # A copy, since transformers refuses to save a shared tensor that its class does not tie.
    return tables.quantized_like(table, integers, absmax.clone(), _copying.trains(table))


def _tables_to_skip(
    model: nn.Module, reasons: dict[Any, str | None], spare_small: bool
) -> dict[Any, str]:
    """Those that would gain little or nothing, given the `reasons` to skip each included layer."""
    sizes = {x: x.num_embeddings * x.embedding_dim for x in reasons if tables.is_table(x)}
    least = _SMALL_SHARE * max(sizes.values(), default=0) if spare_small else 0
    staying = {
        parameter: name
        for path, module in model.named_modules()
        if module not in reasons or reasons[module] is not None
        for name, parameter in module.named_parameters(path, recurse=False)
    }
    skipped = {}
    for table, size in sizes.items():
        if size < least and not tables.is_int8(table):
            skipped[table] = _SMALL_TABLE
        elif reasons[table] is None and table.weight in staying:
            other = staying[table.weight]
            skipped[table] = f"it is tied to {other}, which stays in floats (see dense=True)"
    return skipped


def _rounded(name: str, layer: Any, weight: Any) -> tuple[nn.Parameter, nn.Parameter, Layout]:
    if replace.is_sparse(layer):
        layout = layer.layout
    elif is_lazy(weight):
        raise ValueError(f"the weight of {name} must hold values: run the model once")
    else:
        matrix = replace.matrix_of(layer).detach()
        layout = Layout.from_pattern(full(), matrix.shape, _DENSE_BLOCK)
        weight = _weights.split(matrix, _DENSE_BLOCK).flatten(0, 1)
    layout = _int8.rotated(layout)
    integers, scale = _int8.quantized(name, weight, layout)
    return nn.Parameter(integers, False), nn.Parameter(scale, _copying.trains(layer)), layout


def dequantized(layer: Any) -> nn.Module:
    """The float replacement of an int8 layer, with the same layout and the rounded weights."""
    if tables.is_int8(layer):
        return tables.dense_like(layer)
    return replace.sparse_like(layer, layer._float_blocks(), layer.layout)


def _dtype_readers(model: nn.Module) -> dict[nn.Module, str]:
    """The layers whose parent would compute something else if their weight were int8.

    A parent that tests for integers skips its cast to the weight's dtype. That matters if the cast
    widens the input: in float16, T5 keeps a layer in float32 whose outputs would overflow.
    """
    dtypes = {module: _float_dtypes(module) for module in model.modules()}
    in_model = set().union(*dtypes.values())
    readers = weight_readers(model, "unguarded")
    if len(in_model) > 1:
        least_range = min(torch.finfo(dtype).max for dtype in in_model)
        for layer, parent in weight_readers(model, "all").items():
            own = (dtype for module in layer.modules() for dtype in dtypes[module])
            if any(torch.finfo(dtype).max > least_range for dtype in own):
                readers[layer] = parent
    return readers


def _float_dtypes(module: Any) -> set[torch.dtype]:
    if replace.is_int8(module):
        return {module.dtype}
    return {x.dtype for x in module.parameters(recurse=False) if x.is_floating_point()}


def _reason_to_skip(name: str, layer: nn.Module, reader: str | None) -> str | None:
    if replace.is_int8(layer) or tables.is_int8(layer):
        return _ALREADY_INT8
    if find_modules.is_adapter_copy(name):
        return _IN_ADAPTER
    if modules.has_hooks(layer):
        return "it has hooks"
    reads = reader and f"its parent {reader} reads .weight or its dtype"
    return replace.lost_behavior(layer, for_inference=True) or reads


def _warn(report: Report, kind: str) -> None:
    left = [
        f"{name!r}, since {layer.reason}"
        for name, layer in report.items()
        if layer.reason not in (None, _ALREADY_INT8, _IN_ADAPTER, _SMALL_TABLE)
    ]
    if not report:
        remedy = ": call sparsify first" if kind == _kind(False, False) else ""
        warnings.warn(f"quantize found no {kind}{remedy}", stacklevel=3)
    elif left:
        count = f"quantize left {len(left)} of {len(report)} layers in floats"
        warnings.warn(f"{count}: {'; '.join(left[:_MAX_NAMED])}", stacklevel=3)
