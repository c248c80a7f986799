"""Registers functions as `torch.ops.popsparse_py` operators, which the compiler does not enter."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Iterator

import torch

from .versions import HAS_OPERATORS, TORCH_VERSION

_SCHEMA_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "Tensor?",
    "bool": "bool",
    "float": "float",
    "int": "SymInt",
    "list[Tensor]": "Tensor[]",
    "list[Tensor | None]": "Tensor?[]",
    "list[int]": "SymInt[]",
    "list[str]": "str[]",
    "str": "str",
    "torch.device": "Device",
}
# A replayed CUDA graph would skip the Python that finds each call's layout.
_TAGS = (torch.Tag.cudagraph_unsafe,) if TORCH_VERSION >= (2, 8) else ()

_library = torch.library.Library("popsparse_py", "FRAGMENT") if HAS_OPERATORS else None


def operator(fake: Callable[..., Any], record: Any = None) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a function that returns new, contiguous tensors and changes none.

    Its annotations give the schema, with the fields of the named tuple `record` in place of its
    `*arguments`. `fake` takes the same arguments, and returns empty results of the right shapes.
    An operator has no derivative: an `autograd.Function` that calls it provides that.
    """

    def register(function: Callable[..., Any]) -> Any:
        if _library is None:
            return function
        name = function.__name__.strip("_").replace("_operator", "")
        returns = _SCHEMA_TYPES[function.__annotations__["return"]]
        _library.define(
            f"{name}({', '.join(_parameters(function, record))}) -> {returns}", tags=_TAGS
        )
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"popsparse_py::{name}", fake, lib=_library)
        return getattr(torch.ops.popsparse_py, name).default

    return register


def _parameters(function: Callable[..., Any], record: Any) -> Iterator[str]:
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            for field, annotation in record.__annotations__.items():
                yield f"{_SCHEMA_TYPES[annotation.__forward_arg__]} {field}"
        else:
            yield f"{_SCHEMA_TYPES[parameter.annotation]} {name}"
