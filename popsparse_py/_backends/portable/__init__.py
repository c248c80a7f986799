"""Plain torch, for any device. It uses only ops that PopTorch lowers; autograd does the rest."""

from .steps import Portable

__all__ = ["Portable"]
