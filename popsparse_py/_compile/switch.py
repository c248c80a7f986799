"""Decorators that tell the compiler what to do in place of a function's body.

Each wrapper names `torch` itself: the compiler passes over a frame with neither that name nor a
tensor in it, and would then trace the body.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar, cast

import torch

from .. import _backends, _compat

_F = TypeVar("_F", bound=Callable[..., Any])


def untraced(function: _F) -> _F:
    """Break the graph: the compiler would otherwise turn NumPy calls into tensor operations."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _compat.is_compiling():
            return torch._dynamo.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(_F, call)


def traced_as(name: str) -> Callable[[_F], _F]:
    """Trace this function of `traced` instead, or break the graph where operators cannot serve."""

    def decorate(function: _F) -> _F:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            if not _compat.is_compiling():
                return function(*args)
            if not _compat.HAS_CUSTOM_OPS or _backends.ipu_chosen() or _compat.under_transform():
                return torch._dynamo.disable(function)(*args)
            from . import traced  # registers the operators, which eager programs never need

            return getattr(traced, name)(*args)

        return cast(_F, call)

    return decorate
