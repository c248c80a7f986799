"""scipy's sparse matrices and arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._compat.tracing import dynamo_disable
from .._layout import csr, limits
from .._layout.index import Geometry
from .._utils import checks, optional
from ..tensor import BlockSparseTensor
from . import _coo

_FORMATS = ("csr", "csc", "coo", "bsr")


@dynamo_disable
def from_scipy(matrix: Any, block: checks.Block = 1) -> BlockSparseTensor:
    """Copies a scipy sparse matrix. Repeated entries are summed.

    Args:
        matrix: A two-dimensional sparse matrix or array, in any format.
        block: The block size of the result.

    Returns:
        A tensor that keeps exactly the stored entries, explicit zeros included (DIA has none). It
        has the same dtype, except that unsigned integers wider than a byte become int64.

    Raises:
        ValueError: If the indices are inconsistent, or an integer or a sum of integers overflows.

    Examples:
        >>> import scipy.sparse
        >>> ps.interop.from_scipy(scipy.sparse.eye(8), block=4).values.shape
        torch.Size([2, 4, 4])
    """
    if not optional.require("scipy.sparse", "io").issparse(matrix):
        raise TypeError(f"matrix must be a scipy sparse matrix, got {type(matrix).__name__}")
    block = checks.block(block)
    return _coo.assemble(blocks_of(matrix, block), block)


@dynamo_disable
def to_scipy(tensor: BlockSparseTensor, format: str = "csr") -> Any:
    """Copies one matrix into a scipy sparse array.

    Args:
        tensor: One matrix, on any device.
        format: `"csr"`, `"csc"` or `"coo"`, which store exactly the kept elements; or `"bsr"`,
            which stores whole blocks, so the block must divide the shape.

    Returns:
        The array, in the same dtype, except that narrower floats become float32.

    Examples:
        >>> tensor = ps.BlockSparseTensor.from_coo([0, 1], [1, 0], [2.0, 3.0], (2, 2))
        >>> ps.interop.to_scipy(tensor).toarray().tolist()
        [[0.0, 2.0], [3.0, 0.0]]
    """
    _coo.check_one_matrix(tensor)
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}")
    sparse, index = optional.require("scipy.sparse", "io"), tensor.layout._index
    values = _coo.numpy_values(tensor)
    if format == "bsr":
        _coo.check_whole_blocks(index.geometry)
        data = values.reshape(-1, *index.block)
        data = np.where(index.kept(), data, data.dtype.type(0)) if len(index.tiles) else data
        return sparse.bsr_array((data, index.cols, index.row_offsets), index.shape, copy=True)
    rows, cols, slots = _coo.kept_elements(index)
    return sparse.coo_array((values.reshape(-1)[slots], (rows, cols)), index.shape).asformat(format)


def blocks_of(matrix: Any, block: checks.Pair) -> _coo.Blocks:
    """Checks the indices, since scipy does not, and the limits for storing them in `block`."""
    if len(matrix.shape) != 2:
        raise ValueError(f"matrix must have 2 dimensions, got shape {matrix.shape}")
    shape = checks.pair("shape", matrix.shape, 0)
    Geometry(shape, block).check()
    source = Geometry(shape, checks.block(matrix.blocksize if matrix.format == "bsr" else 1))
    _coo.check_whole_blocks(source)
    if matrix.format in ("csr", "bsr", "csc"):
        lines, length = shape[::-1] if matrix.format == "csc" else source.grid
        within = checks.index_array("indices", matrix.indices, length)
        line = csr.expand("indptr", matrix.indptr, lines, len(within))
        rows, cols = (within, line) if matrix.format == "csc" else (line, within)
    else:
        matrix = matrix.tocoo()
        rows = checks.index_array("rows", matrix.row, shape[0])
        cols = checks.index_array("cols", matrix.col, shape[1])
    data = matrix.data
    if not len(rows) == len(cols) == len(data):
        raise ValueError(f"indices and data must have one length, got {len(cols)} and {len(data)}")
    _coo.check_blocks_fit(rows, cols, source, block)
    limits.check_entries(data.size)
    if data.dtype.kind not in "biufc" or data.dtype.char in "gG":
        raise TypeError(f"the values must be numbers of a type that torch has, got {data.dtype}")
    data = without_wide_unsigned(data)
    values = torch.from_numpy(data.astype(data.dtype.newbyteorder("="), order="C"))
    return _coo.Blocks(rows, cols, values.view(len(rows), *source.block), source)


def without_wide_unsigned(data: np.ndarray) -> np.ndarray:
    """Makes unsigned integers wider than a byte int64, since torch cannot add them."""
    if data.dtype.kind != "u" or data.dtype.itemsize == 1:
        return data
    if data.max(initial=0) > np.uint64(2**63 - 1):
        raise ValueError(f"the values must fit in int64, got {data.max()}")
    return data.astype(np.int64)
