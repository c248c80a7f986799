"""`sparsify` and `densify`: convert a model between dense and block-sparse layers, in place."""

from __future__ import annotations

import warnings
from typing import Any, Iterable

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import modules
from .._utils import checks
from ..layout import Layout
from ..nn import _copying, _weights
from . import find_modules, replace, tables
from .report import LayerReport, Report, bytes_of, model_bytes, nbytes
from .transformers4 import pipelining
from .weight_readers import weight_readers

# Above this share of stored weights, the dense product is as fast as the sparse one.
_MAX_USEFUL_DENSITY = 0.75
# A layer at density 1 is about to be pruned, so it may grow by this factor with no warning.
_EXPECTED_GROWTH = 1.5
_MAX_NAMED = 5  # layers in one warning: the last ones, which are nearest the model's output


def sparsify(
    model: nn.Module,
    block: checks.Block,
    density: float | None = None,
    include: find_modules.Include = None,
    exact: bool = False,
    *,
    convolutions: bool = False,
) -> Report:
    """Replaces `nn.Linear` and transformers' `Conv1D` layers with `BlockSparseLinear`, in place.

    The weights are new parameters, so make the optimizer afterwards: an earlier one raises at its
    next step. A layer's mode, `requires_grad`, bias and custom attributes carry over, and a pruning
    mask is applied. A warning names layers that grow, or keep too few blocks for all their outputs.

    A layer is skipped, with the reason in the report, if:

    - it is the head of a transformers model, such as `lm_head` or `classifier`, and there is no
      `include`. transformers cannot resize a sparse head, so resize before you convert one.
    - its weight is tied to another module's.
    - a parent reads its `.weight` directly, as `nn.MultiheadAttention` does. Such reads are found
      in the source of `forward` and of what that calls. Exclude layers that are read in other ways.
    - it has hooks, its own `forward`, or a parametrization other than a mask.
    - no `density` is given, and its non-zero blocks cover over 75% of it or save no memory.

    Args:
        model: The model, which is unchanged if this raises.
        block: `(outputs, inputs)` of a block, or one size for both.
        density: Each layer keeps `ceil(density * blocks)` blocks: the best of each block row, and
            then those of largest Frobenius norm. By default it keeps those that hold a non-zero, so
            the model computes what it did.
        include: The layers to convert: one or more globs over whole names, such as `"*.mlp.*"`,
            or a function of `(name, module)`.
        exact: Also mask the zeros inside kept blocks, so that they stay zero in training.
        convolutions: Also replace 1 x 1 convolutions of one group, with `BlockSparseConv1x1`.

    Returns:
        A report that prints as a table. It maps each included layer's name to a record with
            `density`, `bytes_before`, `bytes_after` and `reason`, which is None unless the layer
            was skipped. The report itself has `converted` (names), the totals `bytes_before` and
            `bytes_after`, `model_bytes`, and `unconvertible` (the bytes of all other weights).

    Raises:
        ValueError: If a glob matches no layer, a weight has no values, or the model has peft
            adapters.
        TypeError: If `model` is a single layer, or is wrapped in `DistributedDataParallel`.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.Linear(32, 4))
        >>> ps.sparsify(model, block=8, density=0.25, include="0").converted
        ['0']
        >>> model[0].weight.shape
        torch.Size([8, 8, 8])
    """
    find_modules.check_model(model)
    block = checks.block(block)
    density = None if density is None else checks.share("density", density)
    linear = replace.candidates(model, convolutions)
    heads = find_modules.heads(model) if include is None else ()
    skipped = dict.fromkeys(heads, "it is a head: name it in include to convert it")
    for layer, parent in weight_readers(model).items():
        skipped[layer] = f"its parent {parent} reads .weight directly"
    for layer, other in find_modules.ties(model).items():
        skipped[layer] = f"its weight is tied to {other}"

    report, replacements, grown, emptied = Report(), {}, [], []
    kind = "linear layer or 1 x 1 convolution" if convolutions else "linear layer"
    for name, layer in find_modules.select(linear, include, kind).items():
        reason = _reason_to_skip(layer) or skipped.get(layer)
        if reason is None:
            matrix = replace.matrix_of(layer)
            layout = _copying.choose_layout(f"layer {name!r}", matrix, block, density, exact)
            reason = _too_dense(matrix, layout) if density is None else None
        before = bytes_of(layer)
        if reason is not None:
            kept = layer.layout.density if replace.is_sparse(layer) else 1.0
            report[name] = LayerReport(kept, before, before, reason)
            continue
        replacements[layer] = replace.sparse_like(layer, _weights.stored(matrix, layout), layout)
        after, lost = bytes_of(replacements[layer]), _lost_outputs(matrix, layout)
        report[name] = LayerReport(layout.density, before, after)
        if after > before * (_EXPECTED_GROWTH if layout.density == 1 else 1):
            grown.append(f"{name!r} grows from {before:,} to {after:,} bytes")
        if lost:
            emptied.append(f"{lost} of {len(matrix)} outputs of {name!r}")
    report.model_bytes = model_bytes(model)
    report.unconvertible = _other_weights(model, linear)
    # Before the swap, since a filter can turn a warning into an error.
    _warn("some layers become larger", grown, "a smaller density or another block")
    _warn("some outputs lose every weight", emptied, "a greater density or a narrower block")
    replace.replace(model, replacements)
    pipelining.prepare(model)
    return report


def densify(model: replace.Model) -> replace.Model:
    """Replaces each block-sparse layer with a dense layer of its original class, in place.

    An int8 layer or embedding table leaves its rounded weights, as floats. Hooks, custom
    attributes, ties, modes and `requires_grad` carry over. The weights are new parameters, so make
    the optimizer afterwards.

    Args:
        model: The model, which is unchanged if this raises.

    Returns:
        `model`.

    Raises:
        TypeError: If a sparse layer has its own `forward`, as under accelerate's hooks, or a
            parametrization other than a mask.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 32))
        >>> report = ps.sparsify(model, block=8, density=0.25)
        >>> ps.densify(model)[0]
        Linear(in_features=64, out_features=32, bias=True)
    """
    find_modules.check_model(model)
    replace.follow_upcast(model)
    replacements = {}
    weights: dict[Any, Any] = {}  # tied weights stay tied
    for name, layer in model.named_modules():
        if replace.is_converted(layer):
            dense = replacements[layer] = replace.dense_like(name, layer)
            dense.weight = weights.setdefault(_source(layer), dense.weight)
    replace.replace(model, replacements)
    return model


def _source(layer: Any) -> Any:
    """All that a dense weight is computed from. Tied tables have equal copies of `absmax`."""
    if tables.is_int8(layer):
        return layer.weight, tuple(layer.absmax.tolist())
    return (
        layer.weight,
        layer.scale if replace.is_int8(layer) else None,
        layer.layout,
        layer._replaces_conv1d,
    )


def _reason_to_skip(layer: Any) -> str | None:
    if replace.is_sparse(layer):
        return "it is already block-sparse"
    if not replace.is_dense(layer):
        return f"it is a convolution of {layer.groups} groups"
    # A hook may expect the weight, or its gradient, to be a matrix.
    weights = _copying.parts_of(layer).values()
    has_hooks = modules.has_hooks(layer) or any(map(modules.gradient_hooks, weights))
    return replace.lost_behavior(layer) or ("it has hooks" if has_hooks else None)


def _too_dense(matrix: Tensor, layout: Layout) -> str | None:
    stored = layout.num_blocks * layout.block[0] * layout.block[1]
    share = stored / max(matrix.numel(), 1)
    if share > _MAX_USEFUL_DENSITY:
        return f"too dense to gain: its non-zero blocks cover {min(share, 1):.0%} of it"
    if nbytes(layout.to_tensor()) >= (matrix.numel() - stored) * matrix.element_size():
        return "too dense to gain: the layout would take more bytes than the blocks save"
    return None


def _lost_outputs(matrix: Tensor, layout: Layout) -> int:
    """The number of non-zero rows of `matrix`, `[out, in]`, whose block row keeps no block."""
    is_kept = layout.to_block_mask().any(-1).repeat_interleave(layout.block[0])[: len(matrix)]
    return int((matrix.any(-1).cpu() & ~is_kept).sum())


def _other_weights(model: nn.Module, linear: Iterable[nn.Module]) -> dict[str, int]:
    """The bytes of each parameter of two or more dimensions outside `linear`, largest first."""
    inside = {module for layer in linear for module in layer.modules()}
    names: dict[Tensor, str] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            if module not in inside and not is_lazy(parameter) and parameter.dim() > 1:
                names.setdefault(parameter, name)
    return {names[weight]: nbytes(weight) for weight in sorted(names, key=nbytes, reverse=True)}


def _warn(problem: str, layers: list[str], remedy: str) -> None:
    if layers:
        more = f", among {len(layers)} layers in all" if len(layers) > _MAX_NAMED else ""
        warnings.warn(
            f"{problem}: {', '.join(layers[-_MAX_NAMED:])}{more}. "
            f"Leave such a layer out with include, or use {remedy}.",
            stacklevel=3,
        )
