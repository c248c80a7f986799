"""PopART custom ops, for a model that PopTorch is tracing. PopART differentiates them itself."""

from .ops import Ipu, StandardOps

__all__ = ["Ipu", "StandardOps"]
