"""Attention: the public function, its derivative and its operators."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import (
    AttentionGradOutput,
    AttentionOptions,
    AttentionOutput,
    TopKConfig,
    acc_dtype,
)
from ..._backends.ipu import Ipu
from ..._compat import autocast, autograd, tracing
from ..._compat.custom_op import custom_op
from ..._layout.arithmetic import Pair
from ...layout import Layout
from ...patterns import Pattern
from ...selection import Selection, TopK
from .. import dispatch, scores
from ..export import keep_kernels
from ..topk import select as choosing
from . import checks, layout_cache, offsets, pattern_args, unfused
from .offsets import Positions
from .pattern_args import PatternText

# The arguments of `_Attention`, of which the options are the last.
_INPUTS = ("layout", "backend", "q", "k", "v", *AttentionOptions._fields)
# The places of the options that are tensors, and so must be saved through autograd.
_TENSORS = tuple(n for n, x in enumerate(AttentionOptions()) if x is None)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Pattern | Sequence[Pattern],
    *,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    scale: float | Tensor | None = None,
    dropout_p: float = 0.0,
    q_offset: int | Tensor | None = None,
    k_offset: int | Tensor = 0,
    softcap: float | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    select: Selection | TopK | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(q @ k.mT * scale + bias) @ v` over the kept elements only; `[B, H, Lq, Dv]`.

    A query that sees no key gives zeros and zero gradients. A score is scaled, then capped, and
    then gets `relative_bias` and `bias`.

    Args:
        q: `[B, H, Lq, D]`.
        k: `[B or 1, Hkv, Lk, D]`, with `H` a multiple of `Hkv`.
        v: `[B or 1, Hkv, Lk, Dv]`.
        mask: a pattern, a list of `H` patterns, or a layout of 1 or `H` groups.
        key_mask: bool `[B, Lk]`. Keys and values where it is False are ignored, even if NaN.
        segment_ids: integer `[B, L]` if `Lq == Lk`, or else a pair for queries and keys. A query
            sees only the keys of its own segment.
        bias: floats that broadcast to `[B, H, Lq, Lk]`; `-inf` masks.
        scale: a number, or a 0-d tensor. `D ** -0.5` by default.
        dropout_p: applied whenever it is not zero, so pass 0 in evaluation.
        q_offset: the position of the first query, for patterns and `relative_bias`: a number, or
            integers `[B]`. Needed when `Lq != Lk`.
        k_offset: the position of the first key, likewise.
        softcap: `c`, which turns each score `s` into `c * tanh(s / c)`.
        relative_bias: floats `[H or 1, 2R + 1]`. From position `i` to `j`, the score gets the
            entry `R + clamp(j - i, -R, R)`.
        sinks: floats `[H]`. `exp(sinks[h])` joins the denominator of each row.
        select: a `Selection`, or a rule that makes one. A key is then kept only if it is listed.
        return_lse: return `(out, lse)`. `lse`, `[B, H, Lq]`, is the log of each row's sum of
            `exp(s)`, before dropout and without `sinks`: float32, or float64 for float64.
    """
    sizes = checks.sizes(q, k, v)
    if autocast.is_on_anywhere():
        q, k, v = autocast.cast(q, k, v)
    checks.types(q, k, v)
    checked: Any = checks.mask(mask, sizes)
    rule = None if select is None else _rule_of(select)
    uses_offsets = relative_bias is not None or rule is not None
    takes_offsets = uses_offsets or select is not None
    starts = offsets.check(
        q_offset, k_offset, q, sizes.queries, sizes.keys, checked, uses_offsets, takes_offsets
    )
    options = checks.options(
        q,
        k,
        sizes,
        starts,
        key_mask=key_mask,
        segment_ids=segment_ids,
        scale=scale,
        softcap=softcap,
        relative_bias=relative_bias,
        bias=bias,
        sinks=sinks,
        dropout_p=dropout_p,
        return_lse=return_lse,
    )
    if select is not None and isinstance(select, Selection):
        options = _with_lists(options, select.indices, select.block, q, k)
    if not dispatch.custom_ops_unavailable():
        return _attend(q, k, v, checked, starts, options, rule)
    if tracing.is_exporting() and not isinstance(checked, Layout):
        checked = pattern_args.write(checked)
    return dispatch.call_outside_dynamo(_attend, q, k, v, checked, starts, options, rule)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    starts: Positions,
    options: AttentionOptions,
    rule: TopKConfig | None,
) -> Tensor | tuple[Tensor, Tensor]:
    backend = _backends.name_for(q)
    if backend == "portable" and keep_kernels.covers(mask, options, rule):
        return keep_kernels.attention(q, k, v, mask, starts, options, rule)
    if isinstance(mask, Layout):
        layout = mask
    else:
        selects = rule is not None or options.block_indices is not None
        layout = layout_cache.lower(mask, q, k, starts, backend, selects)
    if rule is not None:
        indices = choosing.indices(q, k, mask, layout, starts, options, rule, None, backend)
        options = _with_lists(options, indices, (rule.height, rule.width), q, k)
    learnable = q, k, v, options.scale_tensor, options.relative_bias, options.bias, options.sinks
    if tracing.is_compiling():
        return dispatch.runner(_Attention, backend, *learnable)(layout, backend, q, k, v, *options)
    kernels = _backends.load(backend)
    if isinstance(kernels, Ipu) and kernels.supports_fused_attention(q, v, layout._index, options):
        out, lse = kernels.attend(q, k, v, layout._index, options)
        return _returned(scores.finish(out, lse, options, q.dtype))
    if backend not in _backends.NATIVE or not kernels.supports_fused_attention(
        q, v, layout._index, options
    ):
        return _returned(unfused.attention(q, k, v, layout, options, backend))
    if dispatch.needs_grad(*learnable):
        return _Attention.apply(layout, backend, q, k, v, *options)
    return _returned(kernels.attention(q, k, v, layout._index, options))


def _rule_of(select: Any) -> TopKConfig | None:
    if not isinstance(select, (Selection, TopK)):
        raise TypeError(f"select must be a Selection or a TopK, got {type(select).__name__}")
    return select._rule() if isinstance(select, TopK) else None


def _with_lists(
    options: AttentionOptions, indices: Tensor, block: Pair, q: Tensor, k: Tensor
) -> AttentionOptions:
    # Older compilers refuse `_replace`.
    fields: dict[str, Any] = dict(zip(AttentionOptions._fields, options))
    fields["block_indices"] = checks.indices(indices, block[0], q, k)
    fields["q_block_size"], fields["kv_block_size"] = block
    return AttentionOptions(*fields.values())


def _returned(results: AttentionOutput) -> Tensor | tuple[Tensor, Tensor]:
    return results.out if results.lse is None else (results.out, results.lse)


def _fuses(backend: str, q: Tensor, v: Tensor, layout: Layout, options: AttentionOptions) -> bool:
    return backend in _backends.NATIVE and _backends.load(backend).supports_fused_attention(
        q, v, layout._index, options
    )


class _Attention(torch.autograd.Function):
    """It takes the options flattened, as autograd sees only the tensors among its arguments."""

    @staticmethod
    def forward(
        ctx: Any, layout: Layout, backend: str, q: Tensor, k: Tensor, v: Tensor, *fields: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        if tracing.is_compiling():
            out, softmax_stats, *lse = _attention_operator(
                layout._handle, backend, q, k, v, *fields
            )
            results = AttentionOutput(out, softmax_stats, lse[0] if lse else None)
        else:
            options = AttentionOptions(*fields)
            results = _backends.load(backend).attention(q, k, v, layout._index, options)
        if ctx is not None:
            ctx.call = (
                layout,
                backend,
                [x if n not in _TENSORS else None for n, x in enumerate(fields)],
            )
            ctx.save_for_backward(
                q, k, v, results.out, results.softmax_stats, *[fields[n] for n in _TENSORS]
            )
        return _returned(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        layout, backend, numbers = ctx.call
        grad_out, backend = dispatch.upstream(grads[0], backend)
        grad_lse, backend = dispatch.upstream(grads[1], backend) if grads[1:] else (None, backend)
        q, k, v, out, softmax_stats, *tensors = ctx.saved_tensors
        fields = list(numbers)
        for n, tensor in zip(_TENSORS, tensors):
            fields[n] = tensor
        wanted = [name for name, needed in zip(_INPUTS, ctx.needs_input_grad) if needed]
        arguments: Any = backend, wanted, q, k, v, out, softmax_stats, grad_out, grad_lse, *fields
        if tracing.is_compiling():
            found = _attention_backward_operator(layout._handle, *arguments)
        elif torch.is_grad_enabled():
            found = _LastDerivative.apply(layout, *arguments)
        else:
            found = _gradients(layout, *arguments)
        by_name = dict(zip(wanted, found))
        return tuple([by_name.get(name) for name in _INPUTS])


def _gradients(
    layout: Layout,
    backend: str,
    wanted: list[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *fields: Any,
) -> list[Tensor]:
    """One for each of the names in `wanted`."""
    options = AttentionOptions(*fields)
    if _fuses(backend, q, v, layout, options):
        results, upstream = (
            AttentionOutput(out, softmax_stats, None),
            AttentionGradOutput(grad_out, grad_lse),
        )
        grads = _backends.load(backend).attention_backward(
            q, k, v, layout._index, options, results, upstream, wanted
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
        again = unfused.attention(q, k, v, layout, AttentionOptions(**inputs), backend)
        if grad_lse is None or again.lse is None or not again.lse.requires_grad:
            return list(torch.autograd.grad(again.out, leaves, grad_out))
        return list(torch.autograd.grad([again.out, again.lse], leaves, [grad_out, grad_lse]))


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
    rows, wide = q.shape[:3], acc_dtype(q.dtype)
    lse = [q.new_empty(rows, dtype=wide)] if AttentionOptions(*fields).returns_lse else []
    return [q.new_empty((*rows, v.shape[3])), q.new_empty((*rows, 2), dtype=wide), *lse]


@custom_op(_empty_results, AttentionOptions)
def _attention_operator(
    layout: Tensor, backend: str, q: Tensor, k: Tensor, v: Tensor, *fields: Any
) -> list[Tensor]:
    """The fields of `AttentionOutput`, without `lse` if there is none."""
    options, mask = AttentionOptions(*fields), Layout._of_handle(layout)
    if _fuses(backend, q, v, mask, options):
        results = _backends.load(backend).attention(q, k, v, mask._index, options)
    else:
        with torch.no_grad():
            results = unfused.attention(q, k, v, mask, options, backend)
        unused = q.new_zeros((*q.shape[:3], 2), dtype=acc_dtype(q.dtype))
        results = results._replace(softmax_stats=unused)
    return [x.contiguous() for x in results if x is not None]


def _empty_gradients(
    layout: Tensor, backend: str, wanted: list[str], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Tensor]:
    options = AttentionOptions(*rest[-len(AttentionOptions._fields) :])
    inputs = {"q": q, "k": k, "v": v, **options._asdict()}
    return [inputs[name].new_empty(inputs[name].shape) for name in wanted]


@custom_op(_empty_gradients, AttentionOptions)
def _attention_backward_operator(
    layout: Tensor,
    backend: str,
    wanted: list[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_stats: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    *fields: Any,
) -> list[Tensor]:
    arguments: Any = backend, wanted, q, k, v, out, softmax_stats, grad_out, grad_lse, *fields
    return [x.contiguous() for x in _gradients(Layout._of_handle(layout), *arguments)]
