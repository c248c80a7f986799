"""Triton kernels for NVIDIA GPUs. Calls that they do not cover go to `portable`."""

from __future__ import annotations

import torch
from torch import Tensor

try:
    import triton
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "the cuda back end needs Triton, which comes with the CUDA builds of torch", name="triton"
    ) from error

if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 6):
    raise ImportError(f"the cuda back end needs Triton 3.6 or later, got {triton.__version__}")

from ..._checks import Pair
from ..._index import BlockIndex
from .. import portable
from ..gradients import KernelBackend
from ..interface import AttentionOptions, Backend
from . import tuning
from .kernels import TritonKernels

_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_OLDEST_CAPABILITY = (8, 0)


def _covers(operand: Tensor, block: Pair, depth: int = 0) -> bool:
    if not operand.is_cuda and not triton.knobs.runtime.interpret:
        raise ValueError(f"the cuda back end needs CUDA tensors, got one on {operand.device}")
    return (
        operand.dtype in _DTYPES
        and not any(side % tuning.SMALLEST for side in block)
        and depth <= tuning.MAX_DEPTH
        and not (
            operand.is_cuda and torch.cuda.get_device_capability(operand.device) < _OLDEST_CAPABILITY
        )
    )


class Cuda:
    def __init__(self) -> None:
        self._triton = KernelBackend(TritonKernels())

    def _for(self, operand: Tensor, block: Pair, depth: int = 0) -> Backend:
        return self._triton if _covers(operand, block, depth) else portable.BACKEND

    def matmul(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        return self._for(dense, index.block).matmul(values, index, dense, transpose, dense_first)

    def sampled(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        return self._for(a, index.block).sampled(a, b, index)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        return self._for(values, index.block).softmax(values, index)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> Tensor:
        backend = self._for(q, index.block, max(q.shape[3], v.shape[3]))
        return backend.attention(q, k, v, index, options)

    def pattern_block(self, q: Tensor, k: Tensor) -> Pair:
        block = self._triton.pattern_block(q, k)
        return self._for(q, block, q.shape[3]).pattern_block(q, k)


BACKEND = Cuda()
