"""Attention: the public function, its derivative and its operators."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _backends
from .._backends.interface import Attended, AttentionOptions, accumulator
from .._index.lowering import Offset
from .._torch import autocast, autograd, tracing
from .._torch.library import operator
from ..layout import Layout
from ..patterns import Pattern
from . import attention_checks, pattern_layouts, pattern_text, routing, stepwise
from .pattern_text import PatternText

# The arguments of `_Attention`, of which the options are the last.
_INPUTS = ("layout", "backend", "q", "k", "v", *AttentionOptions._fields)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Pattern | Sequence[Pattern],
    *,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    q_offset: int | None = None,
    k_offset: int = 0,
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` over the kept elements only; `[B, H, Lq, Dv]`.

    A query that sees no key gives zeros and zero gradients.

    Args:
        q: `[B, H, Lq, D]`.
        k: `[B, Hkv, Lk, D]`, with `H` a multiple of `Hkv`.
        v: `[B, Hkv, Lk, Dv]`.
        mask: a pattern, a list of `H` patterns, or a layout of 1 or `H` groups.
        key_mask: bool `[B, Lk]`. Keys and values where it is False are ignored, even if NaN.
        segment_ids: integer `[B, L]` if `Lq == Lk`, or else a pair for queries and keys. A query
            sees only the keys of its own segment.
        bias: floats that broadcast to `[B, H, Lq, Lk]`; `-inf` masks.
        scale: `D ** -0.5` by default.
        dropout_p: applied whenever it is not zero, so pass 0 in evaluation.
        q_offset: the position of the first query, for patterns. Needed when `Lq != Lk`.
        k_offset: the position of the first key.
    """
    sizes = attention_checks.sizes(q, k, v)
    if autocast.is_on_anywhere():
        q, k, v = autocast.cast(q, k, v)
    attention_checks.types(q, k, v)
    checked_mask = attention_checks.mask(mask, sizes)
    offset = attention_checks.offset(checked_mask, sizes, q_offset, k_offset)
    options = attention_checks.options(q, sizes, scale, key_mask, segment_ids, bias, dropout_p)
    if not routing.needs_detour():
        return _attend(q, k, v, checked_mask, offset, options)
    if tracing.is_exporting() and not isinstance(checked_mask, Layout):
        return routing.detour(_attend, q, k, v, pattern_text.write(checked_mask), offset, options)
    return routing.detour(_attend, q, k, v, checked_mask, offset, options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    offset: Offset,
    options: AttentionOptions,
) -> Tensor:
    backend = _backends.name_for(q)
    layout = (
        mask if isinstance(mask, Layout) else pattern_layouts.lower(mask, q, k, offset, backend)
    )
    if not tracing.is_compiling() and not _fuses(backend, q, v, layout, options):
        return stepwise.attention(q, k, v, layout, options, backend)
    run = routing.runner(_Attention, backend, q, k, v, options.bias)
    return run(layout, backend, q, k, v, *options)


def _fuses(backend: str, q: Tensor, v: Tensor, layout: Layout, options: AttentionOptions) -> bool:
    return backend in _backends.NATIVE and _backends.load(backend).fuses(
        q, v, layout._index, options
    )


class _Attention(torch.autograd.Function):
    """It takes the options flattened, as autograd sees only the tensors among its arguments."""

    @staticmethod
    def forward(
        ctx: Any, layout: Layout, backend: str, q: Tensor, k: Tensor, v: Tensor, *fields: Any
    ) -> Tensor:
        if tracing.is_compiling():
            results = Attended(*_attention_operator(layout._handle, backend, q, k, v, *fields))
        else:
            options = AttentionOptions(*fields)
            results = _backends.load(backend).attention(q, k, v, layout._index, options)
        if ctx is not None:
            ctx.call = layout, backend, [None if isinstance(x, Tensor) else x for x in fields]
            tensors = [x if isinstance(x, Tensor) else None for x in fields]
            ctx.save_for_backward(q, k, v, *results, *tensors)
        return results.out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        layout, backend, numbers = ctx.call
        grad_out, backend = routing.upstream(grad_out, backend)
        q, k, v, out, statistics, *tensors = ctx.saved_tensors
        fields = [number if x is None else x for x, number in zip(tensors, numbers)]
        wanted = [name for name, needed in zip(_INPUTS, ctx.needs_input_grad) if needed]
        arguments: Any = backend, wanted, q, k, v, out, statistics, grad_out, *fields
        if tracing.is_compiling():
            grads = _attention_backward_operator(layout._handle, *arguments)
        elif torch.is_grad_enabled():
            grads = _LastDerivative.apply(layout, *arguments)
        else:
            grads = _gradients(layout, *arguments)
        by_name = dict(zip(wanted, grads))
        return tuple(by_name.get(name) for name in _INPUTS)


def _gradients(
    layout: Layout,
    backend: str,
    wanted: list[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    *fields: Any,
) -> list[Tensor]:
    """One for each of the names in `wanted`."""
    options = AttentionOptions(*fields)
    if _fuses(backend, q, v, layout, options):
        grads = _backends.load(backend).attention_backward(
            q, k, v, layout._index, options, Attended(out, statistics), grad_out, wanted
        )
        return [grads[name] for name in wanted]
    # Only tensors pass from a forward operator to its backward one, so the steps run again.
    with autograd.recording():
        given = {"q": q, "k": k, "v": v, **options._asdict()}
        inputs: dict[str, Any] = {
            name: x.detach().requires_grad_(name in wanted) if isinstance(x, Tensor) else x
            for name, x in given.items()
        }
        leaves = [inputs[name] for name in wanted]
        q, k, v = (inputs.pop(name) for name in "qkv")
        again = stepwise.attention(q, k, v, layout, AttentionOptions(**inputs), backend)
        return list(torch.autograd.grad(again, leaves, grad_out))


class _LastDerivative(torch.autograd.Function):
    """Unlike `once_differentiable`, it lies on the path to the inputs, so it cannot be skipped."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_gradients(*arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            'fused attention has no second derivative: run it with use_backend("portable")'
        )


def _empty_results(
    layout: Tensor, backend: str, q: Tensor, k: Tensor, v: Tensor, *fields: Any
) -> list[Tensor]:
    rows = q.shape[:3]
    return [q.new_empty((*rows, v.shape[3])), q.new_empty((*rows, 2), dtype=accumulator(q.dtype))]


@operator(_empty_results, AttentionOptions)
def _attention_operator(
    layout: Tensor, backend: str, q: Tensor, k: Tensor, v: Tensor, *fields: Any
) -> list[Tensor]:
    """The fields of `Attended`."""
    options, mask = AttentionOptions(*fields), Layout._of_handle(layout)
    if _fuses(backend, q, v, mask, options):
        return list(_backends.load(backend).attention(q, k, v, mask._index, options))
    with torch.no_grad():
        out = stepwise.attention(q, k, v, mask, options, backend)
    return [out.contiguous(), q.new_zeros((*q.shape[:3], 2), dtype=accumulator(q.dtype))]


def _empty_gradients(
    layout: Tensor, backend: str, wanted: list[str], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Tensor]:
    options = AttentionOptions(*rest[-len(AttentionOptions._fields) :])
    inputs = {"q": q, "k": k, "v": v, **options._asdict()}
    return [inputs[name].new_empty(inputs[name].shape) for name in wanted]


@operator(_empty_gradients, AttentionOptions)
def _attention_backward_operator(
    layout: Tensor,
    backend: str,
    wanted: list[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    statistics: Tensor,
    grad_out: Tensor,
    *fields: Any,
) -> list[Tensor]:
    arguments: Any = backend, wanted, q, k, v, out, statistics, grad_out, *fields
    return [x.contiguous() for x in _gradients(Layout._of_handle(layout), *arguments)]
