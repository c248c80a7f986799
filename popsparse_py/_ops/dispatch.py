"""How a call reaches a kernel: directly, through autograd, or from a compiled graph."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .. import _backends
from .._compat import autograd, dynamo, handles, tracing, versions
from .._layout.index import BlockIndex
from ..layout import Layout
from ..patterns import Pattern
from .attention import pattern_args


def runner(function: Any, backend: str, *inputs: Tensor | None) -> Callable[..., Any]:
    """Returns `function.apply`, or its bare `forward` with None as `ctx` where that suffices.

    `inputs` are the differentiable arguments. Only native backends need the `Function`.
    """
    if needs_grad(*inputs):
        if tracing.is_compiling():
            return functools.partial(_apply_to_views, function)
        if backend in _backends.NATIVE:
            return function.apply
    return functools.partial(function.forward, None)


def needs_grad(*inputs: Tensor | None) -> bool:
    # Grad mode first: before torch 2.7, Dynamo refuses to read `requires_grad` in a backward pass.
    if torch.is_grad_enabled():
        for tensor in inputs:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_one_matrix(shape: Sequence[int]) -> bool:
    """Whether the CPU kernels take a layer's input as it is: a row, rows, or a batch of one."""
    return len(shape) < 3 or (len(shape) == 3 and shape[0] == 1)


def _apply_to_views(function: Any, *arguments: Any) -> Any:
    """Dynamo refuses a `Function` that is given one tensor twice, so each becomes a view."""
    return function.apply(*[x.view_as(x) if isinstance(x, Tensor) else x for x in arguments])


def sizes_of(layout: Layout) -> list[int]:
    """Returns the dense shape (groups, rows, columns) and the values' (blocks, height, width)."""
    return [layout.groups, *layout.shape, layout.num_blocks, *layout.block]


def for_backward(layout: Layout) -> Layout:
    """Returns a layout to keep in `ctx`. Dynamo saves a symbolic size only if forward uses it."""
    if not tracing.is_compiling():
        return layout
    # The condition always holds. Without it, torch 2.14 would defer each sum until backward.
    groups, rows, cols, count, height, width = [x + 0 for x in sizes_of(layout) if x >= 0]
    sizes = {"groups": groups, "shape": (rows, cols), "num_blocks": count, "block": (height, width)}
    return Layout._in_graph(layout._handle, layout, **sizes)


def index_named(handle: Tensor) -> BlockIndex:
    """Resolves a product's handle. That of a layer refers to a function that gives its layout."""
    target = handles.resolve(handle)
    return target()._index if callable(target) else target


def grad_output(grad: Tensor, backend: str) -> tuple[Tensor, str]:
    """Returns `grad_output` in a form that kernels can read, and the backend that can take it."""
    if backend != "portable" and tracing.needs_torch_ops():
        raise RuntimeError(
            "this backward pass runs under a transform or a tracer, but its forward pass did not: "
            'run that with use_backend("portable")'
        )
    return autograd.materialized(grad), "portable" if autograd.is_batched(grad) else backend


def custom_ops_unavailable() -> bool:
    """Whether Dynamo is tracing a graph that cannot hold our custom ops."""
    return tracing.is_compiling() and (
        not versions.HAS_OPERATORS
        or tracing.is_exporting()
        or tracing.under_transform()
        or _backends.ipu_chosen()
    )


def call_outside_dynamo(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a module-level `function` without Dynamo entering it.

    That breaks the graph, except in a strict export, whose next stage records the ops that
    `function` runs: torch's own, or ours under `keep_kernels`.
    """
    if not tracing.is_exporting():
        return tracing.uncompiled(function)(*arguments)
    layouts = [n for n, x in enumerate(arguments) if isinstance(x, Layout)]
    plain = [_to_plain(x) for x in arguments]
    return _call_in_export(function.__module__, function.__name__, layouts, plain)


def _to_plain(x: Any) -> Any:
    if isinstance(x, tuple) and isinstance(x[0], Pattern):
        return pattern_args.write(x)
    return (x._token, x._buffer) if isinstance(x, Layout) else x


def _call_in_export(module: str, name: str, layouts: list[int], plain: list[Any]) -> Any:
    with tracing.exporting():
        plain = [pattern_args.read(x) if type(x) is pattern_args.PatternText else x for x in plain]
        arguments = [_layout_of(*x) if n in layouts else x for n, x in enumerate(plain)]
        return getattr(sys.modules[module], name)(*arguments)


def _layout_of(token: int, buffer: Tensor | None) -> Layout:
    """Rebuilds a layout. If a buffer is given, the token is that of a layer's state."""
    if buffer is None:
        return Layout._of_token(token)
    return handles.resolve(token).current(buffer, for_product=True)


dynamo.allow_in_graph(_call_in_export)
