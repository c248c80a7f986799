"""Shrinks a default config, and those nested in it."""

import copy
import dataclasses
import re

from transformers import PreTrainedConfig

from .sizes import DEPTH, HEADS, VOCABULARY, WIDTH, limit_for
from .special_configs import SETTINGS

PATCHES_A_SIDE = 4
_COMMON = {field.name for field in dataclasses.fields(PreTrainedConfig)} - {"is_encoder_decoder"}
_PER_LAYER = re.compile(r".*(types?|_per_layer|_list|_pattern|rope_layers|rope_theta|_windows)")


def tiny_config(default, overrides=None):
    """`overrides` are the special cases of the config that holds this one."""
    special = copy.deepcopy({**SETTINGS.get(default.model_type, {}), **(overrides or {})})
    fields = [x for x in dataclasses.fields(default) if x.init and x.name not in _COMMON]
    values = {x.name: vars(default).get(x.name, x.default) for x in fields}
    settings = {}
    for field in fields:
        name, value = field.name, values[field.name]
        if isinstance(value, PreTrainedConfig):
            if not isinstance(special.get(name), PreTrainedConfig):
                settings[name] = tiny_config(value, special.pop(name, None))
        elif field.default is not None:  # otherwise the config derives it from the others
            settings[name] = _shrunk(name, value)
    if "kv_lora_rank" in values:  # latent attention has a key for each head
        settings["num_key_value_heads"] = HEADS
    settings.update(_one_layer_of_each_kind(values))
    settings.update(_small_image(values))
    return type(default)(**{**settings, **special})


def _shrunk(name, value):
    if isinstance(value, (list, tuple)) and value and name.endswith(("_id", "_ids")):
        return type(value)(_shrunk(name, item) for item in value)
    if name == "intermediate_size" and isinstance(value, list):
        return WIDTH
    if name in ("attn_logit_softcapping", "attention_logit_cap") and value:
        return 2.0  # the usual 50 would leave small scores as they are
    if type(value) is not int:
        return value
    if re.fullmatch(r".*_(token_id|token_index|pad_id)", name) and value >= VOCABULARY // 2:
        # The texts use the lower half, so they hold no placeholder for an image.
        return VOCABULARY // 2 + value % (VOCABULARY // 2)
    limit = limit_for(name)
    return value if limit is None else min(value, limit)


def _one_layer_of_each_kind(values):
    depth_name = next((name for name in values if re.fullmatch(DEPTH, name)), None)
    depth = values.get(depth_name)
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, (list, tuple)) and len(value) == depth and _PER_LAYER.fullmatch(name)
    }
    if not lists:
        return {}
    kinds = [repr(layer) for layer in zip(*lists.values())]
    kept = sorted({kinds.index(kind) for kind in kinds})
    kept = kept if len(kept) > 1 else kept * 2
    settings = {name: [_shrunk(name, value[n]) for n in kept] for name, value in lists.items()}
    return {**settings, depth_name: len(kept)}


def _small_image(values):
    patch, image = values.get("patch_size"), values.get("image_size")
    if not isinstance(patch, int) or image is None:
        return {}
    side = PATCHES_A_SIDE * patch
    return {"image_size": side if isinstance(image, int) else type(image)([side, side])}
