"""Block-sparse attention and matrix products for PyTorch: exact, trainable and fast."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401  (first, so that the kernels share its OpenMP runtime)

from . import patterns
from ._backends import backend_for, use_backend
from ._compat import moved as _moved
from ._ops.attention.api import attention
from ._ops.attention.merge import merge_attention
from ._ops.band_part import band_part
from ._ops.export import ops_v1 as _ops_v1  # noqa: F401  (registers what saved programs call)
from ._ops.export.keep_kernels import keep_kernels
from .layout import Layout
from .patterns import Pattern
from .selection import Selection, TopK
from .sparse_cs import SparseCS
from .sub_block_mask import MaskTensor, SubBlockMask, create_mask_tensor
from .tensor import BlockSparseTensor, masked_matmul

if TYPE_CHECKING:
    from . import csr, distributed, hf, interop, io, ipu, nn, onnx, pruning
    from ._convert.load_sparse import load_sparse
    from ._convert.quantize import quantize
    from ._convert.sparsify import densify, sparsify
    from .pruning._compare import compare

__version__ = "0.1.0"

__all__ = [
    "BlockSparseTensor",
    "Layout",
    "MaskTensor",
    "Pattern",
    "Selection",
    "SparseCS",
    "SubBlockMask",
    "TopK",
    "attention",
    "backend_for",
    "band_part",
    "compare",
    "create_mask_tensor",
    "csr",
    "densify",
    "distributed",
    "hf",
    "interop",
    "io",
    "ipu",
    "keep_kernels",
    "load_sparse",
    "masked_matmul",
    "merge_attention",
    "nn",
    "onnx",
    "patterns",
    "pruning",
    "quantize",
    "sparsify",
    "use_backend",
]

_moved.install()
_moved.publish(
    __name__, attention, backend_for, band_part, keep_kernels, merge_attention, use_backend
)

# These are imported on first use.
_MODULES = ("csr", "distributed", "hf", "interop", "io", "ipu", "nn", "onnx", "pruning")
_FUNCTIONS = {
    "compare": "pruning._compare",
    "densify": "_convert.sparsify",
    "load_sparse": "_convert.load_sparse",
    "quantize": "_convert.quantize",
    "sparsify": "_convert.sparsify",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name in _FUNCTIONS:
        module = importlib.import_module(f".{_FUNCTIONS[name]}", __name__)
        function = getattr(module, name)
        _moved.publish(__name__, function)
        return function
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
