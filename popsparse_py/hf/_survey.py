"""What only the whole model shows: each attention layer's role, and those that never call us.

transformers hands an attention function the layer alone, and has no common mark for cross
attention. But it names such layers alike.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from typing import Any, NamedTuple

from torch import nn

from .._internal import at_trace_time
from . import _settings, _warnings

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"
_ATTENTION = re.compile(r"Attention$|Attn$")
_CROSS = re.compile(r"cross_?att|encoder_att|enc(oder)?_?dec(oder)?_?att|_to_(image|token)", re.I)


class Role(NamedTuple):
    is_cross: bool
    number: int | None  # in the innermost list of layers that holds it


def role_of(layer: nn.Module) -> Role:
    _survey_model_of(layer)
    is_named_cross, number = layer.popsparse_role  # type: ignore[misc]
    is_marked_cross = getattr(layer, "is_cross_attention", False) or (
        getattr(layer, "is_decoder", False) and not getattr(layer, "is_causal", True)
    )
    own_number = getattr(layer, "layer_idx", None)
    return Role(is_named_cross or is_marked_cross, number if own_number is None else own_number)


@at_trace_time
def _survey_model_of(layer: nn.Module) -> None:
    if not hasattr(layer, "popsparse_role"):
        model = _model_around(layer)
        _note_roles(model, layer, "", False, None)
        _warn_of_own_attention(model, None)


def _model_around(layer: nn.Module) -> nn.Module:
    """The outermost module that is running and holds `layer`."""
    running, frame = [], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name != "__init__":
            running.append(frame.f_locals.get("self"))
        frame = frame.f_back
    models = (x for x in reversed(running) if isinstance(x, nn.Module))
    return next((x for x in models if any(part is layer for part in x.modules())), layer)


def _note_roles(
    module: nn.Module, caller: nn.Module, name: str, in_cross: bool, number: int | None
) -> None:
    kind = type(module).__name__
    is_cross = in_cross or bool(_CROSS.search(name)) or "CrossAttention" in kind
    if module is caller or _calls_interface(type(module)):
        # A plain tuple, so that a pickled model names nothing of ours.
        module.popsparse_role = is_cross, number  # type: ignore[assignment]
    wraps_cross = is_cross and bool(_ATTENTION.search(kind))
    for child_name, child in module.named_children():
        is_listed = child_name.isdigit()
        child_number = int(child_name) if is_listed else number
        own_name = name if is_listed and isinstance(module, nn.ModuleList) else child_name
        _note_roles(
            child, caller, own_name, wraps_cross and "self_att" not in own_name, child_number
        )


@functools.lru_cache(None)
def _calls_interface(kind: type) -> bool:
    members = (x for base in kind.__mro__ if base is not nn.Module for x in vars(base).values())
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in members if inspect.isfunction(x))
    return any(code is not None and _INTERFACE in code.co_names for code in codes)


def _warn_of_own_attention(module: nn.Module, settings: _settings.Settings | None) -> None:
    if _is_model(module):
        settings = _settings.of_config(module.config)
    kind = type(module).__name__
    if not _ATTENTION.search(kind):
        for name, child in module.named_children():
            if not _CROSS.search(name) and "Pool" not in kind:
                _warn_of_own_attention(child, settings)
    elif settings is not None and "Cross" not in kind and not _reaches_interface(module):
        _warnings.of_own_attention(settings.name, kind)


def _reaches_interface(module: nn.Module) -> bool:
    kinds: Any = map(type, module.modules())
    return any(map(_calls_interface, kinds))


def _is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "set_attn_implementation") and hasattr(module, "config")


@functools.lru_cache(None)
def watch_new_models() -> None:
    """A model that ignores its `attn_implementation` never calls us, so look as it is built."""
    nn.modules.module.register_module_module_registration_hook(_look_at_part)


def _look_at_part(model: nn.Module, name: str, part: nn.Module | None) -> None:
    settings = _settings.of_config(model.config) if _is_model(model) else None
    if settings is None or settings.is_dense or part is None:
        return
    source = type(model).__module__
    is_whole = source.startswith("transformers.models.") and not model.config.sub_configs  # type: ignore[union-attr]
    if is_whole and not hasattr(sys.modules[source], _INTERFACE):
        _warnings.of_own_attention(settings.name, f"the {model.config.model_type} model")  # type: ignore[union-attr]
    else:
        _warn_of_own_attention(part, settings)
