"""torch's sparse tensors, and the block COO form of poptorch-experimental-addons.

Values pass through differentiable ops, so gradients go as far as torch's own sparse ones do.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from .._internal import (
    Geometry,
    checks,
    compressed,
    elements,
    fill_masked,
    index_of,
    raw_coo_indices,
    untraced,
)
from ..tensor import BlockSparseTensor

_LAYOUTS = {
    "coo": torch.sparse_coo,
    "csr": torch.sparse_csr,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
}


@untraced
def from_torch(tensor: Tensor, block: checks.Block | None = None) -> BlockSparseTensor:
    """From sparse COO, CSR, CSC, BSR, BSC or block COO. Repeats are summed.

    `[G, M, N]` gives a grouped layout. `block` defaults to the tensor's own.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a sparse torch.Tensor, got {type(tensor).__name__}")
    if tensor.layout not in (*_LAYOUTS.values(), torch.sparse_bsc):
        raise TypeError(
            f"tensor must be sparse, got {tensor.layout}; "
            "for a dense one use BlockSparseTensor.from_dense"
        )
    read = _read_coo if tensor.layout is torch.sparse_coo else _read_compressed
    rows, cols, values, geometry = read(tensor)
    block = geometry.block if block is None else checks.block(block)
    return elements.assemble(rows, cols, values, geometry, block)


@untraced
def to_torch(tensor: BlockSparseTensor, format: str | torch.layout = "coo") -> Tensor:
    """As a torch sparse tensor: coo, csr, csc, bsr, block_coo, or a torch layout.

    Only coo takes batches and groups. The block forms store whole blocks, and the others exactly
    the kept elements.
    """
    elements.check_tensor(tensor)
    format = next((name for name, layout in _LAYOUTS.items() if layout is format), format)
    if format not in (*_LAYOUTS, "block_coo"):
        raise ValueError(f"format must be one of {', '.join(_LAYOUTS)}, block_coo, got {format!r}")
    if format == "coo":
        return _write_coo(tensor)
    elements.check_one_matrix(tensor)
    shape = tensor.shape[-2:]
    if format in ("csr", "csc"):
        by_rows = tensor if format == "csr" else tensor.mT
        index = index_of(by_rows.layout)
        rows, cols, slots = elements.kept_elements(index)
        offsets = np.append(0, np.bincount(rows, minlength=index.shape[0]).cumsum())
        values = by_rows.values.reshape(-1)[_beside(slots, tensor)]
    else:
        index = index_of(tensor.layout)
        elements.check_whole_blocks(index.geometry)
        offsets, (_, rows, cols) = index.row_offsets, index.coordinates()
        values = fill_masked(tensor.values, index).reshape(-1, *index.block)
        values = values.clone(memory_format=torch.contiguous_format)
    if format == "block_coo":
        return _coalesced(_beside(np.stack([rows, cols]), tensor), values, index.grid + index.block)
    indices = _beside(offsets, tensor), _beside(cols, tensor)
    return torch.sparse_compressed_tensor(
        *indices,
        values,
        shape,
        layout=_LAYOUTS[format],
        device=values.device,
        check_invariants=False,
    )


def _read_coo(tensor: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor, Geometry]:
    if (tensor.sparse_dim(), tensor.dense_dim()) not in [(2, 0), (3, 0), (2, 2)]:
        raise _wrong_rank(tensor)
    # torch does not check indices, and coalescing could turn a stray one into a valid one.
    for indices, size in zip(raw_coo_indices(tensor), tensor.shape):
        checks.index_array("the indices of tensor", indices, size)
    tensor = tensor.coalesce()
    *group, rows, cols = tensor.indices().cpu().numpy()
    if tensor.dense_dim():
        block = checks.block(tensor.shape[2:], "the blocks of tensor")
        shape = tensor.shape[0] * block[0], tensor.shape[1] * block[1]
        return rows, cols, tensor.values(), Geometry(shape, block)
    rows = rows + group[0] * tensor.shape[1] if group else rows
    return rows, cols, tensor.values()[:, None, None], _geometry(tensor, (1, 1))


def _read_compressed(tensor: Tensor) -> tuple[np.ndarray, np.ndarray, Tensor, Geometry]:
    if tensor.dense_dim() or tensor.dim() > 3:
        raise _wrong_rank(tensor)
    values = tensor.values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc):
        values = values[..., None, None]
    geometry = _geometry(tensor, checks.block(values.shape[-2:], "the blocks of tensor"))
    elements.check_whole_blocks(geometry)
    by_rows = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    offsets = tensor.crow_indices() if by_rows else tensor.ccol_indices()
    indices = tensor.col_indices() if by_rows else tensor.row_indices()
    lines, length = geometry.grid if by_rows else geometry.grid[::-1]
    if indices.shape != values.shape[:-2] or offsets.shape[:-1] != tensor.shape[:-2]:
        raise ValueError(
            f"tensor must have a value for each index, got {tuple(indices.shape)} indices "
            f"and {tuple(values.shape[:-2])} values"
        )
    entries = indices.shape[-1]
    within = checks.index_array("the indices of tensor", indices.flatten(), length)
    line = np.concatenate(
        [
            compressed.expand("the offsets of tensor", own, lines, entries)
            for own in np.atleast_2d(offsets.detach().cpu().numpy())
        ]
    )
    rows, cols = (line, within) if by_rows else (within, line)
    rows = rows + np.repeat(np.arange(geometry.groups) * geometry.grid[0], entries)
    return rows, cols, values.flatten(0, -3), geometry


def _geometry(tensor: Tensor, block: checks.Pair) -> Geometry:
    *groups, rows, cols = tensor.shape
    if groups == [0]:
        raise ValueError(f"tensor must hold at least one matrix, got shape {tuple(tensor.shape)}")
    return Geometry((rows, cols), block, math.prod(groups), bool(groups))


def _wrong_rank(tensor: Tensor) -> ValueError:
    return ValueError(
        "tensor must be [M, N] or [G, M, N] with no dense dimension, or block COO with 2 sparse "
        f"and 2 dense ones, got shape {tuple(tensor.shape)} with {tensor.dense_dim()} dense"
    )


def _write_coo(tensor: BlockSparseTensor) -> Tensor:
    index, batch = index_of(tensor.layout), tensor.values.shape[:-3]
    rows, cols, slots = elements.kept_elements(index)
    within = [*np.divmod(rows, max(index.shape[0], 1)), cols][0 if index.grouped else 1 :]
    samples = np.indices(batch).reshape(len(batch), math.prod(batch))
    indices = np.concatenate([samples.repeat(len(slots), 1), np.tile(within, math.prod(batch))])
    values = tensor.values.flatten(-3)[..., _beside(slots, tensor)].reshape(-1)
    return _coalesced(_beside(indices, tensor), values, tensor.shape)


def _coalesced(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()


def _beside(indices: np.ndarray, tensor: BlockSparseTensor) -> Tensor:
    return torch.from_numpy(indices.astype(np.int64)).to(tensor.device)
