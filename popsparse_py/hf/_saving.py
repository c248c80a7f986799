"""Registers settings with transformers, and carries them through config.json and pickles.

transformers reads `attn_implementation` from config.json, but never writes it. Nor does it tell
anyone of `set_attn_implementation`. So each model's config gets an attribute of that name whose
value is worked out when the config is serialized. docs/formats.md describes the result.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
import os
from typing import Any

from torch import nn

from .._compat.tracing import is_compiling
from .._convert import find_modules, hf_config
from . import _layer_roles, _speculation
from ._attention import forward, mask, registry
from ._attention.registry import REGISTERED, Settings

_KEY, _RECORD = "attn_implementation", "popsparse_py"
_ADVICE = "(load it after popsparse_py.hf.enable(), or with popsparse_py.hf.from_pretrained)"
_HUB_OPTIONS = "cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token"
_WATCHED: set[str] = set()  # what the settings so far need of every model


def install(settings: Settings, *, with_name: bool = True) -> str:
    """Registers the settings under their name, and under the name that a saved folder holds.

    Returns the second if there is one, since no later registration changes what it means.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    entries = [settings] if with_name or settings.record is None else []
    if settings.record is not None:
        entries.append(copy.copy(settings))
        entries[-1].name = _saved_name(settings)
    for entry in entries:
        REGISTERED[entry.name] = entry
        AttentionInterface.register(entry.name, functools.partial(forward.forward, entry))
        AttentionMaskInterface.register(entry.name, functools.partial(_create_mask, entry.name))
    if not _WATCHED:
        nn.modules.module.register_module_module_registration_hook(_on_new_submodule)
    counts_drafts = settings.uniform is None or settings.uniform.depends_on_call()
    needs = {"configs", "drafts"} if counts_drafts else {"configs"}
    if not needs <= _WATCHED:
        _WATCHED.update(needs)
        _watch(find_modules.live_models())
    return entries[-1].name


def restore_config(config: Any) -> None:
    """Gives a loaded config its saved attention, wherever the caller named no other."""
    for part in hf_config.configs_in(config):
        saved, name = vars(part).pop(_RECORD, None), part._attn_implementation
        if saved is not None and (name is None or str(name).endswith(_ADVICE)):
            part._attn_implementation_internal = _install_saved(saved)  # not on its sub-configs


def restore_folder(path: str | os.PathLike[str], options: dict[str, Any]) -> None:
    """Registers what a folder holds, since another library's quantizer may displace ours."""
    from transformers import PreTrainedConfig

    source = options["config"] if isinstance(options.get("config"), (str, os.PathLike)) else path
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    try:
        entries = [PreTrainedConfig.get_config_dict(source, **hub)[0]]
    except OSError:  # the loader reports it, unless it needs no config.json
        return
    for entry in entries:
        if entry.get(_RECORD) is not None:
            _install_saved(entry[_RECORD])
        entries += [x for x in entry.values() if isinstance(x, dict)]


def _install_saved(saved: Any) -> str:
    if isinstance(saved, str):  # the name of settings that hold a function, which never loads
        return saved
    try:
        return install(Settings.from_json(saved), with_name=False)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"cannot restore the attention in config.json ({error}): call ps.hf.register, "
            "and pass its name as attn_implementation"
        ) from error


def _saved_name(settings: Settings) -> str:
    """A name for exactly these settings. transformers' error for an unknown name quotes it."""
    if settings.record is None:
        return (
            f"{settings.name} (it holds a function, which is not saved: call "
            "popsparse_py.hf.register, and pass attn_implementation yourself)"
        )
    digest = hashlib.sha256(json.dumps(settings.record, sort_keys=True).encode()).hexdigest()[:12]
    return f"{settings.record['name']} {digest} {_ADVICE}"


def _names(config: Any) -> dict[str, Any] | None:
    """A tree, since loading sets the attention of sub-configs from the top one."""
    settings = registry.of_config(config)
    names: dict[str, Any] = {"": settings and _saved_name(settings)}
    names.update({key: _names(part) for key, part in _sub_configs(config).items()})
    return {key: value for key, value in names.items() if value is not None} or None


def _sub_configs(config: Any) -> dict[str, Any]:
    parts = {key: getattr(config, key, None) for key in getattr(config, "sub_configs", ())}
    return {key: part for key, part in parts.items() if hasattr(part, "sub_configs")}


class _LiveEntry:
    """Stands for `_names(config)`, which takes its place when `to_dict` copies the attributes."""

    def __init__(self, config: Any) -> None:
        self.config = config

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self.config) in memo:  # the config itself is being copied
            return _LiveEntry(memo[id(self.config)])
        names, settings = _names(self.config), registry.of_config(self.config)
        entries: dict[str, Any] = (
            {"quantization_config": {"quant_method": hf_config.QUANT_METHOD}} if names else {}
        )
        if settings is not None:
            entries[_RECORD] = copy.deepcopy(settings.record) or _saved_name(settings)
        hf_config.add_entries(self.config, memo, entries)
        return names

    def __reduce__(self) -> tuple[Any, ...]:
        if _names(self.config) is None:  # so the pickle opens without this package
            return dict, ()
        settings = registry.of_config(self.config)
        record = None if settings is None else settings.record
        return _unpickle_entry, (self.config, self.config._attn_implementation, record)

    def __eq__(self, other: object) -> bool:  # configs compare their attributes
        return isinstance(other, _LiveEntry)


def _unpickle_entry(config: Any, name: str, record: Any) -> _LiveEntry:
    if record is not None:
        settings = Settings.from_json(record)
        if name not in REGISTERED:
            install(settings, with_name=name == settings.name)
        elif REGISTERED[name].record != record:
            raise ValueError(
                f"this model was pickled with the pattern {settings.description}, but here that is "
                f"{REGISTERED[name].description}: load the model before you register that name"
            )
    return _LiveEntry(config)


def _track(config: Any) -> None:
    old = vars(config).get(_KEY)
    if isinstance(old, _LiveEntry) and old.config is config:
        return
    # A few configs have their own use for the attribute.
    if isinstance(old, _LiveEntry) or not old or registry.of_config(config) is not None:
        setattr(config, _KEY, _LiveEntry(config))
        vars(config).pop(_RECORD, None)  # as it was loaded
    for part in _sub_configs(config).values():
        _track(part)


def _watch(models: list[Any]) -> None:
    for model in models:
        _track(model.config)
        if "drafts" in _WATCHED:
            _speculation.watch(model)


def _on_new_submodule(parent: Any, name: str, part: nn.Module | None) -> None:
    if not is_compiling() and _layer_roles.is_model(parent):
        _watch([parent])
    _layer_roles.check_new_submodule(parent, name, part)


def _create_mask(name: str, **request: Any) -> mask.Mask | None:
    config = None if is_compiling() else request.get("config")
    if config is not None and not isinstance(vars(config).get(_KEY), _LiveEntry):
        _track(config)
        _watch(find_modules.live_models())  # it was unpickled, and may be part of a larger model
    return mask.create(name, request)
