"""Assembles canonical block indices from blocks, masks and coordinates."""

from __future__ import annotations

import numpy as np

from . import arithmetic, limits, packing
from .index import BlockIndex, Geometry

_EMPTY = -2  # the provisional tile id of a block that keeps nothing
_ELEMENTS_AT_ONCE = 2**22


class IndexBuilder:
    """Takes each block once, in any order. `group` is one number, or one for each block."""

    def __init__(self, geometry: Geometry) -> None:
        geometry.check()
        self._geometry, self._grid = geometry, geometry.grid
        self._keys = [np.zeros(0, np.int64)]
        self._tile_ids = [np.zeros(0, np.int32)]
        self._count = 0
        self._tile_bytes = packing.byte_count(geometry.block)
        # Two entries that are never stored, so that the n-th distinct tile gets the id n.
        self._pool = {
            bytes(self._tile_bytes): _EMPTY,
            packing.full(geometry.block).tobytes(): packing.FULL,
        }

    def add_full(self, group: int | np.ndarray, rows: np.ndarray, cols: np.ndarray) -> None:
        """Blocks that keep all of their elements inside the shape."""
        self.add_pooled(group, rows, cols, np.full(len(rows), packing.FULL, np.int32), None)

    def add_tiles(
        self, group: int | np.ndarray, rows: np.ndarray, cols: np.ndarray, tiles: np.ndarray
    ) -> None:
        """Blocks with one packed tile each. Empty ones are dropped."""
        ids = self._intern(self._clip(rows, cols, tiles))
        self._append(group, rows, cols, ids)

    def add_pooled(
        self,
        group: int | np.ndarray,
        rows: np.ndarray,
        cols: np.ndarray,
        tile_ids: np.ndarray,
        tiles: np.ndarray | None,
    ) -> None:
        """Blocks that point into a pool of packed tiles, or are `packing.FULL`."""
        pool = packing.full(self._geometry.block)
        ids = tile_ids.copy()
        if tiles is not None:
            pool = np.concatenate([tiles, pool])
            ids = self._intern(pool & pool[-1])[tile_ids]
        edge = self._on_ragged_edge(rows, cols)
        for part in arithmetic.slices(len(edge), max(1, _ELEMENTS_AT_ONCE // self._tile_bytes)):
            at = edge[part]
            ids[at] = self._intern(self._clip(rows[at], cols[at], pool[tile_ids[at]]))
        self._append(group, rows, cols, ids)

    def finish(self) -> BlockIndex:
        keys, ids = np.concatenate(self._keys), np.concatenate(self._tile_ids)
        del self._keys, self._tile_ids
        if (keys[1:] < keys[:-1]).any():
            order = np.argsort(keys, kind="stable")
            keys, ids = keys[order], ids[order]
        stacked_rows, cols = np.divmod(keys, max(self._grid[1], 1))
        row_offsets = arithmetic.offsets(stacked_rows, self._geometry.groups * self._grid[0])
        tiles = self._order_by_first_use(ids)
        return BlockIndex(self._geometry, row_offsets, cols.astype(np.int32), ids, tiles)

    def _order_by_first_use(self, ids: np.ndarray) -> np.ndarray:
        """Renumbers `ids` in place, and returns the pool to match, without unused tiles."""
        contents = list(self._pool)[2:]
        partial = (ids >= 0).nonzero()[0]
        used = list(dict.fromkeys(ids[partial].tolist()))
        renumbered = np.empty(len(contents), np.int32)
        renumbered[used] = np.arange(len(used))
        ids[partial] = renumbered[ids[partial]]
        pool = bytearray().join([contents[tile] for tile in used])
        return np.frombuffer(pool, np.uint8).reshape(len(used), self._tile_bytes)

    def _on_ragged_edge(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        shape, block = self._geometry.shape, self._geometry.block
        return ((rows == shape[0] // block[0]) | (cols == shape[1] // block[1])).nonzero()[0]

    def _clip(self, rows: np.ndarray, cols: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """The tiles without any bit outside the shape."""
        shape, block = self._geometry.shape, self._geometry.block
        tiles = tiles & packing.full(block)
        if shape[0] % block[0]:
            tiles[rows == self._grid[0] - 1] &= packing.corner(block, shape[0] % block[0], block[1])
        if shape[1] % block[1]:
            tiles[cols == self._grid[1] - 1] &= packing.corner(block, block[0], shape[1] % block[1])
        return tiles

    def _intern(self, tiles: np.ndarray) -> np.ndarray:
        which = None
        if self._tile_bytes <= 8 and len(tiles) > 256:  # tiny tiles come in millions, and repeat
            words, which = np.unique(tiles.view(f"u{self._tile_bytes}")[:, 0], return_inverse=True)
            tiles = words[:, None].view(np.uint8)
        pool = self._pool
        contents = tiles.view(f"V{self._tile_bytes}")[:, 0].tolist()
        ids = np.array([pool.setdefault(tile, len(pool) - 2) for tile in contents], np.int32)
        limits.check_tile_bytes(len(pool) * self._tile_bytes)
        return ids if which is None else ids[which]

    def _append(
        self, group: int | np.ndarray, rows: np.ndarray, cols: np.ndarray, ids: np.ndarray
    ) -> None:
        stored = ids != _EMPTY
        keys = (np.int64(self._grid[0]) * group + rows.astype(np.int64)) * self._grid[1] + cols
        self._keys.append(keys[stored])
        self._tile_ids.append(ids[stored])
        self._count += len(self._keys[-1])
        limits.check_blocks(self._count)


def from_dense_mask(mask: np.ndarray, geometry: Geometry) -> BlockIndex:
    """`mask` is bool `[groups, rows, columns]`."""
    builder = IndexBuilder(geometry)
    (height, width), (grid_rows, grid_cols) = geometry.block, geometry.grid
    step = max(1, _ELEMENTS_AT_ONCE // max(1, height * width * grid_cols))
    for group, matrix in enumerate(mask):
        for first in range(0, grid_rows, step):
            band = matrix[first * height : (first + step) * height]
            band = np.pad(band, [(0, -len(band) % height), (0, -band.shape[1] % width)])
            blocks = band.reshape(len(band) // height, height, grid_cols, width).swapaxes(1, 2)
            rows, cols = np.nonzero(blocks.any(axis=(2, 3)))
            builder.add_tiles(group, rows + first, cols, packing.pack(blocks[rows, cols]))
    return builder.finish()


def from_elements(
    rows: np.ndarray, cols: np.ndarray, geometry: Geometry
) -> tuple[BlockIndex, np.ndarray]:
    """One group from int64 coordinates. Also returns each one's slot in the flattened values."""
    builder = IndexBuilder(geometry)
    (height, width), grid_cols = geometry.block, max(geometry.grid[1], 1)
    keys, block = np.unique(rows // height * grid_cols + cols // width, return_inverse=True)
    bit = rows % height * width + cols % width
    if geometry.block_elements == 1:
        builder.add_full(0, *np.divmod(keys, grid_cols))
    else:
        limits.check_tile_bytes(len(keys) * packing.byte_count(geometry.block))
        tiles = np.zeros((len(keys), packing.byte_count(geometry.block)), np.uint8)
        np.bitwise_or.at(tiles, (block, bit >> 3), (1 << (bit & 7)).astype(np.uint8))
        builder.add_tiles(0, *np.divmod(keys, grid_cols), tiles)
    return builder.finish(), block * geometry.block_elements + bit


def transposed(index: BlockIndex) -> BlockIndex:
    builder = IndexBuilder(index.geometry.transposed())
    group, rows, cols = index.coordinates()
    builder.add_pooled(group, cols, rows, index.tile_ids, index.transposed_tiles)
    return builder.finish()
