"""Builds an index from a mask with one value for each element."""

from __future__ import annotations

from typing import Iterator

import numpy as np

from .._utils.checks import unbroadcast
from . import arithmetic, bitmask, limits
from .builder import IndexBuilder
from .index import BlockIndex, Geometry

_ELEMENTS_AT_ONCE = 2**22


def check_size(mask: np.ndarray, geometry: Geometry) -> None:
    """Refuses a mask `[groups, rows, columns]`, of any dtype, that would store too many blocks."""
    geometry.check()
    if geometry.grid_blocks <= limits.MAX_BLOCKS:
        return
    distinct, small = _without_repeats(mask, geometry)
    repeats, count = geometry.grid_blocks // small.grid_blocks, 0
    for *_, kept in _chunks(distinct, small):
        count += repeats * int(np.count_nonzero(_holds_any(kept)))
        limits.check_blocks(count)


def to_index(mask: np.ndarray, geometry: Geometry) -> BlockIndex:
    """`mask` is bool `[groups, rows, columns]`. What a broadcast repeats is read only once."""
    distinct, small = _without_repeats(mask, geometry)
    builder = IndexBuilder(small)
    for group, top, left, kept in _chunks(distinct, small):
        rows, cols = np.nonzero(_holds_any(kept))
        builder.add_tiles(group, rows + top, cols + left, bitmask.pack(kept[rows, cols]))
    index = builder.finish()
    return index if small == geometry else _broadcast(index, geometry)


def _without_repeats(mask: np.ndarray, geometry: Geometry) -> tuple[np.ndarray, Geometry]:
    """The mask with each broadcast axis cut to 1, and its geometry, whose block is cut likewise."""
    distinct = unbroadcast(mask)
    groups, rows, cols = distinct.shape
    height = geometry.block[0] if rows == geometry.shape[0] else 1
    width = geometry.block[1] if cols == geometry.shape[1] else 1
    return distinct, Geometry((rows, cols), (height, width), groups, geometry.grouped)


def _chunks(mask: np.ndarray, geometry: Geometry) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """Yields a group, a first block row and column, and bool `[rows, columns, height, width]`."""
    (height, width), (grid_rows, grid_cols) = geometry.block, geometry.grid
    blocks = max(1, _ELEMENTS_AT_ONCE // geometry.block_elements)
    across = max(1, min(blocks, grid_cols))
    down = blocks // across
    for group, matrix in enumerate(mask):
        for row in range(0, grid_rows, down):
            band = matrix[row * height : (row + down) * height]
            for col in range(0, grid_cols, across):
                kept = band[:, col * width : (col + across) * width].astype(bool, copy=False)
                padding = [(0, -len(kept) % height), (0, -kept.shape[1] % width)]
                kept = np.pad(kept, padding) if np.any(padding) else kept
                kept = kept.reshape(len(kept) // height, height, -1, width)
                yield group, row, col, kept.swapaxes(1, 2)


def _holds_any(kept: np.ndarray) -> np.ndarray:
    """Bool `[block rows, block columns]`."""
    return kept[:, :, 0, 0] if kept.shape[2:] == (1, 1) else np.asarray(kept.any(axis=(2, 3)))


def _broadcast(small: BlockIndex, geometry: Geometry) -> BlockIndex:
    """Repeats an index along the axes that `_without_repeats` cut."""
    tile_bytes = bitmask.byte_count(geometry.block)
    limits.check_tile_bytes(len(small.tiles) * tile_bytes)
    tiles = np.empty((len(small.tiles), tile_bytes), np.uint8)
    for part in arithmetic.slices(len(tiles), max(1, _ELEMENTS_AT_ONCE // geometry.block_elements)):
        kept = bitmask.unpack(small.tiles[part], small.block)
        tiles[part] = bitmask.pack(np.broadcast_to(kept, (len(kept), *geometry.block)))
    builder = IndexBuilder(geometry)
    sizes = zip((geometry.groups, *geometry.grid), (small.groups, *small.grid))
    copies = [whole // max(cut, 1) for whole, cut in sizes]
    count = small.num_blocks * copies[0] * copies[1] * copies[2]
    own = small.coordinates()
    # Chunks large enough to amortize the builder's pass over the pool.
    for part in arithmetic.slices(count, max(2**20, tiles.size // 8)):
        numbers = np.arange(part.start, min(part.stop, count))
        *shifts, block = np.unravel_index(numbers, (*copies, small.num_blocks))
        group, rows, cols = (start[block] + shift for start, shift in zip(own, shifts))
        builder.add_pooled(group, rows, cols, small.tile_ids[block], tiles)
    return builder.finish()
