"""Marks the config of a converted transformers model, so that its folder names this package.

docs/formats.md describes the entries of config.json.
"""

from __future__ import annotations

import copy
from typing import Any, Collection, Iterator

from torch import nn

from .find_modules import is_config

QUANT_METHOD = "popsparse_py"
_GUARD_KEY, _WEIGHTS_KEY = "popsparse_layers", "transformers_weights"
# transformers only warns of an unknown quantizer, and `ignore_mismatched_sizes` then gives random
# layers. But it refuses this as the name of the weights' file, and quotes it.
_NEEDS_PACKAGE = (
    "this model has sparse or int8 layers: install popsparse_py, and call "
    "popsparse_py.hf.enable() before you load it"
)


class _Guard:
    """Writes `_WEIGHTS_KEY`, which `save_pretrained` would drop if it were an attribute.

    Pickled models name this class.
    """

    def __init__(self, config: Any) -> None:
        self.config = config

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self.config) in memo:  # the config itself is being copied
            return _Guard(memo[id(self.config)])
        add_entries(self.config, memo, {_WEIGHTS_KEY: _NEEDS_PACKAGE})
        return True

    def __eq__(self, other: object) -> bool:  # configs compare their attributes
        return isinstance(other, _Guard)


def add_entries(config: Any, memo: dict[int, Any], entries: dict[str, Any]) -> None:
    """Adds to the result of `config.to_dict`, from within its deep copy of the attributes."""
    memo.get(id(vars(config)), {}).update(entries)


def update_marks(models: Collection[Any], converted: Collection[Any]) -> None:
    """Marks the `converted` ones of these nested models, and no others."""
    if converted or any(_GUARD_KEY in vars(model.config) for model in models):
        unshare_configs(models)
    for model in models:
        unmark(model.config)
    for config in (model.config for model in converted):
        if getattr(config, "quantization_config", None) is None:  # or it is another library's
            config.quantization_config = {"quant_method": QUANT_METHOD}
            setattr(config, _GUARD_KEY, _Guard(config))


def unmark(config: Any) -> None:
    mark = getattr(config, "quantization_config", None)
    fields = mark if isinstance(mark, dict) else getattr(mark, "__dict__", {})
    if fields.get("quant_method") == QUANT_METHOD:
        del config.quantization_config
    remove_guard(config)


def remove_guard(config: Any) -> bool:
    """Lets transformers find the weights. Returns whether the config is of a converted model."""
    fields = vars(config)
    if QUANT_METHOD in str(fields.get(_WEIGHTS_KEY)):
        del fields[_WEIGHTS_KEY]
    return bool(fields.pop(_GUARD_KEY, False))


def configs_in(holder: Any) -> Iterator[Any]:
    """A config and those in it, or those of a model. Parts such as T5's encoder have copies."""
    if is_config(holder):
        yield holder
    for part in holder.modules() if isinstance(holder, nn.Module) else [holder]:
        for config in filter(is_config, list(vars(part).values())):
            yield from configs_in(config)


def unshare_configs(models: Collection[Any]) -> None:
    """A model holds the very config that it was built from, and so may another."""
    copies: dict[int, Any] = {}
    for module in {module for model in models for module in model.modules()}:
        for name, value in vars(module).items():
            if is_config(value):
                vars(module)[name] = copy.deepcopy(value, copies)
