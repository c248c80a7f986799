"""Keeps transformers' own loaders from opening a model that has patterns with dense attention.

They only warn of weights that they do not use. But they refuse an unknown activation, and quote it.
So config.json has advice in its place, and the activation under `_KEY`.
"""

from __future__ import annotations

from typing import Any, Collection

from .. import hf_config

_KEY = "popsparse_activation"
_ADVICE = "this model has attention patterns: load it with popsparse_py.ipu.from_pretrained"
_FIELDS = "hidden_act", "activation_function"  # BERT's and RoBERTa's, and GPT-2's


class _Guard:
    """Acts when `to_dict` copies the attributes of `config`. Pickles name this class."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self.config) in memo:  # the config itself is being copied
            return _Guard(memo[id(self.config)])
        field = _field_of(self.config)
        hf_config.add_entries(self.config, memo, {field: _ADVICE})
        return getattr(self.config, field)

    def __eq__(self, other: object) -> bool:  # configs compare their attributes
        return isinstance(other, _Guard)


def update_guards(models: Collection[Any], with_patterns: Collection[Any]) -> None:
    """Guards the configs of `with_patterns`, and of no other of these nested `models`."""
    hf_config.unshare_configs(models)
    for model in models:
        remove_guard(model.config)
    for config in (model.config for model in with_patterns):
        if _field_of(config):
            setattr(config, _KEY, _Guard(config))


def remove_guard(config: Any) -> None:
    saved = vars(config).pop(_KEY, None)
    if isinstance(saved, str):
        setattr(config, _field_of(config), saved)


def _field_of(config: Any) -> str:
    return next((field for field in _FIELDS if field in vars(config)), "")
