"""Conversions of element-level CSR, with the arguments and results of xformers' `sparse/utils.py`.

A matrix is `m` x `n`. Except in `coo_to_csr`, `row_indices` lists the rows from the longest down.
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
    """Compresses sorted coordinates, as xformers' `_coo_to_csr`.

    Args:
        m: The number of rows.
        n: The number of columns.
        row_indices: Each entry's row, sorted: `[nnz]`.
        column_indices: Each entry's column.

    Returns:
        `(row_offsets, column_indices)`, with `m + 1` offsets.

    Examples:
        >>> ps.csr.coo_to_csr(3, 2, torch.tensor([0, 2]), torch.tensor([1, 0]))
        (tensor([0, 1, 1, 2]), tensor([1, 0]))
    """
    m, n = _sides(m, n)
    rows = _indices("row_indices", row_indices, m)
    cols = _indices("column_indices", column_indices, n)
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
    """Expands row offsets, as xformers' `_csr_to_coo`.

    Args:
        m: The number of rows.
        n: The number of columns.
        row_offsets: `[m + 1]`.
        column_indices: `[nnz]`.

    Returns:
        Each entry's row, and `column_indices`.

    Examples:
        >>> ps.csr.csr_to_coo(3, 2, torch.tensor([0, 1, 1, 2]), torch.tensor([1, 0]))
        (tensor([0, 2]), tensor([1, 0]))
    """
    rows, _ = _coordinates(m, n, row_offsets, column_indices)
    return _like(rows, row_offsets), column_indices


def dense_to_csr(
    matrix: Tensor, device: torch.device | str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Lists the nonzero elements, as xformers' `_dense_to_sparse` and `_dense3d_to_sparse`.

    Args:
        matrix: `[M, N]`, or `[B, M, N]` with one pattern throughout the batch.
        device: Where the results go; by default the matrix's device.

    Returns:
        `(values, row_indices, row_offsets, column_indices)`. For a batch, `values` is `[B,
        nnz]` in the matrix's dtype. For one matrix it is `[nnz]` and float32, as in xformers,
        unless that could lose a value: float64, complex, and integers past `2**24` keep their
        dtype.

    Examples:
        >>> values, *indices = ps.csr.dense_to_csr(torch.tensor([[0.0, 1], [2, 3]]))
        >>> values.tolist(), [x.tolist() for x in indices]
        ([1.0, 2.0, 3.0], [[1, 0], [0, 1, 3], [1, 0, 1]])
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
    """Computes the indices of the transpose, as xformers' `_get_transpose_info`.

    Args:
        m: The number of rows.
        n: The number of columns.
        row_indices: Not read.
        row_offsets: `[m + 1]`.
        column_indices: `[nnz]`.

    Returns:
        The transpose's `(row_indices, row_offsets, column_indices, permutation)`: `[n]`, `[n +
        1]`, `[nnz]` and `[nnz]`. The permutation is the stable sort of the columns.

    Examples:
        >>> values, *indices = ps.csr.dense_to_csr(torch.tensor([[0.0, 1], [2, 3]]))
        >>> ps.csr.transpose_info(2, 2, *indices)[3]
        tensor([1, 0, 2])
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
    """Transposes values by known indices, as xformers' `_transpose_with_info`.

    Args:
        values: `[..., nnz]`.
        info: The result of `transpose_info`.

    Returns:
        The transpose's `(row_indices, values, row_offsets, column_indices)`.

    Examples:
        >>> values, *indices = ps.csr.dense_to_csr(torch.tensor([[0.0, 1], [2, 3]]))
        >>> ps.csr.transpose_with_info(values, ps.csr.transpose_info(2, 2, *indices))[1]
        tensor([2., 1., 3.])
    """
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
    """Transposes a matrix, as xformers' `_transpose`.

    Args:
        m: The number of rows.
        n: The number of columns.
        row_indices: Not read.
        values: `[..., nnz]`.
        row_offsets: `[m + 1]`.
        column_indices: `[nnz]`.

    Returns:
        The transpose's `(row_indices, values, row_offsets, column_indices)`.

    Examples:
        >>> values, rows, *indices = ps.csr.dense_to_csr(torch.tensor([[0.0, 1], [2, 3]]))
        >>> ps.csr.transpose(2, 2, rows, values, *indices)[1]
        tensor([2., 1., 3.])
    """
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
