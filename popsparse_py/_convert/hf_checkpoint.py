"""Deals with the renaming that transformers' `save_pretrained` applies to a `state_dict`.

It writes a model as first released: with other names, fused projections, or a tensor per expert.
"""

from __future__ import annotations

import copy
from typing import Any, Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from .find_modules import is_pretrained

MARKERS = ".layout", ".absmax"  # the key that only a sparse layer has, and only an int8 table
SHAPE_CHECK = "popsparse_py_shape_check"  # the pattern of the conversion in hf/_unmarked.py
_ADDED = "layout", "scale", "absmax"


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
    keys = [f"{layer}.{name}" for layer in layers for name in ("weight", *_ADDED)]
    try:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(model, {x: torch.empty(0, device="meta") for x in keys})
        return {name for name, _, _ in own_keys(model, saved).values()} == set(keys)
    except Exception:  # each conversion fails in its own way, and transformers 4 has none
        return False


def restore(
    model: nn.Module, state_dict: Mapping[str, Tensor], own: Mapping[str, Any]
) -> Mapping[str, Tensor]:
    """Undoes what `save_pretrained` did to `state_dict`. `own` is the model's own state."""
    if not is_pretrained(model):
        return state_dict
    if not _known_keys(own).issuperset(state_dict):
        state_dict = _from_original_format(model, state_dict)
    # Tensors that the model computes when it is built, such as Marian's position tables.
    omitted = own.keys() & (getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {**{key: own[key] for key in omitted}, **state_dict} if omitted else state_dict


def own_keys(
    model: Any, keys: Iterable[str], key_mapping: dict[str, str] | None = None, rules: Any = None
) -> dict[str, tuple[str, str | None, Any]]:
    """Finds the model's key for each saved key, as `from_pretrained` does.

    `rules` are transformers' conversions, by default those for this model and `key_mapping`.

    Returns:
        By saved key: the model's key and, for a tensor that is to be merged, split or transposed,
            the pattern that matched it and that pattern's converter.

    Raises:
        ValueError: If a sparse layer's tensors were merged or split when they were saved.
    """
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    if rules is None:
        rules = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    rules = [rule for rule in rules if rule.source_patterns != [SHAPE_CHECK]]
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of: Any = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known = _known_keys(model.state_dict())
    context = model.base_model_prefix, dict.fromkeys(known, True)
    found = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # expert 2 before expert 10
        name, pattern = loading.rename_source_key(key, renamings, converters, *context)
        if name not in known:
            name, pattern = key, None
        found[key] = name, pattern, converter_of.get(pattern)
    names = {name for name, _, _ in found.values()}
    for key, (name, pattern, _) in found.items():
        if pattern is not None and any(name.rpartition(".")[0] + x in names for x in MARKERS):
            raise ValueError(
                f"cannot load {key}: save_pretrained merged or split this sparse layer as if it "
                "were dense. Save the model again, with save_original_format=False"
            )
    return found


def _known_keys(own: Mapping[str, Any]) -> set[str]:
    """The model's keys, and those that it would have with int8 layers."""
    prefixes = [key[: -len("weight")] for key in own if key.endswith("weight")]
    return {*own, *(prefix + name for prefix in prefixes for name in _ADDED)}


def _from_original_format(model: Any, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    restored, pending = {}, {}
    for key, (name, pattern, converter) in own_keys(model, state_dict).items():
        if pattern is None:
            restored[name] = state_dict[key]
            continue
        if name not in pending:
            pending[name] = copy.deepcopy(converter)
        pending[name].add_tensor(name, key, pattern, state_dict[key])
    for name, converter in pending.items():
        for key, value in converter.convert(name, model=model, config=model.config).items():
            restored[key] = value[0] if isinstance(value, list) else value
    return restored


def untie(model: nn.Module, layers: Collection[Any]) -> None:
    """Keeps transformers from tying these converted layers to other modules, such as embeddings.

    The config stays as it is, since `tie_word_embeddings` also changes what some models compute.
    """
    owner: Any
    for owner in filter(is_pretrained, model.modules()):
        ties, names = getattr(owner, "all_tied_weights_keys", {}), dict(owner.named_modules())

        def is_converted(key: str, names: Any = names) -> bool:
            return names.get(key.rpartition(".")[0]) in layers

        broken = {key for key, source in ties.items() if is_converted(key) != is_converted(source)}
        if broken:
            own = owner.get_expanded_tied_weights_keys().items()
            owner._tied_weights_keys = {key: source for key, source in own if key not in broken}
            owner.all_tied_weights_keys = {x: y for x, y in ties.items() if x not in broken}
        for key in filter(is_converted, broken | {ties[key] for key in broken}):
            path, _, name = key.rpartition(".")
            if name == "bias":  # saving refuses a tensor that is shared and not tied
                names[path].bias = copy.deepcopy(names[path].bias)
