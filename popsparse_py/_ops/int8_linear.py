"""The product of an int8 layer. Backward raises, except in `straight_through_linear`."""

from __future__ import annotations

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _backends
from .._backends.portable import rotation
from .._compat import autocast, tracing
from .._compat.custom_op import custom_op, no_gradient
from .._utils import checks
from ..layout import Layout
from . import dispatch, matmul
from .export import keep_kernels

_NO_GRADIENT = (
    "an int8 layer is for inference, and has no gradient: train the model before quantize, "
    "or densify it. To train only later layers, run this one under torch.no_grad()"
)


def quantized_linear(
    weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
) -> Tensor:
    """Maps `[..., inputs]` to `[..., outputs]`, as `_backends/interface.py` defines it."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(quantized_linear, weight, scale, bias, input, layout)
    checks.tensor("input", input)
    backend = _backends.name_for(input)
    if backend != "cpu":
        if backend == "ipu" or tracing.running_on_ipu():
            raise ValueError(
                "an int8 layer cannot run under PopTorch: wrap the model as it was before "
                "quantize, or densify it"
            )
        backend = "portable"
        _check_state(weight, scale, bias, input, layout)  # the C++ kernel does this itself
    checks.floating("input", input)
    if autocast.is_on_anywhere():
        (input,) = autocast.cast(input)
    (outputs, inputs), shape = layout.shape, tuple(input.shape)
    if not shape or shape[-1] != inputs:
        raise ValueError(f"input must be [..., {inputs}] for this layer, got shape {shape}")

    if backend == "cpu" and not (tracing.is_compiling() or dispatch.needs_grad(input, scale, bias)):
        # A view takes as long as all these checks together, so avoid making one.
        rows = input if dispatch.is_one_matrix(shape) else input.flatten(0, -2)
        out = _backends.load("cpu").quantized_linear(weight, scale, bias, layout._index, rows)
        return out if len(shape) == 2 else out.resize_(*shape[:-1], outputs)
    if backend == "portable" and keep_kernels.is_on():
        return keep_kernels.quantized_linear(weight, scale, bias, input, layout)

    rows = input if len(shape) == 2 else input.reshape(math.prod(shape[:-1]), inputs)
    if backend == "portable" and tracing.under_transform():
        out = _Transformed.apply(weight, scale, bias, rows, layout)
    elif dispatch.needs_grad(rows, scale, bias):
        out = _Linear.apply(weight, scale, bias, rows, layout, backend)
    else:
        out = _Linear.forward(None, weight, scale, bias, rows, layout, backend)
    return out if len(shape) == 2 else out.view(*shape[:-1], outputs)


def _check_state(
    weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
) -> None:
    """Checks a layer's tensors, which a caller can replace. torch's ops would cast or broadcast."""
    if weight.dtype is not torch.int8 or scale.dtype is not torch.float32:
        raise TypeError(
            f"weight must be int8 and scale float32, got {weight.dtype} and {scale.dtype}"
        )
    for name, tensor, shape in (
        ("weight", weight, (layout.num_blocks, *layout.block)),
        ("scale", scale, layout.shape[:1]),
        ("bias", bias, layout.shape[:1]),
    ):
        if tensor is not None:
            checks.same_device("input", input, name, tensor)
            if tuple(tensor.shape) != shape:
                raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        input: Tensor,
        layout: Layout,
        backend: str,
    ) -> Tensor:
        if not tracing.is_compiling():
            kernels = _backends.load(backend)
            return kernels.quantized_linear(weight, scale, bias, layout._index, input)
        if ctx is not None:
            ctx.save_for_backward(scale, bias)
            ctx.inputs = input.shape[1]
        return _quantized_linear_operator(
            weight, scale, bias, input, layout._handle, layout.shape[0], backend
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not tracing.is_compiling():
            raise RuntimeError(_NO_GRADIENT)
        never, (scale, bias) = no_gradient(grad, _NO_GRADIENT), ctx.saved_tensors
        grad_scale = never.to(scale.dtype).expand(scale.shape)
        grad_bias = None if bias is None else never.to(bias.dtype).expand(bias.shape)
        return None, grad_scale, grad_bias, never.expand(grad.shape[0], ctx.inputs), None, None


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` needs. Its `apply` is too slow for ordinary calls."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
    ) -> Tensor:
        return _Linear.forward(None, weight, scale, bias, input, layout, "portable")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise RuntimeError(_NO_GRADIENT)

    jvp = backward


@custom_op(lambda weight, scale, bias, x, layout, outputs, _: x.new_empty((x.shape[0], outputs)))
def _quantized_linear_operator(
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    input: Tensor,
    layout: Tensor,
    outputs: int,
    backend: str,
) -> Tensor:
    index = dispatch.index_named(layout)
    return _backends.load(backend).quantized_linear(weight, scale, bias, index, input)


def straight_through_linear(
    weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
) -> Tensor:
    """`quantized_linear`, with the gradients of a float layer that has the rounded weights."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(
            straight_through_linear, weight, scale, bias, input, layout
        )
    checks.tensor("input", input)
    if not dispatch.needs_grad(input, bias) or input.shape[-1:] != layout.shape[1:]:
        return quantized_linear(weight, scale, bias, input, layout)  # which refuses a wrong shape
    # Reshape outside the `Function`, since a view that one returns cannot be written in place.
    rows = input.reshape(math.prod(input.shape[:-1]), layout.shape[1])
    out = _StraightThrough.apply(weight, scale, bias, rows, layout)
    return out.view(*input.shape[:-1], layout.shape[0])


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, scale: Tensor, bias: Tensor | None, input: Tensor, layout: Layout
    ) -> Tensor:
        ctx.save_for_backward(weight, scale)
        ctx.layout, ctx.backend = dispatch.for_backward(layout), _backends.name_for(input)
        return quantized_linear(weight, scale, bias, input, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, scale = ctx.saved_tensors
        grad, backend = dispatch.grad_output(grad, ctx.backend)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grad_input = None
        if ctx.needs_input_grad[3]:
            scaled = grad * scale  # at least float32, since it would underflow in float16
            operands = weight.to(scaled.dtype)[None], scaled[None, None]
            grad_input = matmul.spmm(*operands, ctx.layout, False, True, backend)[0, 0]
            grad_input = rotation.rotate_back(grad_input, ctx.layout._rotation)
        return None, None, grad_bias, grad_input, None
