"""What only the whole model shows: each attention layer's role, and those that never call us.

transformers hands an attention function the layer alone, and has no common mark for cross
attention. But it names such layers alike.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
from types import CodeType
from typing import Any, NamedTuple, cast

from torch import nn

from .._compat.tracing import assume_constant_result
from . import _callers
from ._attention import registry, warnings

HOOKS = "ALL_ATTENTION_FUNCTIONS"
_ATTENTION = re.compile(r"Attention$|Attn$")
_SELF = re.compile(r"self_?att", re.I)
_CROSS = re.compile(
    r"cross_?att|^x_?att|encoder_att|enc(oder)?_?dec(oder)?_?att|att\w*_to_(image|token)", re.I
)
# An attention residual attends over the outputs of earlier layers, and not over tokens.
_CROSS_CLASS = re.compile(r"CrossAttention|AttentionResidual")
# Their modules for checkpointing, compiling, sharding and adapting take over a layer's name.
_WRAPPERS = "torch.", "peft."


class Role(NamedTuple):
    is_cross: bool
    number: int | None  # in the innermost list of layers that holds it
    may_omit_mask: bool  # whether its model may leave causality to the layer's `is_causal`


def role_of(layer: nn.Module) -> Role:
    _survey_model_of(layer)
    is_cross, number, may_omit_mask = layer.popsparse_role  # type: ignore[misc]
    own_number = getattr(layer, "layer_idx", None)
    return Role(
        is_cross or getattr(layer, "is_cross_attention", False),
        number if own_number is None else own_number,
        may_omit_mask,
    )


@assume_constant_result
def _survey_model_of(layer: nn.Module) -> None:
    if not hasattr(layer, "popsparse_role"):
        holders = (x for x in reversed(_callers.running()) if any(y is layer for y in x.modules()))
        model = next(holders, layer)
        _note_roles(model, layer, "", Role(False, None, True))
        warn_of_own_attention(model, None)


def _note_roles(module: nn.Module, caller: nn.Module, name: str, outer: Role) -> None:
    kind = type(module).__name__
    is_cross = outer.is_cross or bool(_CROSS.search(name) or _CROSS_CLASS.search(kind))
    may_omit_mask = not is_eager_only(module) if is_model(module) else outer.may_omit_mask
    if module is caller or _calls_hooks(cast(Any, type(module))):
        is_marked = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
        # A plain tuple, so that a pickled model names nothing of ours.
        role = is_cross or (is_marked and not _SELF.search(name)), outer.number, may_omit_mask
        module.popsparse_role = role  # type: ignore[assignment]
    is_wrapper = isinstance(module, nn.ModuleList) or type(module).__module__.startswith(_WRAPPERS)
    wraps_cross = is_cross and (is_wrapper or bool(_ATTENTION.search(kind)))
    for child_name, child in module.named_children():
        is_telling = _SELF.search(child_name) or _CROSS.search(child_name)
        own_name = name if is_wrapper and not is_telling else child_name
        number = int(child_name) if child_name.isdigit() else outer.number
        inner = Role(wraps_cross and "self_att" not in own_name, number, may_omit_mask)
        _note_roles(child, caller, own_name, inner)


@functools.lru_cache(None)
def _calls_hooks(kind: type) -> bool:
    members = (x for base in kind.__mro__ if base is not nn.Module for x in vars(base).values())
    codes = (getattr(inspect.unwrap(x), "__code__", None) for x in members if inspect.isfunction(x))
    return any(code is not None and HOOKS in code.co_names and _looks_up(code) for code in codes)


def _looks_up(code: CodeType) -> bool:
    """`getattr(ALL_ATTENTION_FUNCTIONS, name, eager)` finds no name, since they are keys."""
    loaded = [x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL"]
    return ("getattr", HOOKS) not in zip(loaded, loaded[1:]) or "get_interface" in code.co_names


def warn_of_own_attention(module: nn.Module, settings: registry.Settings | None) -> None:
    if is_model(module):
        settings = registry.of_config(module.config)
    kind = type(module).__name__
    if not _ATTENTION.search(kind):
        for name, child in module.named_children():
            if not _CROSS.search(name) and "Pool" not in kind:
                warn_of_own_attention(child, settings)
    elif settings is not None and "Cross" not in kind and not _reaches_hooks(module):
        warnings.of_own_attention(settings.name, kind)


def _reaches_hooks(module: nn.Module) -> bool:
    kinds: Any = map(type, module.modules())
    return any(map(_calls_hooks, kinds))


def is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "set_attn_implementation") and hasattr(module, "config")


def is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def is_eager_only(model: nn.Module) -> bool:
    """No attention of its own reads `is_causal`, so such a model may set that wrongly."""
    others = "_supports_sdpa", "_supports_flash_attn"
    return is_built_in(model) and not any(getattr(model, name, True) for name in others)
