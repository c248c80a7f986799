"""Block-sparse layers."""

from . import _distributed
from .attention import BlockSparseAttention
from .linear import BlockSparseLinear
from .quantized import QuantizedBlockSparseLinear

__all__ = ["BlockSparseAttention", "BlockSparseLinear", "QuantizedBlockSparseLinear"]

_distributed.watch_wrappers()
