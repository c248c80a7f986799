"""The portable steps in PopTorch's trace, where they become PopART's standard ops."""

from __future__ import annotations

from torch import Tensor

from ..._layout.index import BlockIndex
from ..portable import Portable
from .ops import Ipu


class StandardOps(Portable):
    """PopART misreads sizes of zero. `Ipu` takes those steps, and needs no custom op for them."""

    def spmm(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        step = super().spmm if index.num_blocks and dense.numel() else Ipu().spmm
        return step(values, index, dense, transpose, dense_first)

    def sddmm(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        step = super().sddmm if index.num_blocks and a.numel() else Ipu().sddmm
        return step(a, b, index)

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        step = super().softmax if values.numel() else Ipu().softmax
        return step(values, index)
