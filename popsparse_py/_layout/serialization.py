"""A layout as one int32 array, as pickles and checkpoints store it (docs/formats.md)."""

from __future__ import annotations

import numpy as np

from . import arithmetic, bitmask, limits
from .builder import renumber_by_first_use
from .index import BlockIndex, Geometry

VERSION = 1
_HEADER = 9


def encode(index: BlockIndex) -> np.ndarray:
    """int32 `[words]`: a header, then the index's four arrays."""
    header = [VERSION, *index.shape, *index.block, index.groups, index.grouped]
    header += [index.num_blocks, len(index.tiles)]
    pool = index.tiles.reshape(-1).view("<i4")
    parts = [np.array(header, np.int32), index.row_offsets, index.cols, index.tile_ids, pool]
    return np.concatenate(parts)


def decode(words: np.ndarray) -> BlockIndex:
    """The index in int32 `[words]`. Checks everything, since the kernels trust an index."""
    if len(words) and words[0] > VERSION:
        raise ValueError(
            f"the layout has format version {words[0]}, but this popsparse_py reads only up to "
            f"{VERSION}: upgrade the package"
        )
    _require(len(words) >= _HEADER and words[0] == VERSION, "it has no valid header")
    rows, cols, height, width, groups, grouped, blocks, tiles = words[1:_HEADER].tolist()
    _require(
        min(rows, cols, blocks, tiles) >= 0
        and min(height, width, groups) >= 1
        and (grouped == 1 or (grouped, groups) == (0, 1)),
        f"its header {words[:_HEADER].tolist()} is impossible",
    )
    geometry = Geometry((rows, cols), (height, width), groups, bool(grouped))
    geometry.check()
    tile_bytes = bitmask.byte_count(geometry.block)
    limits.check_blocks(blocks)
    limits.check_tile_bytes(tiles * tile_bytes)
    ends = np.cumsum([groups * geometry.grid[0] + 1, blocks, blocks, tiles * tile_bytes // 4])
    size = _HEADER + ends[-1]
    _require(len(words) == size, f"it has {len(words)} numbers where its header promises {size}")
    *tables, pool = np.split(words[_HEADER:], ends[:-1])
    # Copies, since the caller may write to `words` later.
    row_offsets, block_cols, tile_ids = (table.astype(np.int32) for table in tables)
    pool = pool.astype("<i4").view(np.uint8).reshape(tiles, tile_bytes)
    index = BlockIndex(geometry, row_offsets, block_cols, tile_ids, pool)
    _check_blocks(index)
    _check_tiles(index)
    return index


def _check_blocks(index: BlockIndex) -> None:
    offsets, cols = index.row_offsets, index.cols
    rising = (offsets[1:] >= offsets[:-1]).all()
    _require(offsets[0] == 0 and offsets[-1] == len(cols) and rising, "its row offsets are wrong")
    _require(((cols >= 0) & (cols < index.grid[1])).all(), "a column is out of range")
    starts_row = np.zeros(len(cols) + 1, bool)
    starts_row[offsets] = True
    in_order = starts_row[1:-1] | (cols[1:] > cols[:-1])
    _require(in_order.all(), "its blocks are repeated or out of order")


def _check_tiles(index: BlockIndex) -> None:
    ids, tiles, block = index.tile_ids, index.tiles, index.block
    _require(((ids >= bitmask.FULL) & (ids < len(tiles))).all(), "a tile id is out of range")
    used = renumber_by_first_use(ids.copy(), len(tiles))
    _require(used == list(range(len(tiles))), "its tiles are unused or out of order")
    full = bitmask.full(block)
    distinct = {*bitmask.as_bytes(tiles), full.tobytes(), bytes(full.size)}
    _require(len(distinct) == len(tiles) + 2, "a tile is empty, full or repeated")
    del distinct

    outside = "it keeps elements outside the shape"
    _require(_lie_within(tiles, full), outside)
    last_height, last_width = index.shape[0] % block[0], index.shape[1] % block[1]
    edges = []
    if last_height:
        last_rows = np.arange(1, index.groups + 1) * index.grid[0] - 1
        group, rank = arithmetic.spread(np.diff(index.row_offsets)[last_rows])
        edge_ids = ids[index.row_offsets[last_rows][group] + rank]
        edges.append((edge_ids, bitmask.corner(block, last_height, block[1])))
    if last_width:
        edge_ids = ids[index.cols == index.grid[1] - 1]
        edges.append((edge_ids, bitmask.corner(block, block[0], last_width)))
    for edge_ids, inside in edges:
        _require(bitmask.FULL not in edge_ids, outside)
        _require(_lie_within(tiles[np.unique(edge_ids)], inside), outside)


def _lie_within(tiles: np.ndarray, allowed: np.ndarray) -> bool:
    """Whether `[n, bytes]` tiles set no bit but those of `allowed`, `[1, bytes]`."""
    return not (np.bitwise_or.reduce(tiles, axis=0) & ~allowed).any()


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"the layout is corrupt: {fault}")
