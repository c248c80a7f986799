"""Triton kernels for NVIDIA GPUs. Calls that they do not cover go to `portable`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

try:
    import triton
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the cuda backend needs Triton, which comes with the CUDA builds of torch", name="triton"
    ) from error

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"the cuda backend needs Triton 3.6 or later, got {triton.__version__}")

from ..._layout.arithmetic import Pair
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions
from ..portable import Portable
from . import attention, matmul_softmax, tuning

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_OLDEST_CAPABILITY = (8, 0)


def _covers(operand: Tensor, block: Pair, head_dim: int = 0) -> bool:
    if not operand.is_cuda and not triton.knobs.runtime.interpret:
        raise ValueError(f"the cuda backend needs CUDA tensors, got one on {operand.device}")
    return (
        operand.dtype in _DTYPES
        and not any(side % tuning.SMALLEST for side in block)
        and head_dim <= tuning.MAX_HEAD_DIM
        and tuning.chip(operand.device).capability >= _OLDEST_CAPABILITY
    )


class CudaKernels:
    """Results are detached: `portable` may return a view, which autograd forbids changing."""

    def __init__(self) -> None:
        self._portable = Portable()
        self.attention = attention.attend
        self.attention_backward = attention.differentiate

    def _for(self, operand: Tensor, index: BlockIndex) -> Any:
        return matmul_softmax if _covers(operand, index.block) else self._portable

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        return self._for(dense, index).spmm(values, index, dense, transpose, dense_first).detach()

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        return self._for(a, index).sddmm(a, b, index)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        return self._for(values, index).softmax(values, index)

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        return self._for(grad, index).softmax_grad(probabilities, grad, index)

    def supports_fused_attention(
        self, q: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> bool:
        selects = options.block_indices is not None  # then the layout may have any block
        block = (tuning.SMALLEST, tuning.SMALLEST) if selects else index.block
        return (
            _covers(q, block, max(q.shape[3], v.shape[3]))
            and not (
                options.bias_requires_grad or (selects and options.relative_bias_requires_grad)
            )
            and attention.is_within_limits(q, v, index, options)
        )

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        block = tuning.pattern_block(tuning.chip(q.device), q.shape[2])
        return block if _covers(q, block, q.shape[3]) else self._portable.pattern_block(q, k)


def create() -> CudaKernels:
    return CudaKernels()
