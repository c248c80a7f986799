"""Converts whole models between dense, block-sparse and int8 layers."""

from .layers import densify, sparsify
from .loading import load_sparse
from .quantizing import quantize

__all__ = ["densify", "load_sparse", "quantize", "sparsify"]
