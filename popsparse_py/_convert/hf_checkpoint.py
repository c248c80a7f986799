"""Deals with the renaming that transformers' `save_pretrained` applies to a `state_dict`.

It writes a model as first released: with other names, fused projections, or a tensor per expert.
"""

from __future__ import annotations

import copy
from typing import Any, Iterable, Mapping, NoReturn

import torch
from torch import Tensor, nn

from .find_modules import is_pretrained


def choose_save_format(model: Any, sparse: list[str]) -> None:
    """Makes `save_pretrained` write the model's own keys if it would garble a `sparse` layer.

    That is the effect of `save_original_format=False`. It ends when those layers are dense again.
    """
    if "_dense_weight_conversions" in vars(model):
        model._weight_conversions = vars(model).pop("_dense_weight_conversions")
    if sparse and not _survives_saving(model, sparse):
        model._dense_weight_conversions = getattr(model, "_weight_conversions", None)
        model._weight_conversions = []


def _survives_saving(model: Any, layers: list[str]) -> bool:
    """Whether the tensors of these layers are saved untouched, under keys that lead back here."""
    keys = [f"{layer}.{name}" for layer in layers for name in ("weight", "layout", "scale")]
    try:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(model, {x: torch.empty(0, device="meta") for x in keys})
        return sorted(own_keys(model, saved).values()) == sorted((key, False) for key in keys)
    except Exception:  # each conversion fails in its own way, and transformers 4 has none
        return False


def restore(
    model: nn.Module, state_dict: Mapping[str, Tensor], own: Mapping[str, Any]
) -> Mapping[str, Tensor]:
    """Undoes what `save_pretrained` did to `state_dict`. `own` is the model's own state."""
    if not is_pretrained(model):
        return state_dict
    known = _known_keys(own)
    if not known.issuperset(state_dict):
        state_dict = _from_original_format(model, state_dict, known)
    # Tensors that the model computes when it is built, such as Marian's position tables.
    omitted = own.keys() & (getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {**{key: own[key] for key in omitted}, **state_dict} if omitted else state_dict


def own_keys(
    model: Any, keys: Iterable[str], key_mapping: Mapping[str, str] | None = None
) -> dict[str, tuple[str, bool]]:
    """Maps each saved key to the model's key, and to whether its tensor is merged or split.

    Like `from_pretrained`, this adds or drops the base model's prefix to suit the model's head.
    """
    from transformers import core_model_loading as loading

    known = _known_keys(model.state_dict())
    context = model.base_model_prefix, dict.fromkeys(known, True)
    rules = _rules(model, key_mapping)
    found = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # some rules depend on the order
        name, source = loading.rename_source_key(key, *rules, *context)
        if name not in known and key in known:
            name, source = loading.rename_source_key(key, [], [], *context)
        found[key] = name, source is not None
    return found


def refuse_rearranged(key: str) -> NoReturn:
    raise ValueError(
        f"cannot load {key}: save_pretrained merged or split this sparse layer as if it were "
        "dense. Save the model again, with save_original_format=False"
    )


def _known_keys(own: Mapping[str, Any]) -> set[str]:
    """The model's keys, and those that it would have with int8 layers."""
    prefixes = [key[: -len("weight")] for key in own if key.endswith("weight")]
    return {*own, *(prefix + name for prefix in prefixes for name in ("layout", "scale"))}


def _rules(model: Any, key_mapping: Mapping[str, str] | None = None) -> tuple[list[Any], list[Any]]:
    """The rules that rename a saved tensor, and those that also merge, split or transpose it."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    return (
        [rule for rule in rules if isinstance(rule, loading.WeightRenaming)],
        [rule for rule in rules if isinstance(rule, loading.WeightConverter)],
    )


def _from_original_format(
    model: Any, state_dict: Mapping[str, Tensor], known: set[str]
) -> dict[str, Tensor]:
    from transformers import core_model_loading as loading

    renamings, converters = _rules(model)
    converter_of = {source: rule for rule in converters for source in rule.source_patterns}
    keys = sorted(state_dict, key=loading.dot_natural_key)  # expert 2 before expert 10
    targets = {key: loading.rename_source_key(key, renamings, converters) for key in keys}
    names = {name for name, _ in targets.values()}
    restored: dict[str, Tensor] = {}
    pending: dict[str, Any] = {}
    for key, (name, source) in targets.items():
        if name not in known:
            restored[key] = state_dict[key]
        elif source is None:
            restored[name] = state_dict[key]
        elif name.rpartition(".")[0] + ".layout" in names:
            refuse_rearranged(key)
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(converter_of[source])
            pending[name].add_tensor(name, key, source, state_dict[key])
    for name, converter in pending.items():
        for key, value in converter.convert(name, model=model, config=model.config).items():
            restored[key] = value[0] if isinstance(value, list) else value
    return restored
