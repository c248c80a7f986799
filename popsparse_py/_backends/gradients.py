"""Makes a differentiable back end of plain kernels.

The sampled product, the product and its transpose are each other's gradients, so they and softmax
differentiate to any order. Fused attention differentiates once.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _compat
from .._checks import Pair
from .._index import BlockIndex
from . import blocks, stepwise
from .interface import AttentionOptions, Kernels, Steps, accumulator


class KernelBackend:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def matmul(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        if torch.is_grad_enabled() and (values.requires_grad or dense.requires_grad):
            return _Matmul.apply(values, dense, self, index, transpose, dense_first)
        return self.kernels.matmul(values, index, dense, transpose, dense_first)

    def sampled(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
            return _Sampled.apply(a, b, self, index)
        return self.kernels.sampled(a, b, index)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        if torch.is_grad_enabled() and values.requires_grad:
            return _Softmax.apply(values, self, index)
        return self.kernels.softmax(values, index)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> Tensor:
        if learns_bias(options):
            return stepwise.attention(self, q, k, v, index, options, accumulator(q.dtype))
        seed = dropout_seed(q, options)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _Attention.apply(q, k, v, self, index, options, seed)
        return self.kernels.attention_forward(q, k, v, index, options, seed)[0]

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        return self.kernels.pattern_block(q, k)


def learns_bias(options: AttentionOptions) -> bool:
    """The fused kernels give no gradient for the bias."""
    return options.bias is not None and options.bias.requires_grad and torch.is_grad_enabled()


def dropout_seed(q: Tensor, options: AttentionOptions) -> Tensor | None:
    return torch.randint(2**62, (1,), device=q.device) if options.dropout_p else None


def needed_factors(ctx: Any, first: Tensor, second: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Each factor of a product serves only the gradient of the other."""
    for_first, for_second = ctx.needs_input_grad[:2]
    return first if for_second else None, second if for_first else None


def matmul_grads(
    steps: Steps,
    index: BlockIndex,
    grad: Tensor,
    values: Tensor | None,
    dense: Tensor | None,
    transpose: bool,
    dense_first: bool,
) -> tuple[Tensor | None, Tensor | None]:
    grad_values = grad_dense = None
    if dense is not None:
        a, b = (dense.mT, grad) if dense_first else (grad, dense.mT)
        a, b = (b.mT, a.mT) if transpose else (a, b)
        grad_values = steps.sampled(a, b, index)
    if values is not None:
        grad_dense = steps.matmul(values, index, grad, not transpose, dense_first)
    return grad_values, grad_dense


def sampled_grads(
    steps: Steps, index: BlockIndex, grad: Tensor, a: Tensor | None, b: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    grad_a = None if b is None else steps.matmul(grad, index, b.mT, False, False)
    grad_b = None if a is None else steps.matmul(grad, index, a.mT, False, True)
    return grad_a, grad_b


def softmax_grad(steps: Steps, index: BlockIndex, grad: Tensor, probabilities: Tensor) -> Tensor:
    weighted = probabilities * blocks.fill_masked(grad, index)
    ones = grad.new_ones(()).expand(len(grad), index.groups, index.shape[1], 1)
    row_sums = steps.matmul(weighted, index, ones, False, False)
    return weighted - probabilities * blocks.gather(row_sums, index)


def _check_unwatched() -> None:
    """Under a transform or a tracer, the forward pass would have run on `portable`."""
    if _compat.needs_torch_ops():
        raise RuntimeError(
            "this backward pass runs under a transform or a tracer, but its forward pass did not: "
            'run that with use_backend("portable")'
        )


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        dense: Tensor,
        backend: KernelBackend,
        index: BlockIndex,
        transpose: bool,
        dense_first: bool,
    ) -> Tensor:
        ctx.call = backend, index, transpose, dense_first
        ctx.save_for_backward(*needed_factors(ctx, values, dense))
        return backend.kernels.matmul(values, index, dense, transpose, dense_first)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_unwatched()
        backend, index, transpose, dense_first = ctx.call
        values, dense = ctx.saved_tensors
        grads = matmul_grads(backend, index, grad, values, dense, transpose, dense_first)
        return (*grads, None, None, None, None)


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, backend: KernelBackend, index: BlockIndex
    ) -> Tensor:
        ctx.call = backend, index
        ctx.save_for_backward(*needed_factors(ctx, a, b))
        return backend.kernels.sampled(a, b, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_unwatched()
        backend, index = ctx.call
        a, b = ctx.saved_tensors
        return (*sampled_grads(backend, index, grad, a, b), None, None)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, backend: KernelBackend, index: BlockIndex) -> Tensor:
        probabilities = backend.kernels.softmax(values, index)
        ctx.call = backend, index
        ctx.save_for_backward(probabilities)
        return probabilities

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_unwatched()
        backend, index = ctx.call
        (probabilities,) = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return backend.kernels.softmax_grad(probabilities, grad, index), None, None
        # A higher derivative is wanted, so the formula has to be visible to autograd.
        return softmax_grad(backend, index, grad, probabilities), None, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        backend: KernelBackend,
        index: BlockIndex,
        options: AttentionOptions,
        seed: Tensor | None,
    ) -> Tensor:
        out, statistics = backend.kernels.attention_forward(q, k, v, index, options, seed)
        ctx.call = backend, index, options[:2]
        ctx.save_for_backward(q, k, v, out, statistics, seed, *options[2:])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _check_unwatched()
        backend, index, numbers = ctx.call
        q, k, v, out, statistics, seed, *masks = ctx.saved_tensors
        options = AttentionOptions(*numbers, *masks)
        run = backend.kernels.attention_backward
        arguments = grad, q, k, v, out, statistics, index, options, seed
        grads = (
            _LastDerivative.apply(run, *arguments) if torch.is_grad_enabled() else run(*arguments)
        )
        return (*grads, None, None, None, None)


class _LastDerivative(torch.autograd.Function):
    """Unlike `once_differentiable`, it lies on the path to the inputs, so it cannot be skipped."""

    @staticmethod
    def forward(ctx: Any, run: Any, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(run(*arguments))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            'fused attention has no second derivative: run it with use_backend("portable")'
        )
