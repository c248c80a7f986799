"""The elements of scipy's sparse matrices, checked."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._common import checks, compressed
from .._index.index import Geometry
from . import elements


def entries_of(matrix: Any, block: checks.Pair) -> elements.Entries:
    """Checks the indices itself: scipy does not, and its conversions would write out of bounds."""
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix must have 2 dimensions, got shape {matrix.shape}")
    shape = checks.pair("shape", matrix.shape, 0)
    Geometry(shape, block).check()
    if matrix.format == "bsr":
        rows, cols, values, geometry = bsr_blocks(matrix)
        return elements.Entries(
            shape, *elements.unblock(rows, cols, geometry.block), values.flatten()
        )
    if matrix.format == "csr":
        rows, cols = _expand(matrix, *shape)
    elif matrix.format == "csc":
        cols, rows = _expand(matrix, *shape[::-1])
    else:
        matrix = matrix.tocoo()
        rows = checks.index_array("rows", matrix.row, shape[0])
        cols = checks.index_array("cols", matrix.col, shape[1])
    return elements.Entries(shape, rows, cols, values_of(matrix.data))


def values_of(data: np.ndarray) -> Tensor:
    """In the same dtype, except for wide unsigned integers, which torch cannot add."""
    dtype = data.dtype.newbyteorder("=")
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"the values must be numbers of a type that torch has, got {dtype}")
    if dtype.kind == "u" and dtype.itemsize > 1:
        if data.max(initial=0) > np.uint64(2**63 - 1):
            raise ValueError(f"the values must fit in int64, got {data.max()}")
        dtype = np.dtype(np.int64)
    return torch.from_numpy(data.astype(dtype, order="C"))


def _expand(matrix: Any, lines: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    within = checks.index_array("indices", matrix.indices, length)
    if len(within) != len(matrix.data):
        raise ValueError(
            f"indices and data must have one length, got {len(within)} and {len(matrix.data)}"
        )
    return compressed.expand("indptr", matrix.indptr, lines, len(within)), within


def bsr_blocks(matrix: Any) -> tuple[np.ndarray, np.ndarray, Tensor, Geometry]:
    geometry = Geometry(checks.pair("shape", matrix.shape, 0), checks.block(matrix.blocksize))
    elements.check_whole_blocks(geometry)
    rows, cols = _expand(matrix, *geometry.grid)
    return rows, cols, values_of(matrix.data), geometry
