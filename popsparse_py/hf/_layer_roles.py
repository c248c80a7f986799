"""What only the whole model shows: each attention layer's role, and whether any takes a pattern.

transformers hands an attention function the layer alone, and has no common mark for cross
attention, so this goes by the names of attributes and classes.
"""

from __future__ import annotations

import re
import sys
from typing import Any, Iterator, NamedTuple

from torch import nn

from .._compat.tracing import assume_constant_result, is_compiling
from .._convert import find_modules
from . import _introspection
from ._attention import registry

_ATTENTION = re.compile(r"Attention$|Attn$")
_SELF = re.compile(r"self_?att", re.I)
_CROSS = re.compile(
    r"cross_?att|^x_?att|encoder_att|enc(oder)?_?dec(oder)?_?att|att\w*_to_(image|token)", re.I
)
# An attention residual attends over the outputs of earlier layers, and not over tokens.
_CROSS_CLASS = re.compile(r"CrossAttention|AttentionResidual")
# Their wrappers for checkpointing, compiling, sharding and adapting take over a layer's name.
_WRAPPERS = "torch.", "peft."


class Role(NamedTuple):
    is_cross: bool
    number: int | None  # in the innermost list of layers that holds the layer
    may_omit_mask: bool  # whether the model may leave causality to the layer's `is_causal`


def role_of(layer: Any) -> Role:
    _assign_roles(layer)
    is_cross, number, may_omit_mask = layer.popsparse_role
    own_number = getattr(layer, "layer_idx", None)
    return Role(
        is_cross or getattr(layer, "is_cross_attention", False),
        number if own_number is None else own_number,
        may_omit_mask,
    )


@assume_constant_result
def _assign_roles(layer: nn.Module) -> None:
    if hasattr(layer, "popsparse_role"):
        return
    callers = reversed(_introspection.calling_modules())
    model = next((x for x in callers if layer in x.modules()), layer)
    if _warn_of_own_attention(model, None):
        _require_pattern_is_used(model)
    for module, role in _roles(model, layer):
        module.popsparse_role = tuple(role)  # type: ignore[assignment]


def _roles(
    module: Any, caller: Any = None, name: str = "", outer: Role | None = None
) -> Iterator[tuple[nn.Module, Role]]:
    """Of `caller` and of every other layer in `module` that uses the interface."""
    kind, outer = type(module), outer or Role(False, None, True)
    is_cross = outer.is_cross or bool(_CROSS.search(name) or _CROSS_CLASS.search(kind.__name__))
    may_omit_mask = not is_eager_only(module) if is_model(module) else outer.may_omit_mask
    if module is caller or _introspection.uses_interface(module):
        is_marked = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
        is_marked = is_marked and not _SELF.search(name)
        yield module, Role(is_cross or is_marked, outer.number, may_omit_mask)
    is_wrapper = isinstance(module, nn.ModuleList) or kind.__module__.startswith(_WRAPPERS)
    wraps_cross = is_cross and (is_wrapper or bool(_ATTENTION.search(kind.__name__)))
    for child_name, child in module.named_children():
        is_telling = _SELF.search(child_name) or _CROSS.search(child_name)
        own_name = name if is_wrapper and not is_telling else child_name
        number = int(child_name) if child_name.isdigit() else outer.number
        inner = Role(wraps_cross and "self_att" not in own_name, number, may_omit_mask)
        yield from _roles(child, caller, own_name, inner)


def _warn_of_own_attention(module: Any, settings: registry.Settings | None) -> bool:
    """Returns whether `module` holds a self-attention layer that ignores its registered name."""
    if is_model(module):
        settings = registry.of_config(module.config)
    kind = type(module).__name__
    if not _ATTENTION.search(kind):
        parts = [x for name, x in module.named_children() if not _CROSS.search(name)]
        return "Pool" not in kind and sum(_warn_of_own_attention(x, settings) for x in parts) > 0
    if settings is None or "Cross" in kind or any(_roles(module)):
        return False
    text = f"is ignored by {kind}, which does not use transformers' AttentionInterface"
    registry.warn(settings.name, text)
    return True


def check_new_submodule(parent: nn.Module, name: str, part: nn.Module | None) -> None:
    """A module registration hook. A layer that ignores our name never calls us, so look now."""
    if is_compiling() or part is None:
        return
    if not is_model(parent) and not isinstance(parent, nn.ModuleList):  # which may be filled late
        return
    builders: list[Any] = _introspection.calling_modules(in_init=True)
    if not builders or not is_model(builders[0]):
        return
    model, settings = builders[0], registry.of_config(builders[0].config)
    if settings is None:
        return
    models = [x for x in builders if is_model(x)]
    # As a part of another model it may be a convolutional tower, which no pattern is meant for.
    is_whole = not model.config.sub_configs and all(x.config is model.config for x in models)
    if is_whole and _is_built_in(model) and not _source_has(model, _introspection.INTERFACE):
        _refuse(settings, model)
    elif not _warn_of_own_attention(part, settings):
        return
    # Whether another layer takes the pattern shows only in the finished model.
    if not hasattr(models[-1], "popsparse_uses_pattern"):
        models[-1].popsparse_uses_pattern = False
        models[-1].register_forward_pre_hook(require_pattern_is_used)


def require_pattern_is_used(model: Any, args: Any) -> None:
    """A forward pre-hook. Pickled models name it."""
    _require_pattern_is_used(model)


@assume_constant_result
def _require_pattern_is_used(model: Any) -> None:
    if getattr(model, "popsparse_uses_pattern", False):
        return
    for layer, role in _roles(model):
        is_ours = not hasattr(layer, "config") or registry.of_config(layer.config) is not None
        if is_ours and not role.is_cross and not is_model(layer):  # every model names the interface
            model.popsparse_uses_pattern = True
            return
    for part in filter(is_model, model.modules()):
        _refuse(registry.of_config(part.config), model)


def takes_our_attention(model: nn.Module) -> bool:
    return any(not role.is_cross and not is_model(layer) for layer, role in _roles(model))


def _refuse(settings: registry.Settings | None, model: nn.Module) -> None:
    if settings is not None and not settings.is_dense:
        raise ValueError(
            f"no layer of {type(model).__name__} can take the pattern {settings.description}, "
            "since its self-attention does not use transformers' AttentionInterface: "
            'load it with attn_implementation="eager"'
        )


@assume_constant_result
def require_decoder(layer: nn.Module, name: str) -> None:
    """Raises if the model around a bidirectional layer has no layer for a causal pattern."""
    if hasattr(layer, "popsparse_beside_decoder"):
        return

    owners = (x for x in _modules_around() if layer in x.modules() and _has_decoder(x, layer))
    model = next(owners, None)
    if model is None:
        raise ValueError(
            f"the pattern {registry.REGISTERED[name].description} is causal, but "
            f"{type(layer).__name__} is bidirectional, and its model has no causal layer: use a "
            "two-sided pattern such as band or longformer"
        )
    for module, _ in _roles(model, layer):
        module.popsparse_beside_decoder = True  # type: ignore[assignment]


def _modules_around() -> Iterator[nn.Module]:
    yield from _introspection.calling_modules()
    yield from find_modules.live_models()  # a tower may also be called directly


def _has_decoder(model: nn.Module, bidirectional: nn.Module) -> bool:
    config = getattr(model, "config", None)
    # Some encoders set `is_causal` by mistake: BridgeTower beside `is_decoder=False`, and LightGlue
    # in the very layer that has just proved bidirectional.
    mistaken = type(bidirectional) if getattr(bidirectional, "is_causal", False) else ()
    for x in model.modules() if getattr(config, "is_causal", True) else ():
        is_causal = getattr(x, "is_causal", False) and not isinstance(x, mistaken)
        if is_model(x) and x.config is not config and makes_causal_masks(x):  # CLIP's text tower
            is_causal = getattr(x.config, "is_decoder", hasattr(x.config, "vocab_size"))
        if getattr(x, "is_decoder", is_causal):
            return True
    return False


@assume_constant_result
def makes_causal_masks(module: nn.Module) -> bool:
    """A decoder that always passes a mask need not say that it is one."""
    return _source_has(module, "create_causal_mask")


def _source_has(module: nn.Module, name: str) -> bool:
    return hasattr(sys.modules.get(type(module).__module__), name)


def is_model(module: nn.Module) -> bool:
    return hasattr(type(module), "set_attn_implementation") and hasattr(module, "config")


def _is_built_in(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def is_eager_only(model: nn.Module) -> bool:
    """Eager attention does not read `is_causal`, so such a model may set that wrongly."""
    others = "_supports_sdpa", "_supports_flash_attn"
    return _is_built_in(model) and not any(getattr(model, name, True) for name in others)
