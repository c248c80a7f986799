"""The one door through which the outer parts reach what is not public.

`nn`, `pruning`, `hf`, `interop`, `io`, `ipu`, `distributed`, `_convert` and `_cli` import the
public modules and this package, and nothing else of ours. Its modules hold what they share.
"""

from __future__ import annotations

from typing import Any

from .. import _backends
from .._backends.ipu import build as ipu_build
from .._backends.ipu import memory as ipu_memory
from .._backends.portable.blocks import fill_masked
from .._common import checks, compressed, files, imports
from .._index import arithmetic, limits, packing
from .._index.arithmetic import Pair
from .._index.building import IndexBuilder
from .._index.index import BlockIndex, Geometry
from .._ops.attention import attention
from .._ops.band_part import band_part
from .._torch import modules, versions
from .._torch.tensors import raw_coo_indices
from .._torch.tracing import untraced
from ..layout import Layout
from ..layout import _check_layout as check_layout
from ..patterns import Pattern

__all__ = [
    "BlockIndex",
    "Geometry",
    "IndexBuilder",
    "Pair",
    "arithmetic",
    "attention",
    "band_part",
    "check_layout",
    "checks",
    "compressed",
    "cpu_kernels",
    "files",
    "fill_masked",
    "imports",
    "index_of",
    "ipu_build",
    "ipu_memory",
    "is_diagonal",
    "limits",
    "modules",
    "packing",
    "raw_coo_indices",
    "untraced",
    "versions",
]


def index_of(layout: Layout) -> BlockIndex:
    return layout._index


def is_diagonal(pattern: Pattern) -> bool:
    """Whether it depends on `i - j` alone, and so is the same wherever it starts."""
    return pattern._spec.is_diagonal()


def cpu_kernels() -> Any:
    return _backends.load("cpu")
