"""Block-sparse layers."""

from . import _distributed
from .attention import BlockSparseAttention
from .linear import BlockSparseLinear

__all__ = ["BlockSparseAttention", "BlockSparseLinear"]

_distributed.watch_wrappers()
