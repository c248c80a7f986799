"""To and from scipy's sparse matrices, for `interop` and for the files that scipy handles."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.portable.blocks import fill_masked
from .._layout import csr, limits
from .._layout.index import Geometry
from .._utils import checks, optional
from ..tensor import BlockSparseTensor
from . import _coo


def entries_of(matrix: Any, block: checks.Pair) -> _coo.Entries:
    """Checks the indices itself: scipy does not, and its conversions would write out of bounds."""
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix must have 2 dimensions, got shape {matrix.shape}")
    shape = checks.pair("shape", matrix.shape, 0)
    Geometry(shape, block).check()
    if matrix.format == "bsr":
        rows, cols, values, geometry = bsr_blocks(matrix, block)
        return _coo.Entries(shape, *_coo.unblock(rows, cols, geometry.block), values.flatten())
    if matrix.format == "csr":
        rows, cols = _expand(matrix, *shape)
    elif matrix.format == "csc":
        cols, rows = _expand(matrix, *shape[::-1])
    else:
        matrix = matrix.tocoo()
        rows = checks.index_array("rows", matrix.row, shape[0])
        cols = checks.index_array("cols", matrix.col, shape[1])
    return _coo.Entries(shape, rows, cols, values_of(matrix.data))


def matrix_of(tensor: BlockSparseTensor, format: str) -> Any:
    """A copy of one matrix, as a sparse array in this format of scipy's."""
    sparse = optional.require("scipy.sparse", "io")
    index, values = tensor.layout._index, tensor.values.detach().cpu()
    if values.is_floating_point() and values.element_size() < 4:
        values = values.float()
    elif values.dtype is torch.complex32:
        values = values.to(torch.complex64)
    values = values.resolve_conj().resolve_neg()
    if format == "bsr":
        _coo.check_whole_blocks(index.geometry)
        cleared = fill_masked(_coo.workable(values), index).to(values.dtype)
        data = cleared.reshape(-1, *index.block).numpy()
        return sparse.bsr_array((data, index.cols, index.row_offsets), index.shape, copy=True)
    rows, cols, slots = _coo.kept_elements(index)
    data = values.reshape(-1).numpy()[slots]
    return sparse.coo_array((data, (rows, cols)), index.shape).asformat(format)


def values_of(data: np.ndarray) -> Tensor:
    """A copy in the same dtype, except for wide unsigned integers, which torch cannot add."""
    limits.check_entries(data.size)
    dtype = data.dtype.newbyteorder("=")
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"the values must be numbers of a type that torch has, got {dtype}")
    if dtype.kind == "u" and dtype.itemsize > 1:
        if data.max(initial=0) > np.uint64(2**63 - 1):
            raise ValueError(f"the values must fit in int64, got {data.max()}")
        dtype = np.dtype(np.int64)
    return torch.from_numpy(data.astype(dtype, order="C"))


def _expand(matrix: Any, lines: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """int64 `[entries]` each: the compressed line of each entry, and its place along that."""
    within = checks.index_array("indices", matrix.indices, length)
    if len(within) != len(matrix.data):
        raise ValueError(
            f"indices and data must have one length, got {len(within)} and {len(matrix.data)}"
        )
    return csr.expand("indptr", matrix.indptr, lines, len(within)), within


def bsr_blocks(matrix: Any, block: checks.Pair) -> _coo.Blocks:
    """`block` is the one in which the matrix is to be stored, for the limits."""
    geometry = Geometry(checks.pair("shape", matrix.shape, 0), checks.block(matrix.blocksize))
    geometry._replace(block=block).check()
    _coo.check_whole_blocks(geometry)
    rows, cols = _expand(matrix, *geometry.grid)
    _coo.check_blocks_fit(rows, cols, geometry, block)
    return _coo.Blocks(rows, cols, values_of(matrix.data), geometry)
