"""Keeps NaN and infinity from crossing a mask, for attention in plain torch ops.

A matrix product multiplies masked operands by zero, and `0 * NaN` is NaN. So attention runs with
zeros in place of such operands, and with a few more columns of `v` that flag them. Those columns of
the output tell which rows really attend to one, and these rows get their NaN back. The gradient of
one more column does the same for the backward pass.

On the CPU that is a second pass, taken only if the first gives a result that is not finite.
Elsewhere it is the only pass, as reading a result would wait for the device or break the trace.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from ..._compat import autograd, tracing
from ..interface import acc_dtype
from . import blocks

# From `q`, `k` and `v` to `out` and perhaps `lse`, which has a last dimension of 1.
Attend = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]

_FLAG = 2.0**14  # large, so that a small weight still shows in a float16 result


def can_branch(x: Tensor) -> bool:
    """Whether Python can read its values at no cost, and with no tracer or transform watching."""
    is_plain = x.is_cpu and type(x) in (Tensor, torch.nn.Parameter)
    return is_plain and tracing.may_branch_on(x) and not autograd.is_batched(x)


def is_finite(x: Tensor) -> bool:
    """One fast pass, which may also say False if the sum of the elements overflows."""
    return math.isfinite(x.detach().sum(dtype=acc_dtype(x.dtype)))


def bad_rows(x: Tensor) -> Tensor:
    """Bool `[..., 1]`: where the last dimension holds a NaN or an infinity."""
    return ~x.detach().sum(-1, keepdim=True, dtype=acc_dtype(x.dtype)).isfinite()


def may_need_grad(tensors: Iterable[Tensor | None]) -> bool:
    if tracing.under_transform():  # whose tensors do not tell
        return True
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def isolate(attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Sequence[Tensor]:
    """`attend(q, k, v)`, where nothing passes between a query and a key of weight zero."""
    if not can_branch(q):
        return _attend_with_flags(attend, q, k, v)
    results = attend(q, k, v)
    needs_grad = results[0].requires_grad
    # A masked query or key that is not finite would show only in the gradients.
    checked = (results[0], q, k) if needs_grad else results[:1]
    if not all(can_branch(x) and is_finite(x) for x in checked):
        return _attend_with_flags(attend, q, k, v, results)
    return _CheckGradOutput.apply(attend, q, k, v, *results) if needs_grad else results


def _attend_with_flags(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, first_pass: Sequence[Tensor] = ()
) -> Sequence[Tensor]:
    """After a first pass, each column of `v` has its own flag, and an infinity stays one."""
    bad_q, bad_k, bad_v = bad_rows(q), bad_rows(k), ~v.isfinite() if first_pass else bad_rows(v)
    has_backward = (
        may_need_grad((q, k, v))
        and tracing.follow_functions()
        and not (tracing.is_recorded() or tracing.is_exporting())
        and (tracing.under_transform() or not any(map(autograd.is_batched, (q, k, v))))
    )
    flags = torch.cat([bad_k | bad_v, bad_k, torch.ones_like(bad_k)], -1).to(v.dtype) * _FLAG
    signal = _NaNOnSignal.apply(k, v) if has_backward else torch.zeros_like(bad_k, dtype=v.dtype)
    extended = torch.cat([torch.where(bad_v, 0.0, v), flags, signal], -1)
    out, *lse = attend(torch.where(bad_q, 0.0, q), torch.where(bad_k, 0.0, k), extended)

    out, flags, signal = out.split([v.shape[-1], flags.shape[-1], 1], -1)
    reached, by_key, has_keys = (flags > 0).split([bad_v.shape[-1], 1, 1], -1)
    by_query = bad_q & has_keys
    spoilt = reached | by_query, by_key | by_query
    fills: Any = [x.detach() for x in first_pass] or [blocks.nan(x) for x in (out, *lse)]
    results = [torch.where(*x).contiguous() for x in zip(spoilt, fills, (out, *lse))]
    if not has_backward:
        return results
    signal = signal + _NaNOnSignal.apply(q)
    return _SignalBadRows.apply(spoilt[0].any(-1, keepdim=True), has_keys, signal, *results)


def _any_row(test: Callable[[Tensor], Tensor], grads: Sequence[Tensor]) -> Tensor:
    return torch.cat([test(x) for x in grads], -1).any(-1, keepdim=True)


class _NaNOnSignal(torch.autograd.Function):
    """A column of zeros. The rows in which it gets a gradient get NaN as theirs in each input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return inputs[0].new_zeros(*inputs[0].shape[:-1], 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.shapes = [x.shape for x in inputs]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        column = grad.detach().masked_fill(grad != 0, math.nan)
        return tuple(column.expand(shape) for shape in ctx.shapes)


class _SignalBadRows(torch.autograd.Function):
    """The identity. A row whose gradients should be NaN passes back zeros, and signals instead."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.clone() for x in arguments[3:])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        (is_spoilt, has_keys), grads = ctx.saved_tensors, [autograd.materialized(x) for x in given]
        is_bad = _any_row(bad_rows, grads) | (is_spoilt & _any_row(lambda x: x != 0, grads))
        signal = (is_bad & has_keys).to(grads[0].dtype) * _FLAG
        return None, None, signal, *[torch.where(is_bad, 0.0, x) for x in grads]


class _CheckGradOutput(torch.autograd.Function):
    """The identity, after a first pass. Rows whose gradient is not finite take the second pass."""

    @staticmethod
    def forward(ctx: Any, attend: Attend, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.attend = attend
        ctx.save_for_backward(*tensors[:3])
        return tuple(x.clone() for x in tensors[3:])

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        grads = [autograd.materialized(x) for x in given]
        if not all(map(can_branch, grads)) or all(map(is_finite, grads)):
            return None, None, None, None, *grads
        is_bad = _any_row(bad_rows, grads)
        with autograd.recording():
            inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
            results = _attend_with_flags(ctx.attend, *inputs)
        nans = torch.autograd.grad(results, inputs, [torch.where(is_bad, x, 0.0) for x in grads])
        return None, *nans, *[torch.where(is_bad, 0.0, x) for x in grads]
