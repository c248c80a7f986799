"""Conversions of element-level CSR, with the arguments and results of xformers' `sparse/utils.py`.

A matrix is `m` x `n`. Beside `row_offsets`, `row_indices` lists the rows by falling length.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np
import torch
from torch import Tensor

from ._compat.tracing import dynamo_disable
from ._layout import arithmetic, csr, limits
from ._utils import checks
from .sparse_cs import SparseCS

__all__ = [
    "coo_to_csr",
    "csr_to_coo",
    "dense_to_csr",
    "transpose",
    "transpose_info",
    "transpose_with_info",
]


@dynamo_disable
def coo_to_csr(
    m: int, n: int, row_indices: Tensor, column_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """`row_offsets` `[m + 1]` and `column_indices`, from each entry's row and column, `[nnz]` each.

    The rows must be in rising order.
    """
    m, n = _sides(m, n)
    rows, cols = (
        _indices("row_indices", row_indices, m),
        _indices("column_indices", column_indices, n),
    )
    if len(rows) != len(cols):
        raise ValueError(
            f"row_indices and column_indices must have one length, got {len(rows)} and {len(cols)}"
        )
    csr.check_sorted("row_indices", rows)
    return _like(arithmetic.offsets(rows, m), row_indices), column_indices


@dynamo_disable
def csr_to_coo(
    m: int, n: int, row_offsets: Tensor, column_indices: Tensor
) -> tuple[Tensor, Tensor]:
    """From `[m + 1]` offsets and `[nnz]` columns: each entry's row, and `column_indices`."""
    rows, _ = _coordinates(m, n, row_offsets, column_indices)
    return _like(rows, row_offsets), column_indices


def dense_to_csr(
    matrix: Tensor, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`(values, row_indices, row_offsets, column_indices)` of the elements that are not zero.

    As in xformers, `[M, N]` gives float32 values `[nnz]`, while `[B, M, N]` gives `[B, nnz]` in
    its own dtype.
    """
    sparse = SparseCS(matrix)
    as_float32 = matrix.dim() == 2 and _fits_float32(sparse.values)
    sparse = sparse if device is None else sparse.to(device)
    values = sparse.values[0] if matrix.dim() == 2 else sparse.values
    values = values.float() if as_float32 else values
    return values, sparse.row_indices, sparse.row_offsets, sparse.column_indices


@dynamo_disable
def transpose_info(
    m: int, n: int, row_indices: Tensor, row_offsets: Tensor, column_indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The transpose's `(row_indices, row_offsets, column_indices, permutation)`.

    They are `[n]`, `[n + 1]`, `[nnz]` and `[nnz]`. The permutation is the stable sort of the
    columns. The argument `row_indices` is not read.
    """
    rows, cols = _coordinates(m, n, row_offsets, column_indices)
    order, offsets = np.argsort(cols, kind="stable"), arithmetic.offsets(cols, n)
    return (
        torch.from_numpy(csr.longest_first(offsets)).to(column_indices.device),
        _like(offsets, column_indices),
        _like(rows[order], row_offsets),
        torch.from_numpy(order).to(column_indices.device),
    )


def transpose_with_info(
    values: Tensor, info: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The transpose's `(row_indices, values, row_offsets, column_indices)`."""
    checks.tensor("values", values)
    if not isinstance(info, (tuple, list)) or len(info) != 4:
        raise TypeError(f"info must be the four results of transpose_info, got {info!r}")
    row_indices, row_offsets, column_indices, permutation = info
    if values.shape[-1:] != (len(permutation),):
        raise ValueError(
            f"values must end in the {len(permutation)} entries, got shape {tuple(values.shape)}"
        )
    return row_indices, values[..., permutation], row_offsets, column_indices


def transpose(
    m: int, n: int, row_indices: Tensor, values: Tensor, row_offsets: Tensor, column_indices: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The transpose's `(row_indices, values, row_offsets, column_indices)`."""
    info = transpose_info(m, n, row_indices, row_offsets, column_indices)
    return transpose_with_info(values, info)


def _fits_float32(values: Tensor) -> bool:
    if values.is_floating_point() or values.is_complex():
        return values.dtype is not torch.float64 and not values.is_complex()
    return not (values.double().abs() > 2**24).any()


def _sides(m: int, n: int) -> checks.Pair:
    limit = limits.MAX_BLOCK_LINES
    return checks.integer("m", m, 0, limit), checks.integer("n", n, 0, limit)


def _indices(name: str, indices: Tensor, size: int) -> np.ndarray:
    checks.tensor(name, indices)
    limits.check("the number of entries", indices.numel(), 2**31 - 1)  # offsets may be int32
    return checks.index_array(name, indices, size)


def _coordinates(
    m: int, n: int, row_offsets: Tensor, column_indices: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    m, n = _sides(m, n)
    checks.tensor("row_offsets", row_offsets)
    cols = _indices("column_indices", column_indices, n)
    return csr.expand("row_offsets", row_offsets, m, len(cols)), cols


def _like(indices: np.ndarray, model: Tensor) -> Tensor:
    # Offsets can outgrow an index type that is narrower than int32.
    dtype = torch.int64 if model.dtype is torch.int64 else torch.int32
    return torch.from_numpy(indices).to(model.device, dtype)
