"""A model that ignores its `attn_implementation` never calls us, so look as it is built."""

from __future__ import annotations

import functools
import inspect
import sys
from types import CodeType
from typing import Any, Iterator

from torch import nn

from .._compat.tracing import is_compiling
from . import _callers, _survey
from ._attention import registry, warnings


@functools.lru_cache(None)
def watch_new_models() -> None:
    nn.modules.module.register_module_module_registration_hook(_look_at_part)


def _look_at_part(parent: nn.Module, name: str, part: nn.Module | None) -> None:
    if is_compiling() or part is None:
        return
    if isinstance(parent, nn.ModuleList):  # a model may fill one after it has taken it
        if next(_callers.being_built(), parent) is parent:  # as for each slice in a forward pass
            return
    elif not _survey.is_model(parent):
        return
    builders: list[Any] = list(_callers.being_built())
    if not builders or not _survey.is_model(builders[0]):
        return
    model, settings = builders[0], registry.of_config(builders[0].config)
    if settings is None:
        return
    kind: Any = type(model)
    if any(settings.name not in table for table in _tables_of_attention(kind)):
        raise ValueError(
            f"transformers can build {kind.__name__} only with an attention of its own: "
            'load it with attn_implementation="eager", and then call '
            f"set_attn_implementation({settings.name!r}) for those layers that can take it"
        )
    # As a part of another model it may be a convolutional tower, which no pattern is meant for.
    is_whole = not model.config.sub_configs and all(
        x.config is model.config for x in builders if _survey.is_model(x)
    )
    source = sys.modules.get(kind.__module__)
    if is_whole and _survey.is_built_in(model) and not hasattr(source, _survey.HOOKS):
        warnings.of_own_attention(settings.name, f"the {model.config.model_type} model")
    else:
        _survey.warn_of_own_attention(part, settings)


@functools.lru_cache(None)
def _tables_of_attention(model: type) -> list[dict[str, type]]:
    """Those in which building it looks the name up, and would fail with a bare KeyError."""
    kinds, tables = [model], []
    for kind in kinds:
        build = inspect.unwrap(kind.__init__)  # type: ignore[misc]
        for name in _names(build.__code__) if inspect.isfunction(build) else ():
            x = build.__globals__.get(name)
            if isinstance(x, dict) and isinstance(x.get("eager"), type):
                tables.append(x)
            is_new_layer = isinstance(x, type) and issubclass(x, nn.Module) and x not in kinds
            if is_new_layer and not hasattr(x, "set_attn_implementation"):  # that has its own turn
                kinds.append(x)
    return tables


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # a comprehension
            yield from _names(inner)
