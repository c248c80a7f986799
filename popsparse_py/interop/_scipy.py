"""scipy's sparse matrices and arrays."""

from __future__ import annotations

from typing import Any

from .._compat.tracing import dynamo_disable
from .._utils import checks, optional
from ..tensor import BlockSparseTensor
from . import _coo, _scipy_coo

_FORMATS = ("csr", "csc", "coo", "bsr")


@dynamo_disable
def from_scipy(matrix: Any, block: checks.Block = 1) -> BlockSparseTensor:
    """A copy of a scipy sparse matrix, keeping exactly what it stores. Repeats are summed."""
    if not optional.require("scipy.sparse", "io").issparse(matrix):
        raise TypeError(f"matrix must be a scipy sparse matrix, got {type(matrix).__name__}")
    block = checks.block(block)
    if matrix.format == "bsr":
        return _coo.assemble(_scipy_coo.bsr_blocks(matrix, block), block)
    return _scipy_coo.entries_of(matrix, block).to_tensor(block)


@dynamo_disable
def to_scipy(tensor: BlockSparseTensor, format: str = "csr") -> Any:
    """A copy of one matrix as a scipy sparse array: csr, csc, coo or bsr.

    BSR stores whole blocks, and the others exactly the kept elements. Half types become float32.
    """
    _coo.check_one_matrix(tensor)
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}")
    return _scipy_coo.matrix_of(tensor, format)
