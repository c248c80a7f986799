"""Registers the operators' gradients. The products' formulas are those that eager calls use."""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from .._backends import gradients
from . import ops


class _Products:
    """The products as the formulas call them, with a handle in place of the index."""

    def __init__(self, sizes: list[int], backend: str) -> None:
        self._rest = sizes, backend

    def matmul(self, values: Tensor, layout: Any, dense: Tensor, *sides: bool) -> Tensor:
        return ops.matmul(values, dense, layout, *self._rest, *sides)

    def sampled(self, a: Tensor, b: Tensor, layout: Any) -> Tensor:
        return ops.sampled(a, b, layout, *self._rest)


def _register_product(operator: Any, formula: Any) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        first, second, layout, sizes, backend, *ctx.sides = inputs
        ctx.products = _Products(sizes, backend)
        ctx.save_for_backward(layout, *gradients.needed_factors(ctx, first, second))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layout, first, second = ctx.saved_tensors
        return _padded(ctx, formula(ctx.products, layout, grad, first, second, *ctx.sides))

    operator.register_autograd(backward, setup_context=save)


def _register_conversion(operator: Any, inverse: Any) -> None:
    def save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        source, layout, ctx.sizes = inputs
        ctx.shape = source.shape
        ctx.save_for_backward(layout)

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # One dense matrix may have served every group.
        return _padded(ctx, [inverse(grad, *ctx.saved_tensors, ctx.sizes).sum_to_size(ctx.shape)])

    operator.register_autograd(backward, setup_context=save)


def _save_softmax(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, layout, ctx.backend = inputs
    ctx.save_for_backward(output, layout)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    probabilities, layout = ctx.saved_tensors
    return _padded(ctx, [ops.softmax_grad(probabilities, grad, layout, ctx.backend)])


def _save_attention(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:-4])
    ctx.settings = inputs[-4:]


def _attention_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    grads = ops.attention_backward(grad, *ctx.saved_tensors, *ctx.settings)
    layout_seed_and_masks = [None] * 5
    return _padded(ctx, [*grads[:3], *layout_seed_and_masks, *grads[3:]])


def _padded(ctx: Any, grads: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return (*grads, *[None] * (len(ctx.needs_input_grad) - len(grads)))


_register_product(ops.matmul, gradients.matmul_grads)
_register_product(ops.sampled, gradients.sampled_grads)
_register_conversion(ops.from_dense, ops.to_dense)
_register_conversion(ops.to_dense, ops.from_dense)
ops.softmax.register_autograd(_softmax_backward, setup_context=_save_softmax)
ops.attention.register_autograd(_attention_backward, setup_context=_save_attention)
