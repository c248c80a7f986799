"""`quantize`: gives the block-sparse layers of a model int8 weights."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from ..nn import BlockSparseLinear, QuantizedBlockSparseLinear, _checkpoint, _int8, _weights
from . import find_modules
from .replace import (
    bytes_of,
    has_own_forward,
    has_own_hooks,
    is_sparse,
    model_bytes,
    quantized_like,
    replace,
    sparse_like,
)
from .report import LayerReport, Report
from .weight_readers import DtypeReads, weight_readers

_ALREADY = "it is already int8"
_NAMED = 3  # layers in the warning


def quantize(model: nn.Module, *, include: find_modules.Include = None) -> Report:
    """Replace each `BlockSparseLinear` with a `QuantizedBlockSparseLinear`, in place.

    Those are for inference. They have int8 weights with a scale for each output, and round each
    row of their input as it comes; inputs and outputs stay floats. Dense layers are left alone.
    The report is like that of `sparsify`. After an error, the model is as it was.

    Args:
        include: globs over whole layer names, or a function of `(name, module)`.
    """
    find_modules.check_model(model)
    sparse = {
        layer: names for layer, names in find_modules.names_of(model).items() if is_sparse(layer)
    }
    included: dict[str, Any] = find_modules.select(sparse, include, "block-sparse layer")
    readers = _readers(model)
    report, replacements = Report(), {}
    rounded: dict[Any, tuple[nn.Parameter, nn.Parameter]] = {}  # tied weights stay tied
    for name, layer in included.items():
        reason = _obstacle(layer, readers.get(layer))
        if reason is None:
            weight, layout = _checkpoint.current_weight(layer), layer.layout
            key = weight if isinstance(weight, nn.Parameter) else layer, layout
            if key not in rounded:
                steps, scale = _int8.quantized(f"layer {name!r}", weight, layout)
                trains = _checkpoint.trains(layer, "weight")
                rounded[key] = nn.Parameter(steps, False), nn.Parameter(scale, trains)
            replacements[layer] = quantized_like(layer, *rounded[key], layout, weight.dtype)
        sizes = bytes_of(layer), bytes_of(replacements.get(layer, layer))
        report[name] = LayerReport(layer.layout.density, *sizes, reason)
    report.model_bytes = model_bytes(model)
    _warn(report)  # first, since a warning can be an error
    replace(model, replacements)
    return report


def dequantized(layer: QuantizedBlockSparseLinear) -> BlockSparseLinear:
    """A float layer with the same layout and the rounded weights, to take this one's place."""
    layout = layer.layout
    scales = _weights.split(layer.scale.detach()[:, None], (layout.block[0], 1))[:, 0]
    blocks = layer.weight * scales[layout.block_indices()[1]]
    return sparse_like(layer, blocks.to(layer.dtype), layout)


def _readers(model: nn.Module) -> dict[nn.Module, str]:
    """A parent that tests for integers skips its cast, which matters if that would widen the input.

    In float16, T5 keeps a layer in float32 whose outputs would overflow, and clamps infinities.
    """
    dtypes = {module: _float_dtypes(module) for module in model.modules()}
    in_model = set().union(*dtypes.values())
    readers = weight_readers(model, DtypeReads.UNGUARDED)
    if len(in_model) > 1:
        least_range = min(torch.finfo(dtype).max for dtype in in_model)
        for layer, parent in weight_readers(model, DtypeReads.ALL).items():
            own = (dtype for module in layer.modules() for dtype in dtypes[module])
            if any(torch.finfo(dtype).max > least_range for dtype in own):
                readers[layer] = parent
    return readers


def _float_dtypes(module: nn.Module) -> set[torch.dtype]:
    if isinstance(module, QuantizedBlockSparseLinear):
        return {module.dtype}
    return {x.dtype for x in module.parameters(recurse=False) if x.is_floating_point()}


def _obstacle(layer: nn.Module, reader: str | None) -> str | None:
    if isinstance(layer, QuantizedBlockSparseLinear):
        return _ALREADY
    if has_own_forward(layer):
        return f"this {type(layer).__name__} has a forward of its own"
    if has_own_hooks(layer):
        return "it has hooks"
    return None if reader is None else f"its parent {reader} reads .weight or its dtype"


def _warn(report: Report) -> None:
    left = [
        f"{name!r}, since {layer.reason}"
        for name, layer in report.items()
        if layer.reason not in (None, _ALREADY)
    ]
    if not report:
        message = "found no block-sparse layer, and leaves dense ones alone: call sparsify first"
    elif left:
        message = f"left {len(left)} of {len(report)} layers in floats: {'; '.join(left[:_NAMED])}"
    else:
        return
    warnings.warn(f"quantize {message}", stacklevel=3)
