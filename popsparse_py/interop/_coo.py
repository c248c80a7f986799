"""Sparse matrices as coordinates (COO), through which all other formats pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._layout import arithmetic, bitmask, from_coo, limits
from .._layout.index import BlockIndex, Geometry
from .._utils import checks, dtypes
from ..layout import Layout
from ..tensor import BlockSparseTensor, _workable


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


class Blocks(NamedTuple):
    """Whole blocks from another format, often 1x1, in any order and perhaps repeated."""

    rows: np.ndarray  # int64 [n]: checked block rows, counting through all groups
    cols: np.ndarray  # int64 [n]: checked block columns
    values: Tensor | None  # [..., n, height, width]; None for a pattern of ones
    geometry: Geometry


def numpy_values(tensor: BlockSparseTensor) -> np.ndarray:
    """The values, perhaps not copied. Floats that NumPy or scipy lack are widened."""
    checks.readable("tensor", values := tensor.values.detach())
    values = values.cpu()
    if values.is_floating_point() and values.element_size() < 4:
        values = values.float()
    elif values.dtype is torch.complex32:
        values = values.to(torch.complex64)
    return values.resolve_conj().resolve_neg().numpy()


def kept_elements(index: BlockIndex) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each kept element's row through all groups, column and slot in the flattened values.

    They are int64 `[elements]`, in row-major order.
    """
    (height, width), size = index.block, index.geometry.block_elements
    parts = arithmetic.slices(max(index.num_blocks, 1), max(1, 2**22 // size))
    slots = np.concatenate([np.flatnonzero(index.kept(x)) + x.start * size for x in parts])
    group, first_row, first_col = index.coordinates()
    first_row *= height
    first_col *= width
    if index.groups > 1:
        first_row += group * index.shape[0]
    if size == 1:
        return first_row, first_col, slots
    rows = first_row[slots // size] + slots % size // width
    if height > 1:
        order = np.argsort(rows, kind="stable")
        rows, slots = rows[order], slots[order]
    return rows, first_col[slots // size] + slots % width, slots


def unblock(
    rows: np.ndarray, cols: np.ndarray, block: checks.Pair
) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates of every element of `[n]` blocks: `[n * height * width]` each."""
    if block == (1, 1):
        return rows, cols
    down, across = np.divmod(np.arange(block[0] * block[1] if len(rows) else 0), block[1])
    return (rows[:, None] * block[0] + down).ravel(), (cols[:, None] * block[1] + across).ravel()


def check_blocks_fit(
    rows: np.ndarray, cols: np.ndarray, source: Geometry, block: checks.Pair
) -> None:
    """Refuses `[n]` whole blocks of `source` whose elements are too many for blocks of `block`."""
    source._replace(block=block).check()
    most = min(limits.MAX_VALUES, limits.MAX_BLOCKS * block[0] * block[1])
    if len(rows) * source.block_elements > most:
        count = len(np.unique(rows * source.grid[1] + cols)) * source.block_elements
        limits.check_values(count)
        limits.check_blocks(-(-count // (block[0] * block[1])))


def assemble(blocks: Blocks, block: checks.Pair) -> BlockSparseTensor:
    """The same matrices, stored in blocks of `block`. Repeats are summed."""
    rows, cols, values, source = blocks
    if values is None:  # as bool, so that a repeat stays 1
        ones = blocks._replace(values=torch.ones(len(rows), *source.block, dtype=torch.bool))
        return assemble(ones, block).to(torch.get_default_dtype())
    check_blocks_fit(rows, cols, source, block)
    geometry = source._replace(block=block)
    if block == source.block:  # whole blocks move, like the elements of a coarser matrix
        coarse = source._replace(shape=source.grid, block=(1, 1))
        index, targets = from_coo.to_index_and_slots(rows, cols, coarse)
        no_tiles = np.zeros((0, bitmask.byte_count(block)), np.uint8)
        index = BlockIndex(geometry, index.row_offsets, index.cols, index.tile_ids, no_tiles)
        parts = values.flatten(-2)
    else:
        rows, cols = unblock(rows, cols, source.block)
        index, targets = from_coo.to_index_and_slots(rows, cols, geometry)
        parts = values.flatten(-3)[..., None]
    batch, part_size = values.shape[:-3], parts.shape[-1]
    places = torch.from_numpy(targets).to(values.device)[:, None].expand(parts.shape)
    count = index.num_blocks * geometry.block_elements // part_size

    def add(terms: Tensor) -> Tensor:
        return terms.new_zeros(*batch, count, part_size).scatter_add_(-2, places, terms)

    stored = add(_workable(parts)).to(values.dtype)
    if values.dtype not in dtypes.WIDE and index.kept_counts().sum() < len(targets) * part_size:
        stored = dtypes.exact_sums(stored, add, parts)
    return BlockSparseTensor(stored.view(*batch, index.num_blocks, *block), Layout(index))
