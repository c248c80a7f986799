"""`sparsify` and `densify`: they swap the layers of a model in place."""

from __future__ import annotations

import functools
from typing import Any, Iterable, Mapping, TypeVar

import torch
from torch import Tensor, nn
from torch.ao.pruning import FakeSparsity
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize, prune

from .._compat import modules
from .._utils import optional
from ..layout import Layout
from ..nn import (
    BlockSparseConv1x1,
    BlockSparseLinear,
    QuantizedBlockSparseConv1x1,
    QuantizedBlockSparseLinear,
    _checkpoint,
    _module,
)
from ..nn import _conv1x1 as conv
from . import find_modules

Model = TypeVar("Model", bound=nn.Module)

_SPARSE = BlockSparseLinear, QuantizedBlockSparseLinear
_SPARSE_CONVOLUTIONS = BlockSparseConv1x1, QuantizedBlockSparseConv1x1  # subclasses of those
# Past this share of stored weights, the dense product is as fast as ours.
_DENSEST_USEFUL = 0.75


def candidates(model: nn.Module, convolutions: bool) -> dict[Any, list[str]]:
    """The names of each layer that multiplies by a matrix."""
    return {
        layer: names
        for layer, names in find_modules.names_of(model).items()
        if _is_linear(layer) or is_sparse(layer) or (convolutions and conv.is_1x1(layer))
    }


def is_dense(layer: nn.Module) -> bool:
    """Whether a sparse layer can take its place."""
    return _is_linear(layer) or conv.is_convertible(layer)


def matrix_of(layer: nn.Module) -> Tensor:
    """The `[out, in]` weight of a dense layer."""
    weight = _checkpoint.current_weight(layer)
    return weight.mT if find_modules.is_conv1d(layer) else weight.flatten(1)


def sparse_like(layer: Any, blocks: Tensor, layout: Layout) -> BlockSparseLinear:
    """A sparse layer with the weight `blocks`, `[blocks, height, width]`, in place of this one."""
    weight = nn.Parameter(blocks, _checkpoint.trains(layer, _trained_part(layer)))
    bias, conv1d = _checkpoint.lasting_bias(layer), _stands_for_conv1d(layer)
    kind = _kind_for(layer, BlockSparseLinear, BlockSparseConv1x1)
    sparse = _module.from_parameters(kind, layout, weight, bias, conv1d)
    return sparse.train(layer.training)


def quantized_like(
    layer: nn.Module, weight: nn.Parameter, scale: nn.Parameter, layout: Layout, dtype: torch.dtype
) -> QuantizedBlockSparseLinear:
    """An int8 layer with these parameters, in place of this one, whose weight has `dtype`."""
    bias, conv1d = _checkpoint.lasting_bias(layer), _stands_for_conv1d(layer)
    kind = _kind_for(layer, QuantizedBlockSparseLinear, QuantizedBlockSparseConv1x1)
    sparse = _module.from_parameters(kind, layout, weight, bias, conv1d, dtype)
    sparse.scale = scale
    return sparse.train(layer.training)


def replace(model: nn.Module, replacements: Mapping[Any, Any]) -> None:
    if isinstance(model, _SPARSE) and isinstance(replacements.get(model), _SPARSE):
        _module.replace_in_place(model, replacements[model])
        return
    if model in replacements:
        raise TypeError(
            f"model must contain the layers to replace, but is itself a {type(model).__name__}: "
            "use BlockSparseLinear.from_dense and to_dense, or put it in an nn.Sequential"
        )
    parents = list(model.modules())
    if replacements and any(isinstance(parent, DistributedDataParallel) for parent in parents):
        raise TypeError(
            "model must not be wrapped in DistributedDataParallel, which would not reduce the "
            "new weights: convert it first, and then wrap it"
        )
    for parent in parents:
        for name, child in modules.children_of(parent):
            if child in replacements:
                setattr(parent, name, replacements[child])


def is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, _SPARSE)


def has_own_forward(layer: nn.Module) -> bool:
    """A convolution's `forward` leaves the work to a second method, whose name ends alike."""
    stock = _stock_kind(layer)
    methods = {"forward", *(name for name in vars(stock) if name.endswith("_forward"))}
    return any(
        getattr(getattr(layer, name), "__func__", None) is not getattr(stock, name)
        for name in methods
    )


def has_own_hooks(layer: nn.Module) -> bool:
    """Other than those that apply a pruning mask."""
    return not all(isinstance(hook, prune.BasePruningMethod) for hook in modules.hooks_of(layer))


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or find_modules.is_conv1d(layer)


def _stock_kind(layer: nn.Module) -> Any:
    kinds = *_SPARSE_CONVOLUTIONS, *_SPARSE, *conv.KINDS, find_modules.conv1d_class(), nn.Linear
    return next(kind for kind in kinds if isinstance(layer, kind))


def _kind_for(layer: nn.Module, linear: type, convolution: type) -> Any:
    """What builds the sparse layer to take this one's place."""
    if isinstance(layer, (*conv.KINDS, *_SPARSE_CONVOLUTIONS)):
        return functools.partial(convolution, **conv.geometry(layer))
    return linear


def _stands_for_conv1d(layer: nn.Module) -> bool:
    if isinstance(layer, _SPARSE):
        return _module.replaces_conv1d(layer)
    return find_modules.is_conv1d(layer)


def _scale_of(layer: nn.Module) -> Tensor | None:
    return layer.scale if isinstance(layer, QuantizedBlockSparseLinear) else None


def _trained_part(layer: nn.Module) -> str:
    """Integers cannot require a gradient, so an int8 layer's scale says whether it is frozen."""
    return "weight" if _scale_of(layer) is None else "scale"


def _own_obstacle(layer: Any) -> str | None:
    """What this layer does that a `BlockSparseLinear` in its place would not."""
    if is_sparse(layer):
        return "it is already block-sparse"
    if not is_dense(layer):
        return f"it is a convolution of {layer.groups} groups"
    if has_own_forward(layer):
        return f"this {type(layer).__name__} has a forward of its own"
    if has_own_hooks(layer):
        return "it has hooks"
    chains = layer.parametrizations.values() if parametrize.is_parametrized(layer) else []
    if not all(isinstance(step, FakeSparsity) for chain in chains for step in chain):
        return "it has a parametrization other than a mask"
    return None


def _too_dense(matrix: Tensor, layout: Layout) -> str | None:
    stored = layout.num_blocks * layout.block[0] * layout.block[1]
    share = stored / max(matrix.numel(), 1)
    if share > _DENSEST_USEFUL:
        return f"too dense to gain: its non-zero blocks cover {min(share, 1):.0%} of it"
    if _size(layout.to_tensor()) >= (matrix.numel() - stored) * matrix.element_size():
        return "too dense to gain: the layout would take more bytes than the blocks save"
    return None


def _size(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else tensor.numel() * tensor.element_size()


def _layout_bytes(layer: Any) -> int:
    return _size(layer.get_buffer("layout")) if is_sparse(layer) else 0


def bytes_of(layer: Any) -> int:
    scale = _scale_of(layer)
    return _size(layer.weight) + _layout_bytes(layer) + (0 if scale is None else _size(scale))


def model_bytes(model: nn.Module) -> int:
    return sum(map(_size, model.parameters())) + sum(map(_layout_bytes, model.modules()))


def _other_weights(model: nn.Module, linear: Iterable[nn.Module]) -> dict[str, int]:
    """The bytes of each parameter of two dimensions or more outside these layers, largest first."""
    inside = {module for layer in linear for module in layer.modules()}
    names: dict[Tensor, str] = {}
    for path, module in model.named_modules():
        if module not in inside:
            for name, parameter in module.named_parameters(path, recurse=False):
                if not is_lazy(parameter) and parameter.dim() > 1:
                    names.setdefault(parameter, name)
    return {names[weight]: _size(weight) for weight in sorted(names, key=_size, reverse=True)}


def dense_like(layer: BlockSparseLinear | QuantizedBlockSparseLinear) -> nn.Module:
    """The dense layer to take this one's place."""
    if type(layer).forward is not _stock_kind(layer).forward:
        raise TypeError(f"model has a {type(layer).__name__}, whose forward no dense layer has")
    dense: nn.Module = layer.to_dense()
    if _module.replaces_conv1d(layer):
        matrix = matrix_of(dense)
        dense = _conv1d_holding(matrix.detach().mT.contiguous(), matrix.requires_grad)
    dense.register_parameter("bias", layer.bias)
    return dense.train(layer.training)


def placeholder_like(layer: Any) -> nn.Module:
    """Like `dense_like`, but its parameters are views of one zero, and take no memory."""
    is_int8 = isinstance(layer, QuantizedBlockSparseLinear)
    zero = layer.weight.new_zeros((), dtype=layer.dtype if is_int8 else layer.weight.dtype)
    matrix = nn.Parameter(
        zero.expand(layer.layout.shape), _checkpoint.trains(layer, _trained_part(layer))
    )
    if isinstance(layer, _SPARSE_CONVOLUTIONS):
        dense = conv.from_parameters(layer, matrix, None)
    elif _module.replaces_conv1d(layer):
        dense = _conv1d_holding(matrix.detach().mT, matrix.requires_grad)
    else:
        dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
        dense.weight = matrix
    bias = nn.Parameter(zero.expand(layer.out_features), _checkpoint.trains(layer, "bias"))
    dense.register_parameter("bias", None if layer.bias is None else bias)
    return dense.train(layer.training)


def _conv1d_holding(weight: Tensor, trains: bool) -> nn.Module:
    conv1d = optional.require("transformers.pytorch_utils", "hf").Conv1D
    with torch.device("meta"):
        dense = conv1d(*weight.mT.shape)
    dense.weight = nn.Parameter(weight, trains)
    return dense
