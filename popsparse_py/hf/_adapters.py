"""LoRA on block-sparse layers. Importing this needs peft.

peft finds its targets by their classes. So while it works, a hollow dense layer stands in for each
sparse one, and the targets, the adapters and their saved form are those of the dense model.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Iterator

import peft
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, check_adapters_to_merge
from torch import nn

from .._convert.quantize import dequantized
from .._convert.replace import dense_like, is_sparse, placeholder_like, replace
from ..nn import QuantizedBlockSparseLinear

_Module: Any = nn.Module  # a mixin's other bases are unknown to the type checker
_STANDS_FOR = "popsparse_stands_for"  # an attribute, so that it follows into peft's copies
_PLAIN_STARTS = True, False, "gaussian"  # the values of `init_lora_weights` that read no weight


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    if not config.is_prompt_learning and any(map(is_sparse, model.modules())):
        _check_config(config)
    with _standing_in(model):
        adapted = peft.get_peft_model(model, config, *args, **kwargs)
    wrappers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BaseTunerLayer) and is_sparse(module.get_base_layer())
    }
    for name, wrapper in wrappers.items():
        if not isinstance(wrapper, _OnSparseLayer) and type(wrapper) not in _KINDS:
            adapted.unload()
            raise ValueError(
                f"layer {name!r} is block-sparse, so only target_modules may name it, and not "
                "target_parameters or trainable_token_indices"
            )
        wrapper.__class__ = _KINDS.get(type(wrapper), type(wrapper))
    for layer in model.modules():
        if isinstance(layer, QuantizedBlockSparseLinear):
            layer.straight_through = True
    return adapted


def _check_config(config: Any) -> None:
    if config.peft_type != peft.PeftType.LORA:
        refused = [type(config).__name__]
    else:
        variants = (x.name for x in dataclasses.fields(config) if x.metadata.get("is_lora_variant"))
        refused = [name for name in variants if getattr(config, name)]
        if config.init_lora_weights not in _PLAIN_STARTS:
            refused.append(f"init_lora_weights={config.init_lora_weights!r}")
    if refused:
        raise ValueError(
            f"block-sparse layers take plain LoRA, and not {' or '.join(refused)}: call ps.densify "
            "first, or name only dense layers and call peft's own get_peft_model"
        )


@contextlib.contextmanager
def _standing_in(model: nn.Module) -> Iterator[None]:
    stand_ins = {layer: placeholder_like(layer) for layer in model.modules() if is_sparse(layer)}
    for layer, stand_in in stand_ins.items():
        vars(stand_in)[_STANDS_FOR] = layer  # not as a child, which peft would see
    replace(model, stand_ins)
    try:
        yield
    finally:
        found = {x: name for name, x in model.named_modules() if _STANDS_FOR in vars(x)}
        replace(model, {stand_in: _layer_for(stand_in, name) for stand_in, name in found.items()})


def _layer_for(stand_in: Any, name: str) -> nn.Module:
    """The sparse layer, frozen as peft has frozen its stand-in."""
    layer = vars(stand_in)[_STANDS_FOR]
    if isinstance(layer, QuantizedBlockSparseLinear) and "modules_to_save" in name.split("."):
        layer = dequantized(layer)  # peft's copy, which is to train in full
    for key, parameter in layer.named_parameters():
        if parameter.is_floating_point():
            like = stand_in.bias if "bias" in key else stand_in.weight
            parameter.requires_grad_(like.requires_grad)
    return layer.train(stand_in.training)


class _OnSparseLayer(_Module):
    """Goes before one of peft's layers among the bases. Those take `weight` for a matrix."""

    base_layer: Any

    def update_layer(
        self, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any
    ) -> None:
        if is_sparse(self.base_layer):
            _check_config(config)
        with _standing_in(self):
            super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if is_sparse(self.base_layer) and self._has_any(adapter_names):
            raise ValueError(
                "an adapter is dense, so a block-sparse layer cannot hold it: use "
                "merge_and_unload, which makes the adapted layers dense"
            )
        super().merge(safe_merge, adapter_names)

    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> nn.Module:
        if merge:
            if is_sparse(self.base_layer) and self._has_any(adapter_names):
                self.base_layer = dense_like(self.base_layer)
            self.merge(safe_merge, adapter_names)
        return self.base_layer

    def _has_any(self, adapter_names: list[str] | None) -> bool:
        return any(name in self.lora_A for name in check_adapters_to_merge(self, adapter_names))


class SparseLinear(_OnSparseLayer, lora.Linear):
    pass


class SparseConv1d(_OnSparseLayer, lora.layer.Conv1d):
    pass


class SparseConv2d(_OnSparseLayer, lora.Conv2d):
    pass


class SparseConv3d(_OnSparseLayer, lora.Conv3d):
    pass


_KINDS = {
    kind.__bases__[1]: kind for kind in (SparseLinear, SparseConv1d, SparseConv2d, SparseConv3d)
}
