"""scipy's sparse matrices and arrays."""

from __future__ import annotations

from typing import Any

from .._internal import checks, elements, imports, scipy_elements, untraced
from ..tensor import BlockSparseTensor

_FORMATS = ("csr", "csc", "coo", "bsr")


@untraced
def from_scipy(matrix: Any, block: checks.Block = 1) -> BlockSparseTensor:
    """A copy of a scipy sparse matrix, keeping exactly what it stores. Repeats are summed."""
    if not imports.require("scipy.sparse", "io").issparse(matrix):
        raise TypeError(f"matrix must be a scipy sparse matrix, got {type(matrix).__name__}")
    block = checks.block(block)
    if matrix.format == "bsr":
        return elements.assemble(scipy_elements.bsr_blocks(matrix, block), block)
    return scipy_elements.entries_of(matrix, block).to_tensor(block)


@untraced
def to_scipy(tensor: BlockSparseTensor, format: str = "csr") -> Any:
    """A copy of one matrix as a scipy sparse array: csr, csc, coo or bsr.

    BSR stores whole blocks, and the others exactly the kept elements. Half types become float32.
    """
    elements.check_one_matrix(tensor)
    if format not in _FORMATS:
        raise ValueError(f"format must be one of {', '.join(_FORMATS)}, got {format!r}")
    return scipy_elements.matrix_of(tensor, format)
