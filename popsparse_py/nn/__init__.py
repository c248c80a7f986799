"""Block-sparse layers."""

from . import _ddp, _optimizer_hooks
from .attention import BlockSparseAttention
from .convolution import BlockSparseConv1x1, QuantizedBlockSparseConv1x1
from .embedding import QuantizedEmbedding
from .linear import BlockSparseLinear
from .quantized import QuantizedBlockSparseLinear

__all__ = [
    "BlockSparseAttention",
    "BlockSparseConv1x1",
    "BlockSparseLinear",
    "QuantizedBlockSparseConv1x1",
    "QuantizedBlockSparseLinear",
    "QuantizedEmbedding",
]

_ddp.install()
_optimizer_hooks.install()
