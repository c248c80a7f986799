"""Converts whole models between dense and block-sparse layers."""

from .layers import densify, sparsify
from .loading import load_sparse

__all__ = ["densify", "load_sparse", "sparsify"]
