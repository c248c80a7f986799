"""SpMM and SDDMM. They are each other's gradients, to any order.

Operands have the shapes that `_backends/interface.py` gives; `broadcast` brings them into those.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _backends
from .._backends.portable import non_finite
from .._compat import autograd, handles, tracing
from .._compat.custom_op import custom_op
from ..layout import Layout
from . import dispatch
from .export import keep_kernels


def spmm(
    values: Tensor,
    dense: Tensor,
    layout: Layout,
    transpose: bool,
    dense_first: bool,
    backend: str | None = None,
) -> Tensor:
    """`S @ dense`, or `dense @ S`; with `transpose`, the transpose of `S` takes its place."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(spmm, values, dense, layout, transpose, dense_first)
    backend = backend or _backends.name_for(dense)
    if backend == "portable":
        if keep_kernels.is_on():
            return keep_kernels.spmm(values, dense, layout, transpose, dense_first)
        if _needs_masked_backward(layout, values, dense):
            return _SpMM.apply(values, dense, layout, transpose, dense_first, backend)
    run = dispatch.runner(_SpMM, backend, values, dense)
    return run(values, dense, layout, transpose, dense_first, backend)


def sddmm(a: Tensor, b: Tensor, layout: Layout, backend: str | None = None) -> Tensor:
    """The values of `a @ b` at the kept elements."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(sddmm, a, b, layout)
    backend = backend or _backends.name_for(a)
    if backend == "portable":
        if keep_kernels.is_on():
            return keep_kernels.sddmm(a, b, layout)
        if _needs_masked_backward(layout, a, b):
            return _SDDMM.apply(a, b, layout, backend)
    return dispatch.runner(_SDDMM, backend, a, b)(a, b, layout, backend)


def _needs_masked_backward(layout: Layout, *factors: Tensor) -> bool:
    """Plain autograd would multiply whole blocks, and let a NaN through their masked slots."""
    if tracing.is_compiling() or not dispatch.needs_grad(*factors):
        return False
    return len(layout._index.tiles) > 0 and all(map(non_finite.can_branch, factors))


class _SpMM(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        dense: Tensor,
        layout: Layout,
        transpose: bool,
        dense_first: bool,
        backend: str,
    ) -> Tensor:
        if ctx is not None:
            ctx.call = dispatch.for_backward(layout), transpose, dense_first, backend
            _save_factors(ctx, values, dense)
        if tracing.is_compiling():
            outer, sides = layout.shape[int(transpose != dense_first)], (transpose, dense_first)
            return _spmm_operator(values, dense, layout._handle, outer, *sides, backend)
        out = _backends.load(backend).spmm(values, layout._index, dense, transpose, dense_first)
        if backend not in _backends.NATIVE and layout._check is not None:
            autograd.before_backward(out, layout._check)  # the `backward` below will not run
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layout, transpose, dense_first, backend = ctx.call
        grad, backend = dispatch.grad_output(grad, backend)
        values, dense = _saved_factors(ctx)
        if not tracing.is_compiling() and layout._check is not None:
            layout._check()
        grad_values = grad_dense = None
        if dense is not None:
            a, b = (dense.mT, grad) if dense_first else (grad, dense.mT)
            a, b = (b.mT, a.mT) if transpose else (a, b)
            grad_values = sddmm(a, b, layout, backend)
        if values is not None:
            grad_dense = spmm(values, grad, layout, not transpose, dense_first, backend)
        return grad_values, grad_dense, None, None, None, None


class _SDDMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, layout: Layout, backend: str) -> Tensor:
        if ctx is not None:
            ctx.call = dispatch.for_backward(layout), backend
            _save_factors(ctx, a, b)
        if tracing.is_compiling():
            return _sddmm_operator(a, b, layout._handle, dispatch.sizes_of(layout), backend)
        return _backends.load(backend).sddmm(a, b, layout._index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layout, backend = ctx.call
        grad, backend = dispatch.grad_output(grad, backend)
        a, b = ctx.saved_tensors
        grad_a = None if b is None else spmm(grad, b.mT, layout, False, False, backend)
        grad_b = None if a is None else spmm(grad, a.mT, layout, False, True, backend)
        return grad_a, grad_b, None, None


def _save_factors(ctx: Any, first: Tensor, second: Tensor) -> None:
    """Saves each factor only if the other one requires grad."""
    ctx.save_for_backward(
        first if second.requires_grad else None, second if first.requires_grad else None
    )


def _saved_factors(ctx: Any) -> tuple[Tensor | None, Tensor | None]:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "inplace" not in str(error):
            raise
        hint = (
            "Pruning or loading changes a layer's weight and layout in place: do it after backward"
        )
        raise RuntimeError(f"{error} {hint}.") from None


def fake_spmm(values: Tensor, dense: Tensor, layout: Tensor, outer: int, *flags: Any) -> Tensor:
    (*leading, rows, cols), dense_first = dense.shape, flags[1]
    return dense.new_empty((*leading, *((rows, outer) if dense_first else (outer, cols))))


@custom_op(fake_spmm)
def _spmm_operator(
    values: Tensor,
    dense: Tensor,
    layout: Tensor,
    outer: int,
    transpose: bool,
    dense_first: bool,
    backend: str,
) -> Tensor:
    index = dispatch.index_named(layout)
    return _backends.load(backend).spmm(values, index, dense, transpose, dense_first)


@custom_op(lambda a, b, layout, sizes, backend: a.new_empty((a.shape[0], *sizes[3:])))
def _sddmm_operator(a: Tensor, b: Tensor, layout: Tensor, sizes: list[int], backend: str) -> Tensor:
    return _backends.load(backend).sddmm(a, b, handles.resolve(layout))
