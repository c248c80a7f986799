"""`sparsify` and `densify`."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._utils import checks
from ..nn import _checkpoint, _weights
from . import find_modules, harm
from .replace import (
    _SPARSE,
    Model,
    _other_weights,
    _own_obstacle,
    _scale_of,
    _too_dense,
    bytes_of,
    candidates,
    dense_like,
    matrix_of,
    model_bytes,
    replace,
    sparse_like,
)
from .report import LayerReport, Report
from .weight_readers import weight_readers


def sparsify(
    model: nn.Module,
    block: checks.Block,
    density: float | None = None,
    include: find_modules.Include = None,
    exact: bool = False,
    *,
    convolutions: bool = False,
) -> Report:
    """Replace `nn.Linear` and transformers' `Conv1D` layers with `BlockSparseLinear`, in place.

    The weights are new parameters, so make the optimizer afterwards. The report, which prints as
    a table, gives each layer's density and bytes, or why it was left alone, and their share of the
    whole model. A warning names layers that grow, or whose outputs lose every weight.

    Args:
        block: `(outputs, inputs)` of a block, or one size for both.
        density: the share of blocks that each layer keeps, those of largest Frobenius norm. By
            default it keeps those that hold a non-zero, and the model computes what it did.
        include: globs over whole layer names, or a function of `(name, module)`.
        exact: also mask the zeros inside kept blocks, so that they stay zero in training.
        convolutions: also replace 1 x 1 convolutions of one group, with `BlockSparseConv1x1`.
    """
    find_modules.check_model(model)
    block = checks.block(block)
    density = None if density is None else checks.share("density", density)
    linear = candidates(model, convolutions)
    obstacles = {
        layer: f"its parent {parent} reads .weight directly"
        for layer, parent in weight_readers(model).items()
    }
    for layer, other in find_modules.ties(model).items():
        obstacles[layer] = f"its weight is tied to {other}"

    report, replacements, lost_outputs = Report(), {}, {}
    kind = "linear layer or 1 x 1 convolution" if convolutions else "linear layer"
    for name, layer in find_modules.select(linear, include, kind).items():
        reason = _own_obstacle(layer) or obstacles.get(layer)
        if reason is None:
            matrix = matrix_of(layer)
            layout = _checkpoint.choose_layout(f"layer {name!r}", matrix, block, density, exact)
            reason = _too_dense(matrix, layout) if density is None else None
            if reason is None:
                replacements[layer] = sparse_like(layer, _weights.stored(matrix, layout), layout)
                lost_outputs[name] = harm.lost_outputs(matrix, replacements[layer])
        after = replacements.get(layer, layer)
        kept = after.layout.density if isinstance(after, _SPARSE) else 1.0
        report[name] = LayerReport(kept, bytes_of(layer), bytes_of(after), reason)
    report.model_bytes = model_bytes(model)
    report.unconvertible = _other_weights(model, linear)
    harm.warn(model, report, replacements, lost_outputs)  # first, since a warning can be an error
    replace(model, replacements)
    return report


def densify(model: Model) -> Model:
    """Replace every block-sparse layer with the dense layer that computes the same, in place.

    An int8 layer leaves its rounded weights, as floats. Hooks on the replaced layers are not
    carried over.
    """
    find_modules.check_model(model)
    sparse = [layer for layer in model.modules() if isinstance(layer, _SPARSE)]
    replacements = {layer: dense_like(layer) for layer in sparse}
    weights: dict[Any, Any] = {}  # tied weights stay tied
    for layer, dense in replacements.items():
        source = layer.weight, _scale_of(layer), layer.layout, type(dense)
        dense.weight = weights.setdefault(source, dense.weight)
    replace(model, replacements)
    return model
