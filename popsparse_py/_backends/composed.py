"""`Kernels` for a back end that has none, and for the gradient of a bias, which no kernel gives.

Nothing but tensors passes from a forward operator to its backward one, so attention is run again
there, with the same dropout, and autograd differentiates that.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _compat
from .._index import BlockIndex
from . import gradients, stepwise
from .interface import AttentionOptions, Steps, accumulator


class Composed:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.matmul, self.sampled, self.softmax = steps.matmul, steps.sampled, steps.softmax

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        wide = accumulator(grad.dtype)
        result = gradients.softmax_grad(self._steps, index, grad.to(wide), probabilities.to(wide))
        return result.to(grad.dtype)

    def attention_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        seed: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        wide = accumulator(q.dtype)
        steps = self._steps if seed is None else _Dropping(self._steps, options.dropout_p, seed)
        out = stepwise.attention(steps, q, k, v, index, options._replace(dropout_p=0.0), wide)
        return out, q.new_zeros((*q.shape[:3], 2), dtype=wide)

    def attention_backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        statistics: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        seed: Tensor | None,
        for_bias: bool = False,
    ) -> tuple[Tensor, ...]:
        """With `for_bias`, the bias's gradient comes fourth."""
        with _compat.autograd_inside_operator():
            q, k, v = leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            if options.bias is not None:
                bias = options.bias.detach().requires_grad_(for_bias)
                options = options._replace(bias=bias)
                leaves += [bias] if for_bias else []
            again, _ = self.attention_forward(q, k, v, index, options, seed)
            return torch.autograd.grad(again, leaves, grad)


class _Dropping:
    """Steps whose softmax drops the weights that `seed` picks."""

    def __init__(self, steps: Steps, probability: float, seed: Tensor) -> None:
        self.matmul, self.sampled, self._softmax = steps.matmul, steps.sampled, steps.softmax
        self._kept, self._seed = 1 - probability, int(seed)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        generator = torch.Generator(values.device).manual_seed(self._seed)
        kept = values.new_empty(values.shape).bernoulli_(self._kept, generator=generator)
        return self._softmax(values, index) * kept.div_(self._kept or 1)
