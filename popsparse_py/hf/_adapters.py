"""LoRA on block-sparse layers. Importing this needs peft.

peft finds its targets by their classes. So while it adds an adapter, a dense placeholder stands in
for each sparse layer, and the targets, the adapters and their saved form are the dense model's.
Pickled models name this module, its classes and the functions that override peft's methods.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, Callable, Iterator

import peft
from peft.tuners import lora
from peft.tuners.tuners_utils import (
    BaseTuner,
    BaseTunerLayer,
    check_adapters_to_merge,
    check_target_module_exists,
)
from torch import nn

from .._convert import find_modules, replace, tables
from .._convert.quantize import dequantized
from .._convert.replace import is_converted, is_int8

_Module: Any = nn.Module  # a mixin's other bases are unknown to the type checker
_STANDS_FOR = "popsparse_stands_for"  # an attribute, so that peft's deep copies have it too
_PLAIN_INITS = True, False, "gaussian"  # the values of `init_lora_weights` that read no weight


@functools.lru_cache(None)
def register() -> None:
    """Routes each tuner in peft's table, by which all of its loaders build them, through ours."""
    for method, tuner in peft.PEFT_TYPE_TO_TUNER_MAPPING.items():
        if issubclass(tuner, BaseTuner):  # and not a prompt's encoder
            members = {"__new__": _new_tuner, "__module__": __name__}
            peft.PEFT_TYPE_TO_TUNER_MAPPING[method] = type(tuner.__name__, (tuner,), members)


def _new_tuner(
    entry: Any, model: Any, peft_config: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Builds an instance of peft's own class, which the table's `entry` derives from."""
    build = functools.partial(entry.__base__, model, peft_config, adapter_name, *args, **kwargs)
    if not any(map(is_converted, model.modules())):
        return build()
    config = peft_config[adapter_name] if isinstance(peft_config, dict) else peft_config
    with _placeholders(model, config):
        tuner = build()
    _adopt_wrappers(model, undo=tuner.unload)
    # Every later adapter comes this way.
    vars(tuner)["inject_adapter"] = functools.partial(_inject_adapter, tuner)
    vars(tuner)["merge_and_unload"] = functools.partial(_merge_and_unload, tuner)
    return tuner


def get_peft_model(model: nn.Module, config: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(is_converted, model.modules())):
        return peft.get_peft_model(model, config, *args, **kwargs)
    register()
    with _placeholders(model, config) if config.is_prompt_learning else contextlib.nullcontext():
        adapted = peft.get_peft_model(model, config, *args, **kwargs)
    # On the instance, since peft has a class for each task.
    vars(adapted)["load_adapter"] = functools.partial(_load_adapter, adapted)
    if config.is_prompt_learning:
        vars(adapted)["add_adapter"] = functools.partial(_add_prompt, adapted)
    return adapted


def _inject_adapter(tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    with _placeholders(model, tuner.peft_config[adapter_name]):
        type(tuner).inject_adapter(tuner, model, adapter_name, *args, **kwargs)
    _adopt_wrappers(model, undo=lambda: tuner.delete_adapter(adapter_name))


def _load_adapter(model: Any, model_id: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """Makes the adapter's copy of a sparse layer dense, if it was trained on a dense model."""
    try:
        return type(model).load_adapter(model, model_id, adapter_name, *args, **kwargs)
    except KeyError as error:  # peft looks up each entry of its copy in the saved adapter
        copies = {
            name.replace(f".modules_to_save.{adapter_name}", "") + ".layout": (name, layer)
            for name, layer in model.named_modules()
            if replace.is_sparse(layer) and f".modules_to_save.{adapter_name}." in f"{name}."
        }
        if error.args[0] not in copies:
            raise
        name, layer = copies[error.args[0]]
    replace.replace(model, {layer: replace.dense_like(name, layer)})
    return _load_adapter(model, model_id, adapter_name, *args, **kwargs)


def _merge_and_unload(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    replace.follow_upcast(tuner)
    try:
        return type(tuner).merge_and_unload(tuner, *args, **kwargs)
    finally:  # a merge that fails has made its first layers dense
        replace.update_save_format(tuner.model)


def _add_prompt(model: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> None:
    with _placeholders(model, peft_config):
        type(model).add_adapter(model, adapter_name, peft_config, *args, **kwargs)


def _adopt_wrappers(model: nn.Module, undo: Callable[[], Any]) -> None:
    """Gives peft's new wrappers of sparse layers our classes. Refuses those that have none."""
    foreign: dict[str, Any] = {}
    for name, wrapper in model.named_modules():
        if isinstance(wrapper, BaseTunerLayer) and is_converted(wrapper.get_base_layer()):
            wrapper.__class__ = _CLASSES.get(type(wrapper), type(wrapper))
            if not isinstance(wrapper, _OnSparseLayer):
                foreign[name] = wrapper
    if foreign:
        undo()
        replace.swap(model, {wrapper: wrapper.base_layer for wrapper in foreign.values()})
        raise ValueError(
            f"layer {min(foreign)!r} is block-sparse, so only target_modules may name it, and not "
            "target_parameters or trainable_token_indices"
        )


def _may_target(config: Any, name: str) -> bool:
    """Without names, peft chooses the targets itself."""
    targets = getattr(config, "target_modules", None)
    if targets is None or (isinstance(targets, str) and targets.lower() == "all-linear"):
        return True
    return bool(check_target_module_exists(config, name.replace(".base_layer", "")))


def _check_config(config: Any) -> None:
    if config.peft_type != peft.PeftType.LORA:
        refused = [type(config).__name__]
    else:
        variants = (x.name for x in dataclasses.fields(config) if x.metadata.get("is_lora_variant"))
        refused = [name for name in variants if getattr(config, name)]
        if config.init_lora_weights not in _PLAIN_INITS:
            refused.append(f"init_lora_weights={config.init_lora_weights!r}")
    if refused:
        raise ValueError(
            f"block-sparse layers take plain LoRA, and not {' or '.join(refused)}: call ps.densify "
            "first, or name only dense layers in target_modules"
        )


@contextlib.contextmanager
def _placeholders(model: nn.Module, config: Any) -> Iterator[None]:
    """Hides the sparse layers behind dense placeholders while peft adds the adapter `config`."""
    sparse: dict[Any, str] = {x: name for name, x in model.named_modules() if is_converted(x)}
    if not config.is_prompt_learning and any(_may_target(config, x) for x in sparse.values()):
        _check_config(config)
    replace.follow_upcast(model)
    placeholders = {layer: replace.placeholder_like(layer) for layer in sparse}
    for layer, placeholder in placeholders.items():
        vars(placeholder)[_STANDS_FOR] = layer  # not as a child, which peft would see
    replace.swap(model, placeholders)
    try:
        yield
    finally:
        found = [(name, x) for name, x in model.named_modules() if _STANDS_FOR in vars(x)]
        replace.swap(model, {x: _sparse_layer(name, x) for name, x in found})
    for layer in filter(is_int8, sparse):
        layer.straight_through = True


def _sparse_layer(name: str, placeholder: Any) -> nn.Module:
    """The layer behind `placeholder`, with the `requires_grad` and mode that peft gave that."""
    layer = vars(placeholder)[_STANDS_FOR]
    has_integers = is_int8(layer) or tables.is_int8(layer)
    if has_integers and find_modules.is_adapter_copy(name):  # it is to train in full
        holder = nn.Sequential(layer)
        replace.replace(holder, {layer: dequantized(layer)})
        layer = holder[0]
    for key, parameter in layer.named_parameters():
        if parameter.is_floating_point():
            like = placeholder.bias if "bias" in key else placeholder.weight
            parameter.requires_grad_(like.requires_grad)
    return layer.train(placeholder.training)


class _OnSparseLayer(_Module):
    """A mixin for peft's LoRA layers, whose merging treats `weight` as a matrix."""

    base_layer: Any

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if is_converted(self.base_layer) and self._has_unmerged(adapter_names):
            raise ValueError(
                "an adapter is dense, so a block-sparse layer cannot hold it: use "
                "merge_and_unload, which makes the adapted layers dense, or call ps.densify first"
            )
        super().merge(safe_merge, adapter_names)

    def unload_and_optionally_merge_module(
        self, merge: bool, safe_merge: bool, adapter_names: list[str] | None
    ) -> nn.Module:
        if merge:
            if is_converted(self.base_layer) and self._has_unmerged(adapter_names):
                dense = replace.dense_like("base_layer", self.base_layer)
                replace.replace(self, {self.base_layer: dense}, update_format=False)
            self.merge(safe_merge, adapter_names)
        return self.base_layer

    def _has_unmerged(self, adapter_names: list[str] | None) -> bool:
        return any(name in self.r for name in check_adapters_to_merge(self, adapter_names))


class SparseLinear(_OnSparseLayer, lora.Linear):
    pass


class SparseConv1d(_OnSparseLayer, lora.layer.Conv1d):
    pass


class SparseConv2d(_OnSparseLayer, lora.Conv2d):
    pass


class SparseConv3d(_OnSparseLayer, lora.Conv3d):
    pass


class Int8Embedding(_OnSparseLayer, lora.Embedding):
    pass


_CLASSES = {x.__bases__[1]: x for x in _OnSparseLayer.__subclasses__()}
