"""The one door through which the outer parts reach what is not public.

`nn`, `pruning`, `hf`, `interop`, `io`, `ipu`, `distributed`, `_convert` and `_cli` import the
public modules and this package, and nothing else of ours. Its modules hold what they share.
"""

from __future__ import annotations

import hashlib
from typing import Any, Sequence

import numpy as np

from .. import _backends
from .._backends.interface import AttentionOptions
from .._backends.ipu import build as ipu_build
from .._backends.ipu import memory as ipu_memory
from .._backends.portable.blocks import fill_masked
from .._common import checks, compressed, files, imports, printing
from .._index import arithmetic, limits, lowering, packing, reblocking
from .._index.arithmetic import Pair
from .._index.building import IndexBuilder
from .._index.index import BlockIndex, Geometry
from .._ops import pattern_text
from .._ops.attention import attention
from .._ops.attention_checks import without_positions as check_attention
from .._ops.band_part import band_part
from .._ops.broadcasting import matmul
from .._ops.merging import merge_attention
from .._ops.quantized import quantized_linear
from .._ops.straight_through import straight_through_linear
from .._torch import autocast, autograd, dense_ops, modules, versions
from .._torch.closures import captured
from .._torch.library import operator
from .._torch.tensors import raw_coo_indices
from .._torch.tracing import at_trace_time, is_compiling, running_on_ipu, untraced
from ..layout import Layout
from ..layout import _check_layout as check_layout
from ..patterns import Pattern

__all__ = [
    "AttentionOptions",
    "BlockIndex",
    "Geometry",
    "IndexBuilder",
    "Pair",
    "arithmetic",
    "at_trace_time",
    "attention",
    "autocast",
    "autograd",
    "band_part",
    "calls_function",
    "captured",
    "check_attention",
    "check_layout",
    "checks",
    "columns_in_use",
    "compressed",
    "cpu_kernels",
    "dense_ops",
    "files",
    "fill_masked",
    "fingerprint",
    "imports",
    "index_of",
    "ipu_build",
    "ipu_memory",
    "is_compiling",
    "is_diagonal",
    "limits",
    "looks_back",
    "matmul",
    "merge_attention",
    "modules",
    "operator",
    "packing",
    "printing",
    "quantized_linear",
    "raw_coo_indices",
    "reblocking",
    "running_on_ipu",
    "straight_through_linear",
    "untraced",
    "versions",
]


def index_of(layout: Layout) -> BlockIndex:
    return layout._index


def is_diagonal(pattern: Pattern) -> bool:
    """Whether it depends on `i - j` alone, and so is the same wherever it starts."""
    return pattern._spec.is_diagonal()


def looks_back(pattern: Pattern) -> bool:
    return lowering.looks_back(pattern._spec)


def columns_in_use(patterns: Sequence[Pattern], first_row: int, cols: np.ndarray) -> np.ndarray:
    return lowering.columns_in_use([pattern._spec for pattern in patterns], first_row, cols)


def calls_function(pattern: Pattern) -> bool:
    return len(pattern._functions) > 0


def fingerprint(patterns: Sequence[Pattern]) -> str:
    """The same in every process for patterns that are equal apart from their functions."""
    form, numbers, _ = pattern_text.write(patterns)
    return hashlib.sha256(repr((form, numbers)).encode()).hexdigest()[:12]


def cpu_kernels() -> Any:
    return _backends.load("cpu")
