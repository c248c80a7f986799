"""Picks how attention with a `score_mod` runs. Has its `autograd.Function` and its custom ops."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from .... import _backends
from ...._backends.interface import AttentionOptions, AttentionOutput, acc_dtype
from ...._backends.portable import non_finite
from ...._backends.portable.program import Program
from ...._compat import autocast, autograd, tracing
from ...._compat.custom_op import custom_op
from ....layout import Layout
from ... import dispatch
from .. import function, unfused
from . import chunked
from .fusion import adds_bias, fuse
from .instructions import translate
from .trace import PackedProgram, Traced, packed, unpacked

_FIELDS = len(AttentionOptions._fields)
_NAMES = ("q", "k", "v", *AttentionOptions._fields)  # of the inputs before the captured tensors


def attention(
    layout: Layout,
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionOptions,
    program: Traced,
) -> Tensor | tuple[Tensor, Tensor]:
    inputs = [q, k, v, *options, *program.tensors]
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if tracing.is_compiling():
        program = packed(program)
    else:
        program = unpacked(program)
        if not dispatch.needs_grad(*tensors) and adds_bias(program):
            results = _interpret(layout, backend, [q, k, v], options, program)
            if results is not None:
                return function.returned(results)
        with autocast.off(q):
            fused = fuse(program, options, q, layout._index, backend)
        if fused is not None:
            return function.attend(layout, backend, q, k, v, fused)
        if not chunked.covers(options, backend):
            return function.returned(unfused.attention(q, k, v, layout, options, backend, program))
    run = dispatch.runner(_Attention, backend, *tensors)
    return run(layout, backend, program.form, program.numbers, *inputs)


def _interpret(
    layout: Layout, backend: str, qkv: list[Tensor], options: AttentionOptions, program: Program
) -> AttentionOutput | None:
    """A forward pass in which the CPU's kernel interprets the program, or None if it cannot.

    That is also quicker than `relative_bias`, which prepares for a backward pass.
    """
    kernels, q, index = _backends.load(backend), qkv[0], layout._index
    if not (chunked.covers(options, backend) and kernels.suits_instructions(q, index)):
        return None
    with autocast.off(q):
        code = translate(program, q, index)
    results = code and kernels.attention(*qkv, index, options, code)
    # Another route keeps a masked NaN out, or reports an index that is out of range.
    return results if results and non_finite.is_finite(results.out) else None


def _not_fused(
    layout: Layout, backend: str, qkv: list[Tensor], options: AttentionOptions, program: Program
) -> AttentionOutput:
    q, k, v = qkv
    if not chunked.covers(options, backend):
        return unfused.attention(q, k, v, layout, options, backend, program)
    return _interpret(layout, backend, qkv, options, program) or chunked.forward(
        _backends.load(backend), q, k, v, layout._index, options, program
    )


def _split(inputs: Any) -> tuple[list[Tensor], AttentionOptions, list[Tensor]]:
    """`q`, `k` and `v`; the options; and the captured tensors."""
    end = 3 + _FIELDS
    return list(inputs[:3]), AttentionOptions(*inputs[3:end]), list(inputs[end:])


class _Attention(torch.autograd.Function):
    """Eagerly it serves what is not fused. When compiled, its ops choose as `attention` does."""

    @staticmethod
    def forward(
        ctx: Any, layout: Layout, backend: str, form: Any, numbers: list[Any], *inputs: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        qkv, options, captured = _split(inputs)
        if tracing.is_compiling():
            out, stats, *lse = _modified_attention_operator(
                layout._handle, backend, ctx is not None, qkv, form, numbers, captured, *options
            )
            results, kept = AttentionOutput(out, stats, lse[0] if lse else None), [out, stats]
        else:
            program, kept = Program(form, numbers, captured), []
            results = _not_fused(layout, backend, qkv, options, program)
        if ctx is not None:
            places = [n for n, x in enumerate(inputs) if isinstance(x, Tensor)]
            others = [None if isinstance(x, Tensor) else x for x in inputs]
            ctx.call = layout, backend, form, numbers, places, others
            ctx.save_for_backward(*[inputs[n] for n in places], *kept)
        return function.returned(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[Tensor | None, ...]:
        layout, backend, form, numbers, places, others = ctx.call
        saved, inputs = ctx.saved_tensors, list(others)
        for n, tensor in zip(places, saved):
            inputs[n] = tensor
        qkv, options, captured = _split(inputs)
        wanted, grads = [n for n in places if ctx.needs_input_grad[4 + n]], []
        for grad in given:
            grad, backend = dispatch.grad_output(grad, backend)
            grads.append(grad)
        if tracing.is_compiling():
            tensors = [*qkv, *saved[len(places) :], *grads]
            found = _modified_attention_backward_operator(
                layout._handle, backend, wanted, tensors, form, numbers, captured, *options
            )
        else:
            program = Program(form, numbers, captured)
            found = _gradients(layout, backend, wanted, qkv, grads, options, program)
        by_place = dict(zip(wanted, found))
        return (None, None, None, None, *[by_place.get(n) for n in range(len(inputs))])


def _gradients(
    layout: Layout,
    backend: str,
    wanted: list[int],
    qkv: list[Tensor],
    grads: list[Tensor],
    options: AttentionOptions,
    program: Program,
) -> list[Tensor]:
    """Of the inputs at the `wanted` places, for a program that is not fused."""
    has_graph = torch.is_grad_enabled()
    if chunked.covers(options, backend) and not has_graph:
        flags = [n in wanted for n in (0, 1, 2)]
        flags += [len(_NAMES) + n in wanted for n in range(len(program.tensors))]
        kernels = _backends.load(backend)
        return chunked.backward(kernels, qkv, layout._index, options.scale, program, grads, flags)
    with autograd.recording():
        inputs = _as_leaves([*qkv, *options, *program.tensors], wanted, has_graph)
        (q, k, v), options, captured = _split(inputs)
        program = program._replace(tensors=captured)
        out, _, lse = unfused.attention(q, k, v, layout, options, backend, program)
    return _pull_back([out, lse], grads, [inputs[n] for n in wanted], has_graph)


def _as_leaves(inputs: list[Any], wanted: list[int], has_graph: bool = False) -> list[Any]:
    def leaf(n: int, x: Tensor) -> Tensor:
        return x.view_as(x) if has_graph else x.detach().requires_grad_(n in wanted)

    return [leaf(n, x) if isinstance(x, Tensor) else x for n, x in enumerate(inputs)]


def _pull_back(
    results: list[Any], grads: list[Tensor], leaves: list[Tensor], has_graph: bool = False
) -> list[Tensor]:
    pairs = [(x, grad) for x, grad in zip(results, grads) if x.requires_grad]
    found: Any = itertools.repeat(None)
    if pairs and leaves:
        outputs, own = zip(*pairs)
        found = torch.autograd.grad(outputs, leaves, own, create_graph=has_graph, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(leaves, found)]


def _fake(layout: Tensor, backend: str, _: bool, qkv: Any, program: Any, options: Any) -> Any:
    q, k, v = qkv
    return function.fake(layout, backend, q, k, v, options)


@custom_op(_fake)
def _modified_attention_operator(
    layout: Tensor,
    backend: str,
    has_backward: bool,
    qkv: list[Tensor],
    given: PackedProgram,
    options: AttentionOptions,
) -> list[Tensor]:
    """The fields of `AttentionOutput`, without `lse` if there is none."""
    (q, k, v), program, mask = qkv, unpacked(given), Layout._of_handle(layout)
    with torch.no_grad():
        is_quicker = not has_backward and adds_bias(program)
        results = _interpret(mask, backend, qkv, options, program) if is_quicker else None
        fused = None if results else fuse(program, options, q, mask._index, backend)
        if fused is not None:
            return function.results_of(mask, backend, q, k, v, fused)
        out, _, lse = results or _not_fused(mask, backend, qkv, options, program)
    stats = q.new_zeros((*q.shape[:3], 2), dtype=acc_dtype(q.dtype))
    return [x.contiguous() for x in (out, stats, lse) if x is not None]


def _fake_backward(
    layout: Tensor, backend: str, wanted: Any, saved: Any, given: Any, options: Any
) -> Any:
    inputs = [*saved[:3], *options, *given.tensors]
    return [inputs[n].new_empty(inputs[n].shape) for n in wanted]


@custom_op(_fake_backward)
def _modified_attention_backward_operator(
    layout: Tensor,
    backend: str,
    wanted: list[int],
    saved: list[Tensor],
    given: PackedProgram,
    options: AttentionOptions,
) -> list[Tensor]:
    """`saved` holds `q`, `k`, `v`, `out`, the softmax statistics, and the results' gradients."""
    program, mask = unpacked(given), Layout._of_handle(layout)
    with autograd.recording():
        leaves = _as_leaves([*[None] * len(_NAMES), *program.tensors], wanted)
        of_leaves = program._replace(tensors=leaves[len(_NAMES) :])
        fused = fuse(of_leaves, options, saved[0], mask._index, backend)
    with torch.no_grad():
        if fused is None:
            found = _gradients(mask, backend, wanted, saved[:3], saved[5:], options, program)
        else:
            names = [_NAMES[n] for n in wanted if n < len(_NAMES)]
            is_new = fused.relative_bias is not options.relative_bias
            table = ["relative_bias"] if is_new and fused.relative_bias_requires_grad else []
            found = function.gradients(mask, backend, names + table, saved, fused)
            captured = [leaves[n] for n in wanted[len(names) :]]
            found[len(names) :] = _pull_back([fused.relative_bias], found[len(names) :], captured)
    return [x.contiguous() for x in found]


def max_scores(
    layout: Layout, backend: str, q: Tensor, k: Tensor, scale: float, program: Traced
) -> Tensor:
    """The largest score of each row, `[B, H, Lq]`, with no gradient."""
    q, k = q.detach(), k.detach()
    fields: Any = program.form, program.numbers, [x.detach() for x in program.tensors]
    if tracing.is_compiling():
        return _max_scores_operator(layout._handle, backend, q, k, scale, *packed(fields))
    program = unpacked(fields)
    return chunked.max_scores(_backends.load(backend), q, k, layout._index, scale, program)


@custom_op(lambda layout, backend, q, *_: q.new_empty(q.shape[:3], dtype=acc_dtype(q.dtype)))
def _max_scores_operator(
    layout: Tensor, backend: str, q: Tensor, k: Tensor, scale: float, given: PackedProgram
) -> Tensor:
    return max_scores(Layout._of_handle(layout), backend, q, k, scale, given)
