"""The `autograd.Function` of attention, and the custom ops that a compiled graph calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionGradOutput, AttentionOptions, AttentionOutput, acc_dtype
from ..._compat import autograd, tracing
from ..._compat.custom_op import custom_op
from ...layout import Layout
from .. import dispatch
from . import unfused

# The arguments of `Attention`, which end with the options.
_INPUTS = ("layout", "backend", "q", "k", "v", *AttentionOptions._fields)
# The positions of the options that are tensors, and so must be saved through autograd.
_TENSORS = tuple(n for n, x in enumerate(AttentionOptions()) if x is None)


def returned(results: AttentionOutput) -> Tensor | tuple[Tensor, Tensor]:
    return results.out if results.lse is None else (results.out, results.lse)


def attend(
    layout: Layout, backend: str, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> Tensor | tuple[Tensor, Tensor]:
    inputs = q, k, v, options.scale_tensor, options.relative_bias, options.bias, options.sinks
    if tracing.is_compiling():
        return dispatch.runner(Attention, backend, *inputs)(layout, backend, q, k, v, *options)
    kernels = _backends.load(backend)
    if not kernels.supports_fused_attention(q, v, layout._index, options):
        return returned(unfused.attention(q, k, v, layout, options, backend))
    if dispatch.needs_grad(*inputs) and backend in _backends.NATIVE:
        return Attention.apply(layout, backend, q, k, v, *options)
    return returned(kernels.attention(q, k, v, layout._index, options))


class Attention(torch.autograd.Function):
    """Takes the options flattened, since autograd sees only tensors that are direct arguments."""

    @staticmethod
    def forward(
        ctx: Any, layout: Layout, backend: str, q: Tensor, k: Tensor, v: Tensor, *fields: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        if tracing.is_compiling():
            out, stats, *lse = _attention_operator(layout._handle, backend, q, k, v, *fields)
            results = AttentionOutput(out, stats, lse[0] if lse else None)
        else:
            options = AttentionOptions(*fields)
            results = _backends.load(backend).attention(q, k, v, layout._index, options)
        if ctx is not None:
            scalars = [x if n not in _TENSORS else None for n, x in enumerate(fields)]
            ctx.call = layout, backend, scalars
            tensors = [fields[n] for n in _TENSORS]
            ctx.save_for_backward(q, k, v, results.out, results.softmax_stats, *tensors)
        return returned(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layout, backend, scalars = ctx.call
        saved, fields = ctx.saved_tensors, list(scalars)
        for n, tensor in zip(_TENSORS, saved[5:]):
            fields[n] = tensor
        tensors = list(saved[:5])
        for given in grads:
            grad, backend = dispatch.grad_output(given, backend)
            tensors.append(grad)
        wanted = [name for name, needed in zip(_INPUTS, ctx.needs_input_grad) if needed]
        if tracing.is_compiling():
            found = _attention_backward_operator(layout._handle, backend, wanted, tensors, *fields)
        elif torch.is_grad_enabled():
            call = layout, backend, wanted, tensors, AttentionOptions(*fields)
            found = _NoSecondDerivative.apply(call, *tensors, *fields)
        else:
            found = gradients(layout, backend, wanted, tensors, AttentionOptions(*fields))
        by_name = dict(zip(wanted, found))
        return tuple([by_name.get(name) for name in _INPUTS])


def gradients(
    layout: Layout, backend: str, wanted: list[str], tensors: list[Any], options: AttentionOptions
) -> list[Tensor]:
    """The gradient of each input that `wanted` names."""
    padded: list[Any] = [*tensors, None]
    q, k, v, out, softmax_stats, grad_out, grad_lse = padded[:7]
    kernels = _backends.load(backend)
    if kernels.supports_fused_attention(q, v, layout._index, options):
        results = AttentionOutput(out, softmax_stats, None), AttentionGradOutput(grad_out, grad_lse)
        grads = kernels.attention_backward(q, k, v, layout._index, options, *results, wanted)
        return [grads[name] for name in wanted]
    # Only tensors pass from a forward custom op to its backward one, so this recomputes.
    with autograd.recording():
        given = {"q": q, "k": k, "v": v, **options._asdict()}
        inputs: dict[str, Any] = {
            name: x.detach().requires_grad_(name in wanted) if isinstance(x, Tensor) else x
            for name, x in given.items()
        }
        leaves = [inputs[name] for name in wanted]
        q, k, v = (inputs.pop(name) for name in "qkv")
        out, _, lse = unfused.attention(q, k, v, layout, AttentionOptions(**inputs), backend)
        if grad_lse is None or lse is None or not lse.requires_grad:
            return list(torch.autograd.grad(out, leaves, grad_out))
        return list(torch.autograd.grad([out, lse], leaves, [grad_out, grad_lse]))


class _NoSecondDerivative(torch.autograd.Function):
    """Raises in a second derivative. Autograd can skip the node that `once_differentiable` adds."""

    @staticmethod
    def forward(ctx: Any, call: Any, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(gradients(*call))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            'fused attention has no second derivative: run it with use_backend("portable")'
        )


def fake(layout: Tensor, backend: str, q: Tensor, k: Tensor, v: Tensor, options: Any) -> Any:
    rows, dtype = q.shape[:3], acc_dtype(q.dtype)
    lse = [q.new_empty(rows, dtype=dtype)] if options.returns_lse else []
    return [q.new_empty((*rows, v.shape[3])), q.new_empty((*rows, 2), dtype=dtype), *lse]


@custom_op(fake)
def _attention_operator(
    layout: Tensor, backend: str, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> list[Tensor]:
    return results_of(Layout._of_handle(layout), backend, q, k, v, options)


def results_of(
    mask: Layout, backend: str, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions
) -> list[Tensor]:
    """The fields of `AttentionOutput`, without `lse` if there is none."""
    kernels = _backends.load(backend)
    if kernels.supports_fused_attention(q, v, mask._index, options):
        results = kernels.attention(q, k, v, mask._index, options)
    else:
        with torch.no_grad():
            out, _, lse = unfused.attention(q, k, v, mask, options, backend)
        results = out, q.new_zeros((*q.shape[:3], 2), dtype=acc_dtype(q.dtype)), lse
    return [x.contiguous() for x in results if x is not None]


def _fake_backward(layout: Tensor, backend: str, wanted: Any, tensors: Any, options: Any) -> Any:
    inputs = dict(zip("qkv", tensors), **options._asdict())
    return [inputs[name].new_empty(inputs[name].shape) for name in wanted]


@custom_op(_fake_backward)
def _attention_backward_operator(
    layout: Tensor, backend: str, wanted: list[str], saved: list[Tensor], options: AttentionOptions
) -> list[Tensor]:
    grads = gradients(Layout._of_handle(layout), backend, wanted, saved, options)
    return [x.contiguous() for x in grads]
