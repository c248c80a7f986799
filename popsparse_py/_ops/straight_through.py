"""The product of a frozen int8 layer, for training what lies before it, such as an adapter."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._common import checks
from ..layout import Layout
from . import products, routing
from .quantized import quantized_linear


def straight_through_linear(
    weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
) -> Tensor:
    """`quantized_linear`, with the gradients of a float layer that has the rounded weights."""
    if routing.needs_detour():
        return routing.detour(straight_through_linear, weight, scale, bias, input, layout)
    checks.tensor("input", input)
    if not routing.learns(input, bias) or input.shape[-1:] != layout.shape[1:]:
        return quantized_linear(weight, scale, bias, input, layout)  # which refuses a wrong shape
    # Out here, since torch lets nobody write into a view that a `Function` returns.
    rows = input.reshape(math.prod(input.shape[:-1]), layout.shape[1])
    return _Linear.apply(weight, scale, bias, rows, layout).view(*input.shape[:-1], layout.shape[0])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.layout = routing.for_backward(layout)
        return quantized_linear(weight, scale, bias, input, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_input = None
        if ctx.needs_input_grad[3]:
            scaled = grad * scale  # at least float32, since it would underflow in float16
            steps = weight.to(scaled.dtype)
            grad_input = products.matmul(steps[None], scaled[None, None], ctx.layout, False, True)
            grad_input = grad_input[0, 0]
        return None, None, grad_bias, grad_input, None
