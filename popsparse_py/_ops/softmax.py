"""Softmax over the kept elements of each row of `[batch, blocks, height, width]`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _backends
from .._compat import handles, tracing
from .._compat.custom_op import custom_op
from ..layout import Layout
from . import dispatch
from .export import keep_kernels


def softmax(values: Tensor, layout: Layout, backend: str | None = None) -> Tensor:
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(softmax, values, layout)
    backend = backend or _backends.name_for(values)
    if backend == "portable" and keep_kernels.is_on():
        return keep_kernels.softmax(values, layout)
    return dispatch.runner(_Softmax, backend, values)(values, layout, backend)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, layout: Layout, backend: str) -> Tensor:
        if tracing.is_compiling():
            probabilities = _softmax_operator(values, layout._handle, backend)
        else:
            probabilities = _backends.load(backend).softmax(values, layout._index)
        if ctx is not None:
            ctx.call = layout, backend
            ctx.save_for_backward(probabilities)
        return probabilities

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layout, backend = ctx.call
        grad, backend = dispatch.grad_output(grad, backend)
        (probabilities,) = ctx.saved_tensors
        if tracing.is_compiling():
            return _softmax_grad_operator(probabilities, grad, layout._handle, backend), None, None
        # For a higher derivative, autograd has to see the formula.
        kernels = _backends.load("portable" if torch.is_grad_enabled() else backend)
        return kernels.softmax_grad(probabilities, grad, layout._index), None, None


def _fake(values: Tensor, *_: Any) -> Tensor:
    return values.new_empty(values.shape)


@custom_op(_fake)
def _softmax_operator(values: Tensor, layout: Tensor, backend: str) -> Tensor:
    return _backends.load(backend).softmax(values, handles.resolve(layout)).contiguous()


@custom_op(_fake)
def _softmax_grad_operator(
    probabilities: Tensor, grad: Tensor, layout: Tensor, backend: str
) -> Tensor:
    index = handles.resolve(layout)
    return _backends.load(backend).softmax_grad(probabilities, grad, index).contiguous()
