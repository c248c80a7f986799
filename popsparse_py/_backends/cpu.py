"""The C++ vector kernels. `POPSPARSE_ISA` overrides the choice of instruction set."""

from __future__ import annotations

import os
from typing import Any, Collection

import numpy as np
import torch
from torch import Tensor

from .. import _native
from .._layout.arithmetic import Pair
from .._layout.index import BlockIndex
from .interface import (
    AttentionGradOutput,
    AttentionOptions,
    AttentionOutput,
    BlockSummaries,
    TopKConfig,
    acc_dtype,
)

# The query-tiled kernel scores a key for this many queries if any of them attends to it.
_STRIP = 16
_SAMPLED_STRIPS = 64
_FEW_QUERIES = 8  # `kFewQueries`


def _by_rows(index: BlockIndex) -> _native.Layout:
    return _native.Layout(*index.shape, *index.block, index.groups, index.samples, *index.arrays)


def _by_columns(index: BlockIndex) -> _native.Layout:
    return index.derived(_by_rows, _by_rows).with_columns(*index.transposition)


def _for_sddmm(index: BlockIndex) -> _native.Layout:
    """Tall blocks get their columns too, so that the kernel can take the transposed product."""
    height, width = map(min, index.block, index.shape)
    return _by_columns(index) if height >= 32 and height > width else _by_rows(index)


def _for_attention(index: BlockIndex) -> _native.Layout:
    return _by_rows(index).for_attention(index.transposed_tiles, _is_scattered(index))


def _is_scattered(index: BlockIndex) -> bool:
    """Whether the per-query schedule is faster, as in a graph, whose rows share few keys."""
    (height, width), lines = index.block, len(index.row_offsets) - 1
    if height >= 4 or index.shape[0] <= 1:
        return False
    if height == width == 1:  # merging the rows of a panel costs more than it could save
        return True
    step = _STRIP // height
    firsts = range(0, lines, max(step, lines // _SAMPLED_STRIPS))
    offsets = index.row_offsets
    strips = [index.cols[offsets[first] : offsets[min(first + step, lines)]] for first in firsts]
    distinct = sum(np.count_nonzero(np.diff(np.sort(cols), prepend=-1)) for cols in strips)
    return height * sum(map(len, strips)) < 4 * int(distinct)


def _int8_layer(weight: Tensor, scale: Tensor, bias: Tensor | None, index: BlockIndex) -> Any:
    if bias is not None and bias.dtype is torch.float64:
        bias = bias.float()
    return index.derived(_by_rows, _by_rows), weight.contiguous(), scale, bias, index.rotation


def _in_native_types(options: AttentionOptions, q: Tensor) -> AttentionOptions:
    if options.scale_tensor is not None:
        options = options._replace(scale=options.scale_tensor.item())
    if options.q_segments is not None and options.k_segments is not None:
        options = options._replace(
            q_segments=options.q_segments.long(), k_segments=options.k_segments.long()
        )
    if options.bias is not None and acc_dtype(options.bias.dtype) is not acc_dtype(q.dtype):
        options = options._replace(bias=options.bias.to(acc_dtype(q.dtype)))
    return options


class CpuKernels:
    """The products also take plain matrices, or a batch of one, with values that have no batch."""

    def __init__(self, instruction_set: str | None) -> None:
        self.available = _native.instruction_sets()
        if instruction_set and instruction_set not in self.available:
            raise ValueError(
                f"POPSPARSE_ISA must be one that this machine runs ({', '.join(self.available)}), "
                f"got {instruction_set!r}"
            )
        self.instruction_set = instruction_set or self.available[0]
        self._native = _native.Kernels(self.instruction_set)

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        by_columns = transpose != dense_first
        view = _by_columns if by_columns else _by_rows
        return self._native.matmul(
            index.derived(view, view), values, dense, by_columns, dense_first
        )

    def quantized_linear(
        self, weight: Tensor, scale: Tensor, bias: Tensor | None, index: BlockIndex, input: Tensor
    ) -> Tensor:
        if input.dtype is torch.float64:
            return self.quantized_linear(weight, scale, bias, index, input.float()).double()
        return self._native.quantized_linear(_int8_layer(weight, scale, bias, index), input)

    def gated_mlp(
        self, layers: Any, input: Tensor, linear_term: float, cubic_term: float
    ) -> Tensor:
        """`down(activation(gate(input)) * up(input))`, for the operands of those three int8 layers.

        The activation is `x * sigmoid(linear_term * x + cubic_term * x**3)`.
        """
        gate, up, down = [_int8_layer(*operands) for operands in layers]
        return self._native.gated_mlp(gate, up, down, input, linear_term, cubic_term)

    def rotary_projection(
        self, layers: Any, input: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys with RoPE, and values, for the operands of those three int8 layers.

        `input` is `[B, L, width]`, `cos` and `sin` `[B or 1, L, D]`, and results `[B, H, L, D]`.
        """
        q, k, v = [_int8_layer(*operands) for operands in layers]
        return self._native.rotary_projection(q, k, v, input.contiguous(), cos, sin)

    def rms_norm(self, input: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        """Normalizes each row, and multiplies it by `weight + offset`."""
        return self._native.rms_norm(input, weight, epsilon, offset)

    def has_fast_bfloat16(self) -> bool:
        return self.instruction_set.endswith("bf16")

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        return self._native.sampled(index.derived(_for_sddmm, _for_sddmm), a, b)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        return self._native.softmax(index.derived(_by_rows, _by_rows), values, None)

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        return self._native.softmax(index.derived(_by_rows, _by_rows), probabilities, grad)

    def supports_fused_attention(
        self, q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> bool:
        # The kernels sum a shared bias's gradient on one thread, so unfused attention is faster.
        return not options.bias_requires_grad or options.block_indices is not None

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        *instructions: list[Any],
    ) -> AttentionOutput:
        """With the `instructions` of a `score_mod`, a masked NaN may reach the result."""
        layout = index.derived(_for_attention, _for_attention)
        out, softmax_stats, lse = self._native.attention(
            layout, q, k, v, _in_native_types(options, q), *instructions
        )
        return AttentionOutput(out, softmax_stats, None if lse is None else lse.squeeze_(3))

    def suits_instructions(self, q: Tensor, index: BlockIndex) -> bool:
        """They run only in float32 on the query-tiled schedule."""
        is_tiled = index.shape[0] > _FEW_QUERIES and not index.derived(_is_scattered, _is_scattered)
        return is_tiled and q.dtype is not torch.float64 and q.numel() > 0 and index.num_blocks > 0

    def attention_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        results: AttentionOutput,
        grad_output: AttentionGradOutput,
        wanted: Collection[str],
    ) -> dict[str, Tensor]:
        layout = index.derived(_for_attention, _for_attention)
        given_bias: Any = options.bias
        options = _in_native_types(options, q)
        grad_lse = None if grad_output.lse is None else grad_output.lse.unsqueeze(3)
        grads = self._native.attention_backward(
            layout, q, k, v, options, results, grad_output.out, grad_lse, wanted
        )
        if "scale_tensor" in grads:
            grads["scale_tensor"] = grads["scale_tensor"].sum()
        if "sinks" in grads:
            grads["sinks"] = grads["sinks"].sum((0, 2, 3))
        if "relative_bias" in grads:
            grads["relative_bias"] = (
                grads["relative_bias"].squeeze_(0).squeeze_(0).to(acc_dtype(q.dtype))
            )
        if "bias" in grads:
            grads["bias"] = grads["bias"].to(given_bias.dtype)
        return grads

    def summarise(
        self, k: Tensor, key_mask: Tensor | None, width: int, bounds: bool
    ) -> BlockSummaries:
        return BlockSummaries(*self._native.summarise(k, key_mask, width, bounds))

    def choose(
        self,
        q: Tensor,
        k: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        rule: TopKConfig,
        summaries: BlockSummaries | None,
    ) -> Tensor:
        if summaries is None:
            summaries = self.summarise(k, options.key_mask, rule.width, rule.bounds)
        layout = index.derived(_for_attention, _for_attention)
        try:
            return self._native.choose(layout, q, k, _in_native_types(options, q), *summaries, rule)
        except ValueError as error:
            if "first and local" not in str(error):
                raise
            raise ValueError(f"{error}. {rule.advice()}") from None

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        # The kernels skip masked keys within a block, so large blocks waste nothing.
        return (1, 1024) if q.shape[2] == 1 else (64, 64)

    def peak_loop(self, steps: int) -> float:
        """Runs nothing but multiply-adds, and returns how many float operations that was."""
        return self._native.peak_loop(steps)


def create() -> CpuKernels:
    return CpuKernels(os.environ.get("POPSPARSE_ISA"))
