"""Assembles a canonical index from blocks in any order, and transposes or reblocks one."""

from __future__ import annotations

import numpy as np

from . import arithmetic, bitmask, from_coo, limits
from .arithmetic import Pair
from .index import BlockIndex, Geometry

_EMPTY = -2  # the provisional tile id of a block that keeps nothing
_RESERVED = 2  # the pool's first entries, the empty and the full tile, which are never stored
_BYTES_AT_ONCE = 2**22
_IDS_AT_ONCE = 2**18
_SLOTS_AT_ONCE = 2**20


class IndexBuilder:
    """Takes each block once, in any order, and drops whatever lies outside the shape.

    In each method, `rows` and `cols` are block coordinates `[n]` within a group, and `group` is one
    number or `[n]` of them.
    """

    def __init__(self, geometry: Geometry) -> None:
        geometry.check()
        self._geometry, self._grid = geometry, geometry.grid
        self._keys = [np.zeros(0, np.int64)]
        self._tile_ids = [np.zeros(0, np.int32)]
        self._count = 0
        self._tile_bytes = bitmask.byte_count(geometry.block)
        self._pool = {
            bytes(self._tile_bytes): _EMPTY,
            bitmask.full(geometry.block).tobytes(): bitmask.FULL,
        }

    @property
    def pool_bytes(self) -> int:
        """The size of the distinct tiles so far."""
        return (len(self._pool) - _RESERVED) * self._tile_bytes

    def add_full(self, group: int | np.ndarray, rows: np.ndarray, cols: np.ndarray) -> None:
        """Blocks that keep all of their elements inside the shape."""
        self.add_pooled(group, rows, cols, np.full(len(rows), bitmask.FULL, np.int32), None)

    def add_tiles(
        self, group: int | np.ndarray, rows: np.ndarray, cols: np.ndarray, tiles: np.ndarray
    ) -> None:
        """Blocks with one packed tile each, uint8 `[n, bytes]`. Empty ones are dropped."""
        self._append(group, rows, cols, self._intern(self._clip(rows, cols, tiles)))

    def add_pooled(
        self,
        group: int | np.ndarray,
        rows: np.ndarray,
        cols: np.ndarray,
        tile_ids: np.ndarray,
        tiles: np.ndarray | None,
    ) -> None:
        """Blocks whose `tile_ids` `[n]` are rows of the packed `tiles`, or `bitmask.FULL`."""
        pool = full = bitmask.full(self._geometry.block)
        ids = tile_ids.copy()
        if tiles is not None:
            pool = np.concatenate([tiles, full])  # last, for the id -1
            pool &= full
            ids = self._intern(pool)[tile_ids]
        shape, block = self._geometry.shape, self._geometry.block
        edge = ((rows == shape[0] // block[0]) | (cols == shape[1] // block[1])).nonzero()[0]
        for part in arithmetic.slices(len(edge), max(1, _BYTES_AT_ONCE // self._tile_bytes)):
            at = edge[part]
            ids[at] = self._intern(self._clip(rows[at], cols[at], pool[tile_ids[at]]))
        self._append(group, rows, cols, ids)

    def finish(self) -> BlockIndex:
        """Returns the index. The builder cannot be used afterwards."""
        keys, ids = np.concatenate(self._keys), np.concatenate(self._tile_ids)
        contents = list(self._pool)[_RESERVED:]
        del self._keys, self._tile_ids, self._pool
        if (keys[1:] < keys[:-1]).any():
            order = np.argsort(keys, kind="stable")
            keys, ids = keys[order], ids[order]
            del order
        grid_cols = max(self._grid[1], 1)
        row_offsets = arithmetic.offsets(keys // grid_cols, self._geometry.groups * self._grid[0])
        cols = (keys % grid_cols).astype(np.int32)
        used = renumber_by_first_use(ids, len(contents))
        pool = bytearray().join([contents[tile] for tile in used])
        tiles = np.frombuffer(pool, np.uint8).reshape(len(used), self._tile_bytes)
        return BlockIndex(self._geometry, row_offsets, cols, ids, tiles)

    def _clip(self, rows: np.ndarray, cols: np.ndarray, tiles: np.ndarray) -> np.ndarray:
        """The tiles without any bit outside the shape."""
        shape, block = self._geometry.shape, self._geometry.block
        tiles = tiles & bitmask.full(block)
        if shape[0] % block[0]:
            tiles[rows == self._grid[0] - 1] &= bitmask.corner(block, shape[0] % block[0], block[1])
        if shape[1] % block[1]:
            tiles[cols == self._grid[1] - 1] &= bitmask.corner(block, block[0], shape[1] % block[1])
        return tiles

    def _intern(self, tiles: np.ndarray) -> np.ndarray:
        """int32 `[n]`: the id of each of `[n, bytes]` tiles. New ones join the pool."""
        which = None
        if self._tile_bytes <= 8 and len(tiles) > 256:  # tiny tiles come in millions, and repeat
            words, which = np.unique(tiles.view(f"u{self._tile_bytes}")[:, 0], return_inverse=True)
            tiles = words[:, None].view(np.uint8)
        pool = self._pool
        found = [pool.setdefault(tile, len(pool) - _RESERVED) for tile in bitmask.as_bytes(tiles)]
        ids = np.array(found, np.int32)
        limits.check_tile_bytes(self.pool_bytes)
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


def transposed(index: BlockIndex) -> BlockIndex:
    col_offsets, rows, order = index.transposition
    ids = index.tile_ids[order]
    used = renumber_by_first_use(ids, len(index.tiles))
    geometry = index.geometry.transposed()
    return BlockIndex(geometry, col_offsets, rows, ids, index.transposed_tiles[used])


def renumber_by_first_use(ids: np.ndarray, pool_size: int) -> list[int]:
    """Makes tile ids `[blocks]` canonical, in place. Returns the old id of each new one."""
    unseen = -2
    new_id = np.full(pool_size + 1, unseen, np.int32)
    new_id[bitmask.FULL] = bitmask.FULL  # in the extra, last place
    used: list[int] = []
    for part in arithmetic.slices(len(ids), _IDS_AT_ONCE):
        old = ids[part]
        fresh = list(dict.fromkeys(old[new_id[old] == unseen].tolist()))
        new_id[fresh] = np.arange(len(used), len(used) + len(fresh))
        used += fresh
        ids[part] = new_id[old]
    return used


def reblocked(index: BlockIndex, block: Pair) -> BlockIndex:
    """Returns the same mask in another block size. It lists one band of elements at a time."""
    builder = IndexBuilder(index.geometry._replace(block=block))
    rows, cols = index.shape
    slots_per_row = index.num_blocks * index.geometry.block_elements // max(index.groups * rows, 1)
    band = block[0] * max(1, _SLOTS_AT_ONCE // max(slots_per_row * block[0], 1))
    for group in range(index.groups):
        for top in range(0, rows, band):
            height = min(band, rows - top)
            elements = _elements_of_band(index, group, top, height)
            part = from_coo.to_index(*elements, Geometry((height, cols), block))
            _, block_rows, block_cols = part.coordinates()
            block_rows += top // block[0]
            builder.add_pooled(group, block_rows, block_cols, part.tile_ids, part.tiles)
    return builder.finish()


def _elements_of_band(
    index: BlockIndex, group: int, top: int, height: int
) -> tuple[np.ndarray, np.ndarray]:
    """The row, counted from `top`, and the column of each kept element: `[elements]` each."""
    first, last = top // index.block[0], (top + height - 1) // index.block[0]
    offsets = index.row_offsets[group * index.grid[0] :][first : last + 2]
    block_rows, _ = arithmetic.spread(np.diff(offsets))
    stored = slice(offsets[0], offsets[-1])
    which, down, across = np.nonzero(index.kept(stored))
    rows = (block_rows[which] + first) * index.block[0] + down - top
    cols = index.cols[stored][which].astype(np.int64) * index.block[1] + across
    inside = (rows >= 0) & (rows < height)
    return rows[inside], cols[inside]
