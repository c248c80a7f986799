"""Carries sparse layers and patterns through optimum-graphcore, whose trainer calls `to_pipelined`.

That function builds a dense model from the config, and loads the `state_dict` into it. So each
model of optimum-graphcore gets a hook as it is built, which makes it match the state that it loads.
"""

from __future__ import annotations

import functools
import sys
from typing import Any, Mapping

from torch import nn

from ..._compat import modules
from ...nn import _checkpoint, _copying, _int8
from .. import replace
from . import saved_patterns

VERSION = "4.29"


def is_supported() -> bool:
    """Whether the right transformers has been imported."""
    return getattr(sys.modules.get("transformers"), "__version__", "").startswith(f"{VERSION}.")


def prepare(model: nn.Module) -> None:
    """Call it after a conversion. It does nothing under any other transformers."""
    owner = next(filter(_is_from_transformers, model.modules()), None) if is_supported() else None
    if owner is None:
        return
    from . import attention

    for layer in attention.layers_of(model).values():
        if any(map(replace.is_sparse, layer.children())):
            attention.keep_unfused(layer)
    vars(owner)["_popsparse_watcher"] = Watcher()


def _is_from_transformers(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(module).__mro__)


class Watcher:
    """Starts to watch for new models, also in a process that unpickles a converted one."""

    def __init__(self) -> None:
        _watch_new_models()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, ()


@functools.lru_cache(maxsize=None)
def _watch_new_models() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_submodule)


def _on_new_submodule(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    pipelined = getattr(sys.modules.get("optimum.graphcore.modeling_utils"), "PipelineMixin", ())
    if isinstance(parent, pipelined) and next(parent.children(), None) is None:
        # Not torch's weak reference: PopTorch's shallow copy of a model can outlive it.
        modules.before_loading(parent, functools.partial(on_loading, parent))


def on_loading(model: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """Pickles name this. A model that has its `ipu_config` may be compiled, so keeps its layers."""
    if not hasattr(model, "ipu_config"):
        match_state(model, state, prefix)


def match_state(model: nn.Module, state: Mapping[str, Any], prefix: str = "") -> None:
    """Gives `model` the kinds of layer that `state` has, ready to load it."""
    from . import attention

    refuse_int8(state)
    replacements = {
        layer: _sparse_like(layer, state, f"{prefix}{name}.")
        for name, layer in model.named_modules()
        if replace.is_dense(layer) and f"{prefix}{name}.layout" in state
    }
    patterns = {}
    for name, layer in attention.layers_of(model).items():
        key = f"{prefix}{name}.{saved_patterns.KEY}"
        if key in state and not hasattr(layer, "patterns"):
            found = saved_patterns.decode(key, state[key])
            if found is None:
                raise ValueError(
                    f"{key} held a function, which a state_dict cannot store: call to_pipelined "
                    "first, and then ps.ipu.set_attention; or give from_pretrained the pattern"
                )
            patterns[name] = found
    attention.install(model, patterns)
    replace.replace(model, replacements)
    prepare(model)


def refuse_int8(state: Mapping[str, Any]) -> None:
    for key, value in state.items():
        layer, _, name = key.rpartition(".")
        if name == "absmax" or (name == "layout" and _int8.has_tag(value)):
            raise ValueError(
                f"{layer!r} is int8, which cannot run under PopTorch: "
                "use the model as it was before ps.quantize"
            )


def _sparse_like(layer: nn.Module, state: Mapping[str, Any], prefix: str) -> nn.Module:
    rows, cols = replace.matrix_of(layer).shape
    layout = _checkpoint.saved_layout(state, prefix, (rows, cols), False)
    blocks = _copying.current_weight(layer).new_zeros(layout.num_blocks, *layout.block)
    return replace.sparse_like(layer, blocks, layout)
