"""`SparseCS`: xformers' element-level sparse matrices, on a `BlockSparseTensor` of 1x1 blocks."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor

from ._backends.portable import blocks
from ._compat import tracing
from ._compat.tracing import dynamo_disable, is_compiling
from ._layout import csr, limits
from ._layout.index import BlockIndex, Geometry
from ._ops import broadcast
from ._utils import checks, dtypes
from .layout import Layout
from .tensor import BlockSparseTensor, masked_matmul

__all__ = ["SparseCS"]

# Copies, because the kernels trust the index's own arrays and users can write to these.
_INDICES: dict[str, Callable[[BlockIndex], np.ndarray]] = {
    "row_indices": lambda index: csr.longest_first(index.row_offsets),
    "row_offsets": lambda index: index.row_offsets.copy(),
    "column_indices": lambda index: index.cols.copy(),
    "transposed row_indices": lambda index: csr.longest_first(index.transposition.col_offsets),
    "transposed row_offsets": lambda index: index.transposition.col_offsets.copy(),
    "transposed column_indices": lambda index: index.transposition.rows.copy(),
    "permutation": lambda index: index.transposition.order.astype(np.int64),
}
_NO_MATRIX: Any = "no matrix"  # asks for a blank SparseCS: torch 2.4 cannot trace `__new__`


class _TransposeInfo(Tuple[Tensor, ...]):
    """Carries its layout, so that `wrap` need not build that again at every step."""

    layout: Layout


class SparseCS:
    """A batch of element-level sparse matrices with one pattern, like xformers' `SparseCS`.

    It supports `sparse * scalar`, `sparse + other` for an equal pattern, and `sparse & dense`. The
    index tensors are shared between results, so do not write to them.

    Args:
        matrix: `[M, N]` or `[B, M, N]`. Its nonzero elements are stored, and must be at the
            same positions throughout the batch.
        device: Where the values go; by default the matrix's device.

    Examples:
        >>> sparse = ps.SparseCS(torch.tensor([[0.0, 1], [2, 3]]))
        >>> sparse.spmm(torch.ones(1, 2, 1)).tolist()
        [[[1.0], [5.0]]]
    """

    __array_ufunc__ = None  # so that `numpy_scalar * sparse` reaches __rmul__

    def __init__(self, matrix: Tensor, device: torch.device | str | None = None) -> None:
        if not (isinstance(matrix, str) and matrix == _NO_MATRIX):
            self._compress(matrix, device)

    @dynamo_disable
    def _compress(self, matrix: Tensor, device: torch.device | str | None) -> None:
        _check_matrices("matrix", matrix)
        stack = matrix if matrix.dim() == 3 else matrix[None]
        Geometry((stack.shape[1], stack.shape[2]), (1, 1)).check()
        if len(stack) and stack.shape[1] * stack.shape[2] > limits.MAX_BLOCKS:
            distinct = checks.without_repeats(stack[0])
            limits.check_blocks(
                int(distinct.count_nonzero()) * stack[0].numel() // distinct.numel()
            )
        rows, cols = _shared_pattern("matrix", stack != 0).nonzero(as_tuple=True)
        self._layout = Layout.from_indices(rows, cols, stack.shape[1:])
        self._values = stack[:, rows, cols].contiguous().to(device)

    @classmethod
    @dynamo_disable
    def wrap(
        cls,
        shape: Sequence[int],
        values: Tensor,
        row_indices: Tensor,
        row_offsets: Tensor,
        column_indices: Tensor,
        _transp_info: Sequence[Tensor],
    ) -> SparseCS:
        """Wraps values and CSR indices. With another `SparseCS`'s indices, it builds nothing.

        Args:
            shape: `(M, N)`.
            values: `[B, nnz]`.
            row_indices: Not read.
            row_offsets: `[M + 1]`.
            column_indices: `[nnz]`, in any order within a row. Repeats are summed.
            _transp_info: That of the `SparseCS` whose indices these are; otherwise not read.

        Returns:
            The sparse matrices.
        """
        shape = checks.pair("shape", shape, 0)
        for name, value in [("values", values), ("column_indices", column_indices)]:
            checks.tensor(name, value)
        if values.dim() != 2 or values.shape[1:] != column_indices.shape:
            raise ValueError(
                f"values must be [B, nnz] and column_indices [nnz], "
                f"got shapes {tuple(values.shape)} and {tuple(column_indices.shape)}"
            )
        if isinstance(_transp_info, _TransposeInfo) and _transp_info.layout.shape == shape:
            known = cls._of(values, _transp_info.layout)
            if row_offsets is known.row_offsets and column_indices is known.column_indices:
                return known

        Geometry(shape, (1, 1)).check()
        limits.check_entries(len(column_indices))
        cols = checks.index_array("column_indices", column_indices, shape[1])
        rows = csr.expand("row_offsets", row_offsets, shape[0], len(cols))
        if ((rows[1:] > rows[:-1]) | (cols[1:] > cols[:-1])).all():
            return cls._of(values, Layout.from_indices(rows, cols, shape))
        summed = BlockSparseTensor.from_coo(rows, cols, values, shape)
        sums, layout = summed.values, summed.layout
        if layout.num_blocks < len(cols) and not tracing.running_on_ipu():  # a trace has no values
            add = functools.partial(BlockSparseTensor.from_coo, rows, cols, shape=shape)
            sums = dtypes.exact_sums(sums, lambda terms: add(terms).values, values)
        return cls._of(sums.flatten(1), layout)

    @property
    def shape(self) -> torch.Size:
        """`(M, N)`, without the batch."""
        return torch.Size(self._layout.shape)

    @property
    def ndim(self) -> int:
        """3, since it counts the batch, unlike `shape`."""
        return 3

    @property
    def device(self) -> torch.device:
        """The device of the values."""
        return self._values.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values."""
        return self._values.dtype

    @property
    def is_sparse(self) -> bool:
        """Always True."""
        return True

    @property
    def values(self) -> Tensor:
        """The stored `[B, nnz]` tensor itself, in row-major order."""
        return self._values

    @property
    def row_indices(self) -> Tensor:
        """int32 `[M]`: the rows from the longest down, in their own order where equal."""
        return self._indices("row_indices")

    @property
    def row_offsets(self) -> Tensor:
        """int32 `[M + 1]`: where each row starts in `values`."""
        return self._indices("row_offsets")

    @property
    def column_indices(self) -> Tensor:
        """int32 `[nnz]`: the column of each entry."""
        return self._indices("column_indices")

    @property
    def _transp_info(self) -> tuple[Tensor, ...]:
        """The transpose's `(row_indices, row_offsets, column_indices, permutation)`."""
        names = ("transposed row_indices", "transposed row_offsets", "transposed column_indices")
        info = _TransposeInfo(map(self._indices, (*names, "permutation")))
        info.layout = self._layout
        return info

    def to_block_sparse(self) -> BlockSparseTensor:
        """Returns the same `[B, M, N]` matrices with 1x1 blocks, sharing the values."""
        return BlockSparseTensor(self._values[:, :, None, None], self._layout)

    def to_dense(self) -> Tensor:
        """Returns dense `[B, M, N]` matrices."""
        return self.to_block_sparse().to_dense()

    def to(self, device: torch.device | str) -> SparseCS:
        """Moves the values.

        Args:
            device: Where to.

        Returns:
            The same matrices on that device.
        """
        return self._of(self._values.to(device), self._layout)

    def matmul_with_mask(self, a: Tensor, b: Tensor) -> SparseCS:
        """Computes `a @ b` at the stored entries only (SDDMM). Their values are ignored.

        Args:
            a: `[B, M, K]`.
            b: `[B, K, N]`.

        Returns:
            The product, with this pattern.
        """
        _check_matrices("a", a)
        _check_matrices("b", b)
        return self._from_blocks(masked_matmul(a if a.dim() == 3 else a[None], b, self._layout))

    def softmax(self) -> SparseCS:
        """Returns the softmax over the stored entries of each row."""
        return self._from_blocks(self.to_block_sparse().softmax())

    def spmm(self, b: Tensor) -> Tensor:
        """Multiplies these matrices by dense ones (SpMM). A batch of 1 broadcasts.

        Args:
            b: `[B, N, K]`.

        Returns:
            Dense `[B, M, K]`.
        """
        _check_matrices("b", b)
        return self.to_block_sparse() @ b

    def transpose(self) -> SparseCS:
        """Returns the transposed matrices."""
        return self._from_blocks(self.to_block_sparse().mT)

    @dynamo_disable
    def logical_and(self, other: Tensor) -> SparseCS:
        """Intersects the pattern with a dense mask, as `&` does.

        Args:
            other: Broadcasts to `[B, M, N]`.

        Returns:
            The entries where neither operand is zero, with the value True.
        """
        checks.tensor("other", other)
        checks.same_device("other", other, "the values", self._values)
        full = (len(self._values), *self.shape)
        shape = broadcast.leading_shape("the matrices and other", full, other.shape)
        if len(shape) != 3 or shape[1:] != full[1:]:
            raise ValueError(f"other must broadcast to {full}, got shape {tuple(other.shape)}")
        index = self._layout._index
        rows, cols = (blocks.lines(index, axis, other) for axis in (blocks.ROWS, blocks.COLUMNS))
        both = (self._values != 0) & (other.expand(shape)[:, rows, cols] != 0)
        kept = _shared_pattern("the result of logical_and", both)
        return self._of(both[:, kept], Layout.from_indices(rows[kept], cols[kept], self.shape))

    __and__ = logical_and

    def __mul__(self, scalar: Any) -> SparseCS:
        product = self.to_block_sparse().__mul__(scalar)
        return NotImplemented if product is NotImplemented else self._from_blocks(product)

    __rmul__ = __mul__

    def __add__(self, other: SparseCS) -> SparseCS:
        if not isinstance(other, SparseCS):
            return NotImplemented
        return self._from_blocks(self.to_block_sparse() + other.to_block_sparse())

    def __repr__(self) -> str:
        batch, entries = self._values.shape
        return (
            f"SparseCS(shape={tuple(self.shape)}, batch={batch}, nnz={entries}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    @classmethod
    def _of(cls, values: Tensor, layout: Layout) -> SparseCS:
        result = SparseCS(_NO_MATRIX) if is_compiling() else cls.__new__(cls)
        result._values, result._layout = values, layout
        return result

    @classmethod
    def _from_blocks(cls, sparse: BlockSparseTensor) -> SparseCS:
        return cls._of(sparse.values.flatten(1), sparse.layout)

    @dynamo_disable
    def _indices(self, name: str) -> Tensor:
        # PopTorch's own tensors die with the trace, so they cannot be kept.
        device = torch.device("cpu") if tracing.running_on_ipu() else self.device

        def make(index: BlockIndex) -> Tensor:
            with tracing.disable_tracing_modes():
                return torch.from_numpy(_INDICES[name](index)).to(device)

        return self._layout._index.derived((SparseCS, name, device), make)


def _check_matrices(name: str, value: Tensor) -> None:
    checks.tensor(name, value)
    if value.dim() not in (2, 3):
        raise ValueError(f"{name} must have 2 or 3 dimensions, got shape {tuple(value.shape)}")


def _shared_pattern(name: str, kept: Tensor) -> Tensor:
    """The first of a batch of bool patterns, which must all be equal."""
    if len(kept) == 0:
        raise ValueError(f"{name} must have at least one matrix in its batch, got none")
    if tracing.running_on_ipu() and not kept.is_cpu:
        raise ValueError(
            f"{name} sets a pattern, which PopTorch must know before it traces: "
            "compute it from CPU tensors, such as in the module's __init__"
        )
    for n in range(1, len(kept)):
        if not torch.equal(kept[n], kept[0]):
            raise ValueError(
                f"{name} must have the same sparsity pattern throughout its batch, "
                f"but matrix {n} differs from matrix 0"
            )
    return kept[0]
