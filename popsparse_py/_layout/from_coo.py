"""Builds an index from element coordinates, in memory proportional to their count.

Each element becomes one int64, its *place*: its block's number in the whole grid times the elements
of a block, plus its bit in that block's tile. Sorted, the places are in the order of storage.
"""

from __future__ import annotations

from typing import Iterator

import numpy as np

from . import arithmetic, bitmask, limits
from .index import BlockIndex, Geometry

_ENTRIES_AT_ONCE = 2**18
_TILES_AT_ONCE = 2**14


def to_index(rows: np.ndarray, cols: np.ndarray, geometry: Geometry) -> BlockIndex:
    """`rows` and `cols` are checked integers `[entries]`, in any order and perhaps repeated.

    The rows count through all groups.
    """
    places = _places(rows, cols, geometry)
    places.sort()
    return _from_sorted(places, _count_blocks(places, geometry), geometry)


def to_index_and_slots(
    rows: np.ndarray, cols: np.ndarray, geometry: Geometry
) -> tuple[BlockIndex, np.ndarray]:
    """As `to_index`, and int64 `[entries]`: each entry's slot in the flattened values."""
    places, size = _places(rows, cols, geometry), geometry.block_elements
    order = np.argsort(places)
    places = places[order]
    blocks = _count_blocks(places, geometry)
    limits.check_values(blocks * size)
    index = _from_sorted(places, blocks, geometry)
    slots, blocks_before = np.empty(len(places), np.int64), 0
    for part in _runs_of_blocks(places, size):
        keys, bits = np.divmod(places[part], size)
        stored_at = blocks_before - 1 + np.cumsum(_is_new(keys))
        slots[order[part]] = stored_at * size + bits
        blocks_before = stored_at[-1] + 1
    return index, slots


def _places(rows: np.ndarray, cols: np.ndarray, geometry: Geometry) -> np.ndarray:
    geometry.check()
    limits.check_entries(len(rows))
    padded_elements = geometry.grid_blocks * geometry.block_elements
    limits.check("the elements of all groups", padded_elements, 2**63 - 1)
    parts = list(arithmetic.slices(len(rows), _ENTRIES_AT_ONCE))
    if min(len(rows), geometry.grid_blocks) > limits.MAX_BLOCKS:
        _refuse_rising_blocks(_keys(rows[part], cols[part], geometry) for part in parts)
    places = np.empty(len(rows), np.int64)
    height, width = geometry.block
    for part in parts:
        row, col = rows[part].astype(np.int64), cols[part].astype(np.int64)
        in_group = row % geometry.shape[0] if geometry.groups > 1 else row
        bits = in_group % height * width + col % width
        places[part] = _keys(row, col, geometry) * geometry.block_elements + bits
    return places


def _keys(rows: np.ndarray, cols: np.ndarray, geometry: Geometry) -> np.ndarray:
    """int64 `[entries]`: the number of each element's block in the grid of all groups."""
    rows, cols = rows.astype(np.int64, copy=False), cols.astype(np.int64, copy=False)
    group, rows = np.divmod(rows, geometry.shape[0]) if geometry.groups > 1 else (0, rows)
    stacked_rows = group * geometry.grid[0] + rows // geometry.block[0]
    return stacked_rows * geometry.grid[1] + cols // geometry.block[1]


def _refuse_rising_blocks(batches: Iterator[np.ndarray]) -> None:
    """Keys above all earlier ones are distinct, so input in order is refused without a sort."""
    highest, count = -1, 0
    for keys in batches:
        records = np.maximum.accumulate(np.append(highest, keys))
        highest, count = records[-1], count + int(np.count_nonzero(np.diff(records)))
        limits.check_blocks(count)


def _is_new(ordered: np.ndarray) -> np.ndarray:
    """Bool, like `ordered`: whether each number differs from the one before it."""
    new = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=new[1:])
    return new


def _runs_of_blocks(places: np.ndarray, block_elements: int) -> Iterator[slice]:
    """Cuts sorted places into short runs, and never inside a block."""
    start = 0
    while start < len(places):
        last_key = places[min(start + _ENTRIES_AT_ONCE, len(places)) - 1] // block_elements
        stop = int(places.searchsorted((last_key + 1) * block_elements))
        yield slice(start, stop)
        start = stop


def _count_blocks(places: np.ndarray, geometry: Geometry) -> int:
    size = geometry.block_elements
    runs = _runs_of_blocks(places, size)
    count = sum(int(np.count_nonzero(_is_new(places[part] // size))) for part in runs)
    limits.check_blocks(count)
    return count


def _from_sorted(places: np.ndarray, blocks: int, geometry: Geometry) -> BlockIndex:
    size = geometry.block_elements
    stacked_rows, cols = np.empty(blocks, np.int32), np.empty(blocks, np.int32)
    tile_ids = np.full(blocks, bitmask.FULL, np.int32)
    # Tiles are compared as lists of their set bits, so none is made twice, or before the check.
    pool: dict[bytes, int] = {}
    done = 0
    for part in _runs_of_blocks(places, size):
        keys, bits = np.divmod(places[part][_is_new(places[part])], size)
        starts = np.flatnonzero(_is_new(keys))
        ends = np.append(starts[1:], len(keys))
        stored = slice(done, done + len(starts))
        stacked_rows[stored], cols[stored] = np.divmod(keys[starts], geometry.grid[1])
        partial = np.flatnonzero(ends - starts < size)
        listed = bits.astype(np.int32).tobytes()
        spans = zip((4 * starts[partial]).tolist(), (4 * ends[partial]).tolist())
        tile_ids[done + partial] = [pool.setdefault(listed[a:b], len(pool)) for a, b in spans]
        limits.check_tile_bytes(len(pool) * bitmask.byte_count(geometry.block))
        done = stored.stop
    lines = np.arange(geometry.groups * geometry.grid[0] + 1, dtype=np.int32)
    row_offsets = stacked_rows.searchsorted(lines).astype(np.int32)
    bit_lists = list(pool)
    del pool, stacked_rows
    return BlockIndex(geometry, row_offsets, cols, tile_ids, _tiles(bit_lists, geometry))


def _tiles(bit_lists: list[bytes], geometry: Geometry) -> np.ndarray:
    """uint8 `[tiles, bytes]`, from each tile's set bits as int32."""
    tiles = np.zeros((len(bit_lists), bitmask.byte_count(geometry.block)), np.uint8)
    for part in arithmetic.slices(len(tiles), _TILES_AT_ONCE):
        bits = np.frombuffer(b"".join(bit_lists[part]), np.int32)
        counts = [len(listed) // 4 for listed in bit_lists[part]]
        tile = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        np.bitwise_or.at(tiles[part], (tile, bits >> 3), (1 << (bits & 7)).astype(np.uint8))
    return tiles
