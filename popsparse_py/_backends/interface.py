"""What a back end provides. Operands arrive checked, in one dtype and on one device.

`values` is `[batch, blocks, height, width]` and a dense operand `[batch, groups, rows, columns]`,
with the same batch. Strides are arbitrary, zero included, and any size may be zero. Slots of
`values` outside the mask may hold anything on input, and are zero on output.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._checks import Pair
from .._index import BlockIndex


class AttentionOptions(NamedTuple):
    scale: float
    dropout_p: float
    key_mask: Tensor | None  # bool [B, Lk]; keys and values that it hides may hold NaN
    q_segments: Tensor | None  # integer [B, Lq]; given together with k_segments
    k_segments: Tensor | None  # integer [B, Lk], of the same dtype
    bias: Tensor | None  # any float dtype, [B or 1, H or 1, Lq or 1, Lk or 1]


class Steps(Protocol):
    """The three operations from which attention can be composed."""

    def matmul(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        """`S @ dense`, or `dense @ S`; with `transpose`, the transpose of `S` takes its place."""

    def sampled(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        """The values of `a @ b` at the kept elements."""

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        """Over each row's kept elements. `-inf` counts as masked; an empty row gives zeros."""


class Backend(Steps, Protocol):
    """Differentiable operations. A back end's module offers one as `BACKEND`."""

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> Tensor:
        """`index` has one group, or one for each query head."""

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        """The block size at which to lower a pattern for these operands."""


class Kernels(Steps, Protocol):
    """Operations that know nothing of autograd; `KernelBackend` makes a back end of them.

    Each returns new, contiguous tensors that are not views.
    """

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        """The gradient of softmax's input, from its output and the gradient of that."""

    def attention_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        seed: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The output, and `[B, H, Lq, 2]` row statistics in `accumulator(q.dtype)`.

        Only `attention_backward` reads the statistics. With dropout, `seed` is one int64 on the
        operands' device.
        """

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
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `q`, `k` and `v`."""

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        """As in `Backend`."""


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32
