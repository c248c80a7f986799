"""Sparse matrices as lists of elements: the form through which all other formats pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._common import checks
from .._index import arithmetic, building, limits
from .._index.index import BlockIndex, Geometry
from ..layout import Layout
from ..tensor import BlockSparseTensor


class Entries(NamedTuple):
    """One matrix, with int64 coordinates inside its shape, in any order and perhaps repeated."""

    shape: checks.Pair
    rows: np.ndarray
    cols: np.ndarray
    values: Tensor | None  # None for a bare pattern

    def to_tensor(self, block: checks.Pair) -> BlockSparseTensor:
        """Repeats are summed. A bare pattern gives ones."""
        values = (
            torch.ones(len(self.rows), dtype=torch.bool) if self.values is None else self.values
        )
        tensor = BlockSparseTensor.from_coo(self.rows, self.cols, values, self.shape, block)
        return tensor.to(torch.get_default_dtype()) if self.values is None else tensor


def check_tensor(tensor: object) -> None:
    if not isinstance(tensor, BlockSparseTensor):
        raise TypeError(f"tensor must be a BlockSparseTensor, got {type(tensor).__name__}")


def check_one_matrix(tensor: BlockSparseTensor) -> None:
    check_tensor(tensor)
    if any(size != 1 for size in tensor.shape[:-2]):
        raise ValueError(f"tensor must hold one matrix, got shape {tuple(tensor.shape)}")


def check_whole_blocks(geometry: Geometry) -> None:
    shape, block = geometry.shape, geometry.block
    if shape[0] % block[0] or shape[1] % block[1]:
        raise ValueError(f"in this format the block must divide the shape, got {block} and {shape}")


def kept_elements(index: BlockIndex) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In row-major order: row (counting through all groups), column and slot in the values."""
    (height, width), size = index.block, index.geometry.block_elements
    found = [
        np.flatnonzero(index.kept(part)) + part.start * size
        for part in arithmetic.slices(max(index.num_blocks, 1), max(1, 2**22 // size))
    ]
    slots = np.concatenate(found)
    block, within = np.divmod(slots, size)
    group, block_row, block_col = index.coordinates()
    rows = (group * index.shape[0] + block_row * height)[block] + within // width
    cols = (block_col * width)[block] + within % width
    order = np.argsort(rows, kind="stable") if height > 1 else slice(None)
    return rows[order], cols[order], slots[order]


def unblock(
    rows: np.ndarray, cols: np.ndarray, block: checks.Pair
) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates of every element of these blocks."""
    down, across = np.divmod(np.arange(block[0] * block[1] if len(rows) else 0), block[1])
    return (rows[:, None] * block[0] + down).ravel(), (cols[:, None] * block[1] + across).ravel()


def index_of(
    rows: np.ndarray, cols: np.ndarray, geometry: Geometry
) -> tuple[BlockIndex, np.ndarray]:
    """As `building.from_elements`, for `rows` that count through all groups."""
    geometry.check()
    # Padded to whole blocks and stacked, the groups have the same arrays as one tall matrix.
    padded = geometry.grid[0] * geometry.block[0]
    group, row = np.divmod(rows, max(geometry.shape[0], 1))
    tall = Geometry((geometry.groups * padded, geometry.shape[1]), geometry.block)
    index, slots = building.from_elements(group * padded + row, cols, tall)
    return BlockIndex(geometry, *index.arrays), slots


def assemble(
    rows: np.ndarray, cols: np.ndarray, values: Tensor, geometry: Geometry, block: checks.Pair
) -> BlockSparseTensor:
    """Whole blocks `[n, height, width]` of `geometry`, as a tensor stored in blocks of `block`.

    `rows` and `cols` are checked block coordinates through all groups. Repeats are summed.
    """
    if block == geometry.block:
        builder, grid_cols = building.IndexBuilder(geometry), max(geometry.grid[1], 1)
        keys, targets = np.unique(rows * grid_cols + cols, return_inverse=True)
        builder.add_full(0, *np.divmod(keys, grid_cols))
        index, parts = builder.finish(), values.flatten(1)
    else:
        rows, cols = unblock(rows, cols, geometry.block)
        index, targets = index_of(rows, cols, geometry._replace(block=block))
        parts = values.reshape(-1, 1)
    count = index.num_blocks * block[0] * block[1]
    limits.check("the number of stored values", count, limits.MAX_VALUES, "; use a smaller block")
    places = torch.from_numpy(targets).to(values.device)[:, None].expand(parts.shape)
    stored = parts.new_zeros(count // parts.shape[1], parts.shape[1]).scatter_add_(0, places, parts)
    return BlockSparseTensor(stored.view(index.num_blocks, *block), Layout(index))
