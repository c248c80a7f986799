"""What is special about the models of transformers: their heads, and how they are saved."""

from __future__ import annotations

import contextlib
import copy
import sys
from typing import Any, Iterable, Mapping, NoReturn, cast

from torch import Tensor, nn


def output_heads(model: nn.Module) -> set[nn.Module]:
    """The layers that give a score for each token, in any transformers model inside `model`."""
    heads = set()
    for module in filter(_is_pretrained, model.modules()):
        with contextlib.suppress(AttributeError, NotImplementedError):  # a model with no tokens
            heads.add(cast(Any, module).get_output_embeddings())
    return heads - {None}


def _is_pretrained(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def restore(
    model: nn.Module, state_dict: Mapping[str, Tensor], own: Mapping[str, Any]
) -> Mapping[str, Tensor]:
    """Undoes what `save_pretrained` did to `state_dict`, to match `own`, the model's."""
    if not _is_pretrained(model):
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
    """The model's key for each saved one, as `from_pretrained` finds it, and if it is rearranged.

    That also adds or drops the name of the base model, for a class with or without a head.
    """
    from transformers import core_model_loading as loading

    known = _known_keys(model.state_dict())
    context = model.base_model_prefix, dict.fromkeys(known, True)
    rules = _rules(model, key_mapping)
    found = {}
    for key in keys:
        name, source = loading.rename_source_key(key, *rules, *context)
        if name not in known and key in known:
            name, source = loading.rename_source_key(key, [], [], *context)
        found[key] = name, source is not None
    return found


def refuse_rearranged(key: str) -> NoReturn:
    raise ValueError(
        f"cannot load {key}: save_pretrained rearranges the linear layers of this "
        "architecture as if they were dense, unless it is given save_original_format=False"
    )


def _known_keys(own: Mapping[str, Any]) -> set[str]:
    """The model's keys, and those that it would have with int8 layers."""
    prefixes = [key[: -len("weight")] for key in own if key.endswith("weight")]
    return {*own, *(prefix + name for prefix in prefixes for name in ("layout", "scale"))}


def _rules(model: Any, key_mapping: Mapping[str, str] | None = None) -> tuple[list[Any], list[Any]]:
    """Those that rename a saved tensor, and those that also merge, split or transpose it."""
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
    """A model is saved as it was first released: with other names, or a tensor for each expert."""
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
