"""Registers functions as custom ops in `torch.ops.popsparse_py`, which Dynamo does not enter."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from . import tracing
from .versions import HAS_OPERATORS, TORCH_VERSION

_SCHEMA_TYPES = {
    "Tensor": "Tensor",
    "Tensor | None": "Tensor?",
    "bool": "bool",
    "float": "float",
    "int": "SymInt",
    "list[Tensor]": "Tensor[]",
    "list[Tensor | None]": "Tensor?[]",
    "list[Scalar]": "Scalar[]",
    "list[int]": "SymInt[]",
    "list[str]": "str[]",
    "str": "str",
    "torch.device": "Device",
}
# A replayed CUDA graph would skip the Python that finds each call's layout.
_TAGS = (torch.Tag.cudagraph_unsafe,) if TORCH_VERSION >= (2, 8) else ()

_library = torch.library.Library("popsparse_py", "FRAGMENT") if HAS_OPERATORS else None


def custom_op(fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Decorates a function that returns new, contiguous tensors and mutates none.

    The schema comes from its annotations. Where one is a named tuple, the op takes the fields, so
    callers pass `*record`; the function and `fake`, its meta kernel, get the tuple back. The op has
    no derivative: call it from an `autograd.Function`. Before torch 2.4 there is no op to call.
    """

    def register(function: Callable[..., Any]) -> Any:
        if _library is None:
            return function
        *annotations, (_, returns) = function.__annotations__.items()
        parameters, records = [], {}
        for n, (name, annotation) in enumerate(annotations):
            fields = {name: annotation}
            if annotation not in _SCHEMA_TYPES:
                records[n] = function.__globals__[annotation]
                fields = {x: y.__forward_arg__ for x, y in records[n].__annotations__.items()}
            parameters += [f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields.items()]
        name = function.__name__.strip("_").replace("_operator", "")
        schema = f"{name}({', '.join(parameters)}) -> {_SCHEMA_TYPES[returns]}"
        if records:
            return _define(_library, schema, _packing(function, records), _packing(fake, records))
        return _define(_library, schema, function, fake)

    return register


def stored_custom_op(schema: str, fake: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Like `custom_op`, for an op that exported programs call with no `Function` around it.

    Autograd differentiates through the decorated function. A tracer cannot, so the backward pass of
    a compiled program raises.
    """

    def register(function: Callable[..., Any]) -> Any:
        if _library is None:
            return function
        defined = _define(_library, schema, function, fake)

        def with_autograd(keys: Any, *arguments: Any) -> Any:
            if tracing.under_transform():
                raise RuntimeError(
                    "forward mode and torch.func cannot follow the kernels in an exported "
                    "program: export it without keep_kernels"
                )
            if not keys.has(torch._C.DispatchKey.Python):  # no dispatch mode or tensor subclass
                return function(*arguments)
            results = _Traced.apply(defined, keys & torch._C._after_autograd_keyset, *arguments)
            return list(results) if isinstance(results, tuple) else results

        _library.impl(defined, with_autograd, "Autograd", with_keyset=True)
        return defined

    return register


def _define(library: Any, schema: str, function: Any, fake: Callable[..., Any]) -> Any:
    name = library.define(schema, tags=_TAGS)
    library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"popsparse_py::{name}", fake, lib=library)
    return getattr(torch.ops.popsparse_py, name).default


def _packing(function: Callable[..., Any], records: dict[int, Any]) -> Callable[..., Any]:
    def call(*flat: Any) -> Any:
        arguments = list(flat)
        for n, record in records.items():
            own = slice(n, n + len(record._fields))
            arguments[own] = [record._make(arguments[own])]
        return function(*arguments)

    return call


class _Traced(torch.autograd.Function):
    """Passes a stored op on to the tracer, with a backward pass that raises when it runs."""

    @staticmethod
    def forward(ctx: Any, defined: Any, keys: Any, *arguments: Any) -> Any:
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in arguments]
        with torch._C._AutoDispatchBelowAutograd():
            results = defined.redispatch(keys, *arguments)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        never = no_gradient(
            grads[0],
            "a program exported under keep_kernels has no gradient once it is compiled or traced: "
            "run it uncompiled, or compile the original model",
        )
        inputs = zip(ctx.inputs, ctx.needs_input_grad[2:])
        return None, None, *[never.to(x[1]).expand(x[0]) if need else None for x, need in inputs]


@custom_op(lambda grad, reason: grad.new_empty(()))
def no_gradient(grad: Tensor, reason: str) -> Tensor:
    """Raises when it runs. Raising during tracing would also fail the compiled forward pass."""
    raise RuntimeError(reason)
