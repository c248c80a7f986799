"""Block-sparse attention and matrix products for PyTorch: exact, trainable and fast."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401  (first, so that the kernels share its OpenMP runtime)

from . import patterns
from ._attention import attention
from ._backends import backend_for, use_backend
from .layout import Layout
from .patterns import Pattern
from .sub_block_mask import MaskTensor, SubBlockMask, create_mask_tensor
from .tensor import BlockSparseTensor, masked_matmul

if TYPE_CHECKING:
    from . import csr, hf, interop, io, ipu, nn, pruning
    from ._band_part import band_part
    from ._convert import densify, load_sparse, sparsify
    from .sparse_cs import SparseCS

__version__ = "0.1.0"

__all__ = [
    "BlockSparseTensor",
    "Layout",
    "MaskTensor",
    "Pattern",
    "SparseCS",
    "SubBlockMask",
    "attention",
    "backend_for",
    "band_part",
    "create_mask_tensor",
    "csr",
    "densify",
    "hf",
    "interop",
    "io",
    "ipu",
    "load_sparse",
    "masked_matmul",
    "nn",
    "patterns",
    "pruning",
    "sparsify",
    "use_backend",
]

# Loaded on first use. Name: its module, and whether it is a member of that module.
_LAZY = {
    **{name: (name, False) for name in ("csr", "hf", "interop", "io", "ipu", "nn", "pruning")},
    **dict.fromkeys(("densify", "load_sparse", "sparsify"), ("_convert", True)),
    "SparseCS": ("sparse_cs", True),
    "band_part": ("_band_part", True),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name, is_member = _LAZY[name]
    module = importlib.import_module(f"{__name__}.{module_name}")
    globals()[name] = getattr(module, name) if is_member else module
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
