"""Plain torch, for any device. It uses only ops that PopTorch lowers; autograd does the rest."""

from .matmul_softmax import Portable

__all__ = ["Portable"]
