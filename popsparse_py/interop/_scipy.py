"""scipy's sparse matrices and arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _checks, _compressed, _entries, _optional
from .._backends import blocks
from .._compile.switch import untraced
from .._index import Geometry
from ..tensor import BlockSparseTensor

_FORMATS = ("csr", "csc", "coo", "bsr")


@untraced
def from_scipy(matrix: Any, block: _checks.Block = 1) -> BlockSparseTensor:
    """A copy of a scipy sparse matrix, keeping exactly what it stores. Repeats are summed."""
    if not _optional.require("scipy.sparse", "io").issparse(matrix):
        raise TypeError(f"matrix must be a scipy sparse matrix, got {type(matrix).__name__}")
    block = _checks.block(block)
    if matrix.format == "bsr":
        return _entries.assemble(*_bsr_blocks(matrix), block)
    return entries_of(matrix, block).to_tensor(block)


@untraced
def to_scipy(tensor: BlockSparseTensor, format: str = "csr") -> Any:
    """A copy of one matrix as a scipy sparse array: csr, csc, coo or bsr.

    BSR stores whole blocks, and the others exactly the kept elements. Half types become float32.
    """
    sparse = _optional.require("scipy.sparse", "io")
    _entries.check_one_matrix(tensor)
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}")
    index, values = tensor.layout._index, tensor.values.detach().cpu()
    if values.is_floating_point() and values.element_size() < 4:
        values = values.float()
    values = values.resolve_conj().resolve_neg()
    if format == "bsr":
        _entries.check_whole_blocks(index.geometry)
        data = blocks.fill_masked(values, index).reshape(-1, *index.block).numpy()
        return sparse.bsr_array((data, index.cols, index.row_offsets), index.shape, copy=True)
    rows, cols, slots = _entries.kept_elements(index)
    data = values.reshape(-1).numpy()[slots]
    return sparse.coo_array((data, (rows, cols)), index.shape).asformat(format)


def entries_of(matrix: Any, block: _checks.Pair) -> _entries.Entries:
    """Checks the indices itself: scipy does not, and its conversions would write out of bounds."""
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix must have 2 dimensions, got shape {matrix.shape}")
    shape = _checks.pair("shape", matrix.shape, 0)
    Geometry(shape, block).check()
    if matrix.format == "bsr":
        rows, cols, values, geometry = _bsr_blocks(matrix)
        return _entries.Entries(
            shape, *_entries.unblock(rows, cols, geometry.block), values.flatten()
        )
    if matrix.format == "csr":
        rows, cols = _expand(matrix, *shape)
    elif matrix.format == "csc":
        cols, rows = _expand(matrix, *shape[::-1])
    else:
        matrix = matrix.tocoo()
        rows = _checks.index_array("rows", matrix.row, shape[0])
        cols = _checks.index_array("cols", matrix.col, shape[1])
    return _entries.Entries(shape, rows, cols, values_of(matrix.data))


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
    within = _checks.index_array("indices", matrix.indices, length)
    if len(within) != len(matrix.data):
        raise ValueError(
            f"indices and data must have one length, got {len(within)} and {len(matrix.data)}"
        )
    return _compressed.expand("indptr", matrix.indptr, lines, len(within)), within


def _bsr_blocks(matrix: Any) -> tuple[np.ndarray, np.ndarray, Tensor, Geometry]:
    geometry = Geometry(_checks.pair("shape", matrix.shape, 0), _checks.block(matrix.blocksize))
    _entries.check_whole_blocks(geometry)
    rows, cols = _expand(matrix, *geometry.grid)
    return rows, cols, values_of(matrix.data), geometry
