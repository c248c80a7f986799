"""Builds the dense, block-sparse or int8 counterpart of a layer, and swaps it into a model."""

from __future__ import annotations

import functools
from typing import Any, Mapping, TypeVar

import torch
from torch import Tensor, nn
from torch.ao.pruning import FakeSparsity
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from .._compat import modules
from .._utils import interrupts, optional
from ..layout import Layout
from ..nn import BlockSparseLinear, QuantizedBlockSparseLinear, _copying, _module, _optimizer_hooks
from ..nn import convolution as conv
from ..nn.embedding import QuantizedEmbedding
from . import find_modules, hf_checkpoint, hf_config, tables

Model = TypeVar("Model", bound=nn.Module)

# What a mask or a parametrization adds to a layer. The replacement holds their result.
MASK_NAMES = {"weight_orig", "weight_mask", "bias_orig", "bias_mask", "parametrizations"}

_SPARSE = BlockSparseLinear, QuantizedBlockSparseLinear
_SPARSE_CONVOLUTIONS = conv.BlockSparseConv1x1, conv.QuantizedBlockSparseConv1x1


def is_sparse(layer: nn.Module) -> bool:
    return isinstance(layer, _SPARSE)


def is_int8(layer: nn.Module) -> bool:
    return isinstance(layer, QuantizedBlockSparseLinear)


def is_converted(layer: nn.Module) -> bool:
    """Whether `layer` is one of ours: block-sparse, or an int8 embedding table."""
    return is_sparse(layer) or tables.is_int8(layer)


def is_dense(layer: nn.Module) -> bool:
    """Whether `layer` is a dense layer that has a block-sparse counterpart."""
    return isinstance(layer, (nn.Linear, find_modules.conv1d_class())) or conv.is_convertible(layer)


def candidates(model: nn.Module, convolutions: bool) -> dict[Any, list[str]]:
    """Each dense or sparse linear layer, and optionally each 1 x 1 convolution, with its names."""
    return {
        layer: names
        for layer, names in find_modules.names_of(model).items()
        if (convolutions if conv.is_1x1(layer) else is_dense(layer) or is_sparse(layer))
    }


def matrix_of(layer: nn.Module) -> Tensor:
    """The `[out, in]` weight of a dense layer."""
    weight = _copying.current_weight(layer)
    return weight.mT if find_modules.is_conv1d(layer) else weight.flatten(1)


def lost_behavior(layer: Any, *, for_inference: bool = False) -> str | None:
    """Describes what `layer` does that its replacement could not, if anything.

    A replacement takes the current value of a computed weight. That loses nothing under a pruning
    mask, nor under a parametrization if the layer will not train again.
    """
    stock = _stock_class(layer)
    # Convolutions do their work in `_conv_forward`.
    for name in ["forward", *(name for name in vars(stock) if name.endswith("_forward"))]:
        if getattr(getattr(layer, name), "__func__", None) is not getattr(stock, name):
            if stock is nn.Embedding and tables.is_scaled(layer):
                continue
            return f"this {type(layer).__name__} has a forward of its own"
    if stock is nn.Embedding and layer.max_norm is not None:
        return "it has a max_norm"
    chains = layer.parametrizations.values() if parametrize.is_parametrized(layer) else []
    is_mask = all(isinstance(step, FakeSparsity) for chain in chains for step in chain)
    if modules.has_norm_hook(layer) or not (is_mask or for_inference):
        return "it has a parametrization other than a mask"
    return None


def sparse_like(layer: Any, blocks: Tensor, layout: Layout) -> BlockSparseLinear:
    """The float replacement of `layer`, with the weight `blocks`, `[blocks, height, width]`."""
    weight = nn.Parameter(blocks, _copying.trains(layer))
    return _build(layer, BlockSparseLinear, conv.BlockSparseConv1x1, layout, weight)


def quantized_like(
    layer: nn.Module, weight: nn.Parameter, scale: nn.Parameter, layout: Layout, dtype: torch.dtype
) -> QuantizedBlockSparseLinear:
    """The int8 replacement of `layer`. `dtype` is the float dtype that it stands for."""
    classes = QuantizedBlockSparseLinear, conv.QuantizedBlockSparseConv1x1
    sparse = _build(layer, *classes, layout, weight, dtype)
    sparse.scale = scale
    return sparse


def dense_like(name: str, layer: Any) -> nn.Module:
    """The dense replacement of a converted layer, of the class that the model first had."""
    reason = lost_behavior(layer)
    if reason is not None:
        raise TypeError(f"cannot make layer {name!r} dense, since {reason}: remove that first")
    if tables.is_int8(layer):
        return tables.dense_like(layer)
    return _dense(layer, layer.to_dense().weight.detach().flatten(1), contiguous=True)


def placeholder_like(layer: Any) -> nn.Module:
    """A dense layer of the same shape and dtype, whose weight is a view of one zero."""
    if tables.is_int8(layer):
        return tables.placeholder_like(layer)
    zero = layer.weight.new_zeros((), dtype=layer.dtype if is_int8(layer) else layer.weight.dtype)
    return _dense(layer, zero.expand(layer.layout.shape), contiguous=False)


def replace(model: Any, replacements: Mapping[Any, Any], update_format: bool = True) -> None:
    """Swaps each layer for its replacement, which takes over its hooks and custom attributes.

    Every check comes first, so an error leaves the model unchanged. `update_save_format` is slow on
    a part of a model, so a caller that goes part by part turns it off, and calls it at the end.
    """
    if not replacements:
        update_save_format(model)  # its layers or its config may have come from elsewhere
        return
    if model in replacements and not (is_sparse(model) and is_sparse(replacements[model])):
        raise TypeError(
            f"model must contain the layers to replace, but is itself a {type(model).__name__}: "
            "use BlockSparseLinear.from_dense and to_dense, or put it in an nn.Sequential"
        )
    names = find_modules.names_of(model)
    if any(isinstance(module, DistributedDataParallel) for module in names):
        raise TypeError(
            "model must not be wrapped in DistributedDataParallel, which would not reduce the "
            "new weights: convert it first, and then wrap it"
        )
    if find_modules.has_adapters(model) and not all(map(is_converted, replacements)):
        raise ValueError(
            "model has peft adapters, which need their dense layers: call merge_and_unload "
            "first, or make the base model sparse and then call ps.hf.get_peft_model"
        )
    custom = {old: _custom_names(old) for old in replacements}
    for old, new in replacements.items():
        for member in set(custom[old]).intersection(dir(new)):
            raise ValueError(
                f"cannot replace layer {names[old][0]!r}: {type(new).__name__} has its own use "
                f"for the attribute {member!r}, so rename or delete that attribute first"
            )

    for old, new in replacements.items():
        _carry_over(names[old][0], old, new, custom[old])
        modules.move_hooks(old, new, owner=old if old is model else new)
        if old is model:  # it has no parent in which to swap it
            _module.replace_in_place(old, new)

    def commit() -> None:
        swap(model, replacements)
        hf_checkpoint.untie(model, [new for old, new in replacements.items() if is_dense(old)])
        if update_format:
            update_save_format(model)

    interrupts.run_to_completion(commit)


def update_save_format(model: nn.Module) -> None:
    """Tells each transformers model in or around `model` which of its layers are converted."""
    layers = {
        owner: [name for name, layer in owner.named_modules() if is_converted(layer)]
        for owner in find_modules.pretrained_models(model)
    }
    for owner, names in layers.items():
        hf_checkpoint.choose_save_format(owner, names)
    hf_config.update_marks(layers, [owner for owner, names in layers.items() if names])


def swap(model: nn.Module, replacements: Mapping[Any, Any]) -> None:
    """Swaps modules under every name that they have, with no checks."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):  # `named_children` skips repeats
            if child in replacements:
                setattr(parent, name, replacements[child])


def follow_upcast(model: nn.Module) -> None:
    """Finishes the work of peft's `prepare_model_for_kbit_training` on int8 layers.

    That function freezes each parameter and casts its `.data` to float32. An int8 layer with no
    bias has nothing to cast, so it would still give a half-precision dense layer.
    """
    matrices = (x for name, x in model.named_parameters() if x.dim() > 1 and "lora_" not in name)
    if {x.dtype for x in matrices if x.is_floating_point()} == {torch.float32}:
        layer: Any
        for layer in filter(is_int8, model.modules()):
            if layer.bias is None and not layer.scale.requires_grad:
                layer.to(torch.promote_types(layer.dtype, torch.float32))


def _stock_class(layer: nn.Module) -> Any:
    classes = *_SPARSE_CONVOLUTIONS, *_SPARSE, *conv.KINDS, find_modules.conv1d_class(), nn.Linear
    return next(
        each for each in (*classes, QuantizedEmbedding, nn.Embedding) if isinstance(layer, each)
    )


def _custom_names(layer: nn.Module) -> list[str]:
    """The attributes, tensors and children of `layer` that a new layer of its kind lacks."""
    names = *vars(layer), *layer._parameters, *layer._buffers, *layer._modules
    return [name for name in names if name not in _stock_names(_stock_class(layer))]


@functools.lru_cache(None)
def _stock_names(stock: Any) -> set[str]:
    third: Any = [1] if stock in conv.KINDS else []  # the kernel size, or the layout
    third = [Layout.from_block_mask([[True]], 1)] if issubclass(stock, _SPARSE) else third
    with torch.device("meta"):
        return {*dir(stock(1, 1, *third)), *MASK_NAMES}


def _carry_over(name: str, old: Any, new: Any, custom: list[str]) -> None:
    """Gives `new` the `custom` members of the layer `old`, and those of its weight."""
    for member in custom:
        if member in old._buffers:
            new.register_buffer(member, old._buffers[member], member in old.state_dict())
        elif member in vars(old):
            vars(new)[member] = vars(old)[member]
        else:
            setattr(new, member, getattr(old, member))
    if isinstance(old.weight, nn.Parameter):
        for member, value in {**vars(old.weight), **modules.gradient_hooks(old.weight)}.items():
            setattr(new.weight, member, value)
    before, after = set(old.parameters()), set(new.parameters())
    for parameter in before - after:
        _optimizer_hooks.note_replaced(parameter, name, after - before)


def _build(
    layer: Any, linear: Any, convolution: Any, layout: Layout, weight: Any, dtype: Any = None
) -> Any:
    if isinstance(layer, (*conv.KINDS, *_SPARSE_CONVOLUTIONS)):
        linear = functools.partial(convolution, **conv.geometry(layer))
    is_conv1d = layer._replaces_conv1d if is_sparse(layer) else find_modules.is_conv1d(layer)
    bias = _copying.lasting_bias(layer)
    sparse = _module.from_parameters(linear, layout, weight, bias, is_conv1d, dtype)
    return sparse.train(layer.training)


def _dense(layer: Any, matrix: Tensor, contiguous: bool) -> nn.Module:
    """A dense layer with the weight `matrix`, `[out, in]`, and the bias of the sparse `layer`."""
    dense = layer._dense_like(matrix)
    if layer._replaces_conv1d:
        with torch.device("meta"):
            dense = optional.require("transformers.pytorch_utils", "hf").Conv1D(*matrix.shape)
        matrix = matrix.mT.contiguous() if contiguous else matrix.mT
        dense.weight = nn.Parameter(matrix, _copying.trains(layer))
    dense.register_parameter("bias", _copying.lasting_bias(layer))
    return dense.train(layer.training)
