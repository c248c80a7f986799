"""The C++ vector kernels. `POPSPARSE_ISA` overrides the choice of instruction set."""

from __future__ import annotations

import os

from torch import Tensor

from .. import _native
from .._checks import Pair
from .._index import BlockIndex
from .gradients import KernelBackend
from .interface import AttentionOptions, accumulator


def _view(index: BlockIndex) -> _native.Layout:
    return _native.Layout(*index.shape, *index.block, index.groups, *index.arrays)


def _view_with_columns(index: BlockIndex) -> _native.Layout:
    return _view(index).with_columns(*index.transposition)


def _view_with_transposed_tiles(index: BlockIndex) -> _native.Layout:
    return _view(index).with_transposed_tiles(index.transposed_tiles)


class CpuKernels:
    """The products also take plain matrices, with values that have no batch."""

    def __init__(self, instruction_set: str | None) -> None:
        available = _native.instruction_sets()
        if instruction_set and instruction_set not in available:
            raise ValueError(
                f"POPSPARSE_ISA must be one that this machine runs ({', '.join(available)}), "
                f"got {instruction_set!r}"
            )
        self.instruction_set = instruction_set or available[0]
        self._native = _native.Kernels(self.instruction_set)

    def matmul(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        by_columns, shape = transpose != dense_first, list(dense.shape)
        shape[-1 if dense_first else -2] = index.shape[by_columns]
        out = dense.new_empty(*shape)
        make = _view_with_columns if by_columns else _view
        self._native.matmul(index.derived(make, make), values, dense, out, by_columns, dense_first)
        return out

    def sampled(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        out = a.new_empty(*a.shape[:-3], index.num_blocks, *index.block)
        self._native.sampled(index.derived(_view, _view), a, b, out)
        return out

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        out = values.new_empty(*values.shape)
        self._native.softmax(index.derived(_view, _view), values, None, out)
        return out

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        out = grad.new_empty(grad.shape)
        self._native.softmax(index.derived(_view, _view), probabilities, grad, out)
        return out

    def attention_forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        seed: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        batch, heads, queries, _ = q.shape
        out = q.new_empty(batch, heads, queries, v.shape[3])
        statistics = q.new_empty(batch, heads, queries, 2, dtype=accumulator(q.dtype))
        self._attend(index, (q, k, v, out, statistics), (), options, seed)
        return out, statistics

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
        grads = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        self._attend(index, (q, k, v, out, statistics), (grad, *grads), options, seed)
        return grads

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        # The kernels skip masked keys within a block, so large blocks waste nothing.
        return (1, 1024) if q.shape[2] == 1 else (64, 64)

    def peak_loop(self, steps: int) -> float:
        """Runs nothing but multiply-adds, and returns how many float operations that was."""
        return self._native.peak_loop(steps)

    def _attend(
        self,
        index: BlockIndex,
        operands: tuple[Tensor, ...],
        grads: tuple[Tensor, ...],
        options: AttentionOptions,
        seed: Tensor | None,
    ) -> None:
        scale, dropout_p, key_mask, q_segments, k_segments, bias = options
        if q_segments is not None and k_segments is not None:
            q_segments, k_segments = q_segments.long(), k_segments.long()
        if bias is not None and accumulator(bias.dtype) is not operands[-1].dtype:
            unexpanded = bias[tuple(slice(None if step else 1) for step in bias.stride())]
            bias = unexpanded.to(operands[-1].dtype)
        view = index.derived(_view_with_transposed_tiles, _view_with_transposed_tiles)
        tensors = (*operands, key_mask, q_segments, k_segments, bias, *grads)
        self._native.attention(view, tensors, scale, dropout_p, 0 if seed is None else int(seed))


KERNELS = CpuKernels(os.environ.get("POPSPARSE_ISA"))
BACKEND = KernelBackend(KERNELS)
