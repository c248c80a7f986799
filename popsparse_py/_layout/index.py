"""The data behind a `Layout`: block CSR, a tile id per block and a pool of distinct tiles."""

from __future__ import annotations

import hashlib
from typing import Any, Callable, Hashable, NamedTuple, TypeVar

import numpy as np

from . import arithmetic, bitmask, limits
from .arithmetic import Pair

_T = TypeVar("_T")


class Geometry(NamedTuple):
    """The sizes of a layout, without its contents."""

    shape: Pair  # of one group's matrix, in elements
    block: Pair
    groups: int = 1
    grouped: bool = False  # whether dense tensors have a dimension for the groups, even for one

    @property
    def grid(self) -> Pair:
        """Block rows and block columns of one group."""
        return -(-self.shape[0] // self.block[0]), -(-self.shape[1] // self.block[1])

    @property
    def grid_blocks(self) -> int:
        """The blocks of all groups, stored or not."""
        rows, cols = self.grid
        return self.groups * rows * cols

    @property
    def block_elements(self) -> int:
        return self.block[0] * self.block[1]

    def transposed(self) -> Geometry:
        return Geometry(self.shape[::-1], self.block[::-1], self.groups, self.grouped)

    def check(self) -> None:
        if self.groups < 1:
            raise ValueError(f"a layout needs at least one group, got {self.groups}")
        limits.check("a side of shape", max(self.shape), limits.MAX_SIDE)
        limits.check("the elements of a block", self.block_elements, limits.MAX_BLOCK_ELEMENTS)
        lines = self.groups * max(self.grid)
        advice = "; use a larger block"
        limits.check("the number of block rows or columns", lines, limits.MAX_BLOCK_LINES, advice)


class Transposition(NamedTuple):
    """The stored blocks in column order, with no value moved."""

    col_offsets: np.ndarray  # int32 [groups * block columns + 1]
    rows: np.ndarray  # int32 [blocks]: block row within the group
    order: np.ndarray  # int32 [blocks]: where the block is stored


class BlockIndex:
    """Always canonical, so equal masks have equal arrays.

    No block is wholly masked, nothing outside the shape is kept, and the pool holds each partial
    tile once, in order of first use. Treat every array as read-only.
    """

    def __init__(
        self,
        geometry: Geometry,
        row_offsets: np.ndarray,  # int32 [groups * block rows + 1]
        cols: np.ndarray,  # int32 [blocks]
        tile_ids: np.ndarray,  # int32 [blocks]: a row of `tiles`, or `bitmask.FULL`
        tiles: np.ndarray,  # uint8 [tiles, bytes]
    ) -> None:
        self.geometry = geometry
        self.shape, self.block, self.groups, self.grouped = geometry
        self.grid = geometry.grid
        self.num_blocks = len(cols)
        self.row_offsets, self.cols, self.tile_ids, self.tiles = row_offsets, cols, tile_ids, tiles
        # Above 1 only inside attention, for batch elements at different positions: the groups are
        # then those of the first element, then those of the second, and so on.
        self.samples = 1
        # Above 1 only inside an int8 layer: so many neighbouring inputs are rotated together.
        self.rotation = 1
        self.nbytes = row_offsets.nbytes + cols.nbytes + tile_ids.nbytes + tiles.nbytes
        self._derived: dict[Hashable, Any] = {}

    def derived(self, key: Hashable, make: Callable[[BlockIndex], _T]) -> _T:
        """Returns `make(self)`, cached under `key`."""
        table = self._derived.get(key)
        return self._derived.setdefault(key, make(self)) if table is None else table

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.row_offsets, self.cols, self.tile_ids, self.tiles

    def outer_size(self, transpose: bool, dense_first: bool) -> int:
        """The side that a product with this matrix, or with its transpose, does not sum over."""
        rows, cols = self.shape
        return rows if transpose == dense_first else cols

    def stacked_rows(self, dtype: type = np.int64) -> np.ndarray:
        """[blocks]: each block's row, counting through all groups."""
        rows: np.ndarray = np.arange(len(self.row_offsets) - 1, dtype=dtype)
        return np.repeat(rows, np.diff(self.row_offsets))

    def coordinates(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """int64 [blocks] each: group, block row and block column."""
        rows, cols = self.stacked_rows(), self.cols.astype(np.int64)
        if self.groups == 1:
            return np.zeros(len(rows), np.int64), rows, cols
        group, rows = np.divmod(rows, max(self.grid[0], 1))
        return group, rows, cols

    def kept(self, blocks: slice | np.ndarray = slice(None)) -> np.ndarray:
        """Bool `[blocks, height, width]`: the kept slots of these stored blocks."""
        ids = self.tile_ids[blocks]
        result = np.ones((len(ids), *self.block), bool)
        partial = ids != bitmask.FULL
        result[partial] = bitmask.unpack(self.tiles[ids[partial]], self.block)
        return result

    def kept_counts(self) -> np.ndarray:
        """int64 [blocks]: how many elements each block keeps."""
        # A full block's id is -1, which picks the count appended last.
        by_tile = np.append(bitmask.kept_counts(self.tiles), self.geometry.block_elements)
        return by_tile[self.tile_ids]

    @property
    def transposition(self) -> Transposition:
        return self.derived("transposition", BlockIndex._in_column_order)

    @property
    def transposed_tiles(self) -> np.ndarray:
        """The pool with every tile transposed, under the same ids."""
        if 1 in self.block:  # a single row has the same bits as a single column
            return self.tiles
        return self.derived("transposed tiles", lambda x: bitmask.transpose(x.tiles, x.block))

    @property
    def digest(self) -> str:
        """SHA-256 of the geometry and every kept element."""
        return self.derived("digest", BlockIndex._hash)

    def _in_column_order(self) -> Transposition:
        rows, stacked_cols = self.stacked_rows(np.int32), self.cols
        if self.groups > 1:
            group, rows = np.divmod(rows, max(self.grid[0], 1))
            stacked_cols = group * self.grid[1] + self.cols
        order = np.argsort(stacked_cols, kind="stable").astype(np.int32)
        col_offsets = arithmetic.offsets(stacked_cols, self.groups * self.grid[1])
        return Transposition(col_offsets, rows[order], order)

    def _hash(self) -> str:
        state = hashlib.sha256(repr(tuple(self.geometry)).encode())
        state.update(bytes(self.rotation - 1))
        for array in self.arrays:
            state.update(array.reshape(-1).data)
        return state.hexdigest()
