"""torch's sparse tensors, and the block COO form of poptorch-experimental-addons.

Values pass through differentiable ops, so gradients go as far as torch's own sparse ones do.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._backends.portable.blocks import fill_masked
from .._compat.tracing import dynamo_disable
from .._layout import csr
from .._layout.index import Geometry
from .._utils import checks, dtypes
from ..tensor import BlockSparseTensor, _workable
from . import _coo

_LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
}


@dynamo_disable
def from_torch(tensor: Tensor, block: checks.Block | None = None) -> BlockSparseTensor:
    """Copies a torch sparse tensor, differentiably. Repeated entries are summed.

    Args:
        tensor: Sparse COO, CSR, CSC, BSR, BSC or block COO. `[..., G, M, N]` gives a grouped
            layout, and all elements of the batch `...` must store the same positions.
        block: The block size of the result; by default the tensor's own.

    Returns:
        A tensor that keeps exactly the stored entries, explicit zeros included, in their dtype.

    Raises:
        ValueError: If the indices are inconsistent, or a sum overflows an integer or 16-bit dtype.

    Examples:
        >>> ps.interop.from_torch(torch.eye(8).to_sparse(), block=4).values.shape
        torch.Size([2, 4, 4])
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a sparse torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout not in (*_LAYOUTS.values(), torch.sparse_bsc):
        raise TypeError(
            f"tensor must be sparse, got {tensor.layout}; "
            "for a dense one use BlockSparseTensor.from_dense"
        )
    read = _read_coo if tensor.layout is torch.sparse_coo else _read_compressed
    source = _geometry(tensor)
    block = source.block if block is None else checks.block(block)
    source._replace(block=block).check()
    return _coo.assemble(read(tensor, source), block)


@dynamo_disable
def to_torch(tensor: BlockSparseTensor, format: str | torch.layout = "coo") -> Tensor:
    """Copies a tensor into one of torch's sparse layouts, differentiably.

    Args:
        tensor: One matrix; for COO, also a batch or groups.
        format: `"coo"`, `"csr"` or `"csc"`, which store exactly the kept elements; `"bsr"` or
            `"block_coo"`, which store whole blocks, so the block must divide the shape; or a
            layout such as `torch.sparse_csr`.

    Returns:
        The sparse tensor, with the same dtype and device.

    Examples:
        >>> tensor = ps.BlockSparseTensor.from_coo([0, 1], [1, 0], [2.0, 3.0], (2, 2))
        >>> ps.interop.to_torch(tensor).values()
        tensor([2., 3.])
    """
    _coo.check_tensor(tensor)
    format = next((name for name, layout in _LAYOUTS.items() if layout is format), format)
    if format not in (*_LAYOUTS, "block_coo"):
        raise ValueError(f"format must be one of {', '.join(_LAYOUTS)}, block_coo, got {format!r}")
    if format == "coo":
        return _write_coo(tensor)
    _coo.check_one_matrix(tensor)
    if format in ("csr", "csc"):
        by_rows = tensor if format == "csr" else tensor.mT
        index = by_rows.layout._index
        rows, cols, slots = _coo.kept_elements(index)
        offsets = np.append(0, np.bincount(rows, minlength=index.shape[0]).cumsum())
        values = by_rows.values.reshape(-1)[_on_device(slots, tensor)]
    else:
        index = tensor.layout._index
        _coo.check_whole_blocks(index.geometry)
        offsets, (_, rows, cols) = index.row_offsets, index.coordinates()
        values = fill_masked(_workable(tensor.values), index).reshape(-1, *index.block)
        values = values.to(tensor.dtype, copy=True, memory_format=torch.contiguous_format)
    if format == "block_coo":
        return _coalesced(np.stack([rows, cols]), values, index.grid + index.block)
    parts = _on_device(offsets, values), _on_device(cols, values), values, tensor.shape[-2:]
    return torch.sparse_compressed_tensor(
        *parts, layout=_LAYOUTS[format], device=values.device, check_invariants=False
    )


def _read_coo(tensor: Tensor, source: Geometry) -> _coo.Blocks:
    # torch does not check indices, and coalescing could turn a stray one into a valid one.
    for indices, size in zip(tensor._indices(), tensor.shape):  # as given, not coalesced
        checks.indices("the indices of tensor", indices, size)
    coalesced = tensor.coalesce()
    (*leading, rows, cols), values = coalesced.indices().cpu().numpy(), coalesced.values()
    if len(values) < len(indices):
        values = dtypes.exact_sums(values, lambda x: x.coalesce().values(), tensor)
    if tensor.dense_dim():
        return _coo.Blocks(rows, cols, values, source)
    matrices: Any = np.ravel_multi_index(leading, tensor.shape[:-2]) if leading and len(rows) else 0
    return _split_batch(matrices, rows, cols, values[:, None, None], source, tensor.shape[:-2])


def _read_compressed(tensor: Tensor, source: Geometry) -> _coo.Blocks:
    values = tensor.values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc):
        values = values[..., None, None]
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    offsets = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    indices = tensor.col_indices() if by_rows else tensor.row_indices()
    lines, length = source.grid if by_rows else source.grid[::-1]
    if indices.shape != values.shape[:-2] or offsets.shape[:-1] != tensor.shape[:-2]:
        raise ValueError(
            f"tensor must have a value for each index, got {tuple(indices.shape)} indices "
            f"and {tuple(values.shape[:-2])} values"
        )
    entries, count = indices.shape[-1], math.prod(tensor.shape[:-2])
    within = checks.index_array("the indices of tensor", indices.flatten(), length)
    line = np.empty((count, entries), np.int64)
    for matrix, own in enumerate(offsets.reshape(count, offsets.shape[-1]).cpu().numpy()):
        line[matrix] = csr.expand("the offsets of tensor", own, lines, entries)
    rows, cols = (line.ravel(), within) if by_rows else (within, line.ravel())
    matrices = np.repeat(np.arange(count), entries) if count > 1 else 0
    return _split_batch(matrices, rows, cols, values.flatten(0, -3), source, tensor.shape[:-2])


def _geometry(tensor: Tensor) -> Geometry:
    """The geometry of the tensor's own blocks."""
    if tensor.layout is torch.sparse_coo and (tensor.sparse_dim(), tensor.dense_dim()) == (2, 2):
        height, width = checks.block(tensor.shape[2:], "the blocks of tensor")
        return Geometry((tensor.shape[0] * height, tensor.shape[1] * width), (height, width))
    if tensor.dense_dim() or tensor.dim() < 2:
        raise ValueError(
            "tensor must be [M, N] or [..., G, M, N] with no dense dimension, or block COO with 2 "
            f"sparse and 2 dense ones, got shape {tuple(tensor.shape)} "
            f"with {tensor.dense_dim()} dense"
        )
    has_blocks = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
    block = checks.block(tensor.values().shape[-2:] if has_blocks else 1, "the blocks of tensor")
    *leading, rows, cols = tensor.shape
    grouped = bool(leading) and leading[-1] > 0  # a layout cannot have 0 groups, but a batch can
    geometry = Geometry((rows, cols), block, leading[-1] if grouped else 1, grouped)
    _coo.check_whole_blocks(geometry)
    return geometry


def _split_batch(
    matrices: Any, rows: Any, cols: Any, values: Tensor, geometry: Geometry, leading: torch.Size
) -> _coo.Blocks:
    """The blocks of all matrices as those of one layout, with a batch of values.

    `matrices` is `[n]`, or 0 if there is one: each block's index in the flattened `leading`
    dimensions, in rising order. `rows` count within each matrix.
    """
    batch = leading[:-1] if geometry.grouped else leading
    element, group = divmod(matrices, geometry.groups)
    rows = rows + group * geometry.grid[0] if geometry.grouped else rows
    count = math.prod(batch)
    each = len(rows) // max(count, 1)
    if count > 1 and len(rows):
        order = np.lexsort((cols, rows, element))
        rows, cols, values = rows[order], cols[order], values[torch.from_numpy(order)]
        alike = np.array_equal(element, np.arange(count).repeat(each))
        if not (alike and all((x.reshape(count, -1) == x[:each]).all() for x in (rows, cols))):
            raise ValueError(
                f"tensor must store the same positions throughout its batch {tuple(batch)}, since "
                "only dimension -3 becomes the groups: merge its leading dimensions into one"
            )
    values = values.reshape(*batch, each, *geometry.block)
    return _coo.Blocks(rows[:each], cols[:each], values, geometry)


def _write_coo(tensor: BlockSparseTensor) -> Tensor:
    index, batch = tensor.layout._index, tensor.values.shape[:-3]
    rows, cols, slots = _coo.kept_elements(index)
    within = [*np.divmod(rows, max(index.shape[0], 1)), cols] if index.grouped else [rows, cols]
    indices = np.empty((tensor.ndim, *batch, len(slots)), np.int64)
    leading = np.indices((*batch, 1), sparse=True)[:-1]
    for dimension, coordinate in enumerate([*leading, *within]):
        indices[dimension] = coordinate
    values = tensor.values.flatten(-3)[..., _on_device(slots, tensor)].reshape(-1)
    del rows, cols, slots, within, coordinate  # as large as the result, which coalescing copies
    return _coalesced(indices.reshape(tensor.ndim, -1), values, tensor.shape)


def _coalesced(indices: np.ndarray, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    parts = _on_device(indices, values), _workable(values), shape
    return torch.sparse_coo_tensor(*parts, check_invariants=False).coalesce().to(values.dtype)


def _on_device(indices: np.ndarray, tensor: Tensor | BlockSparseTensor) -> Tensor:
    """As int64, on the tensor's device."""
    return torch.from_numpy(indices.astype(np.int64, copy=False)).to(tensor.device)
