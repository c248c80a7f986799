"""A layout as one int32 array, as pickles and checkpoints store it (docs/checkpoints.md)."""

from __future__ import annotations

import numpy as np

from . import packing
from .building import IndexBuilder
from .index import BlockIndex, Geometry

VERSION = 1
_HEADER = 9


def encode(index: BlockIndex) -> np.ndarray:
    header = [VERSION, *index.shape, *index.block, index.groups, index.grouped]
    header += [index.num_blocks, len(index.tiles)]
    pool = index.tiles.reshape(-1).view("<i4")
    parts = [np.array(header, np.int32), index.row_offsets, index.cols, index.tile_ids, pool]
    return np.concatenate(parts)


def decode(words: np.ndarray) -> BlockIndex:
    """Checks everything, since the kernels trust an index."""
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
    tile_bytes = packing.byte_count(geometry.block)
    ends = np.cumsum([groups * geometry.grid[0] + 1, blocks, blocks, tiles * tile_bytes // 4])
    size = _HEADER + ends[-1]
    _require(len(words) == size, f"it has {len(words)} numbers where its header promises {size}")
    row_offsets, block_cols, tile_ids, pool = np.split(words[_HEADER:], ends[:-1])
    pool = pool.astype("<i4").view(np.uint8).reshape(tiles, tile_bytes)
    stored = BlockIndex(geometry, row_offsets, block_cols, tile_ids, pool)

    rising = (row_offsets[1:] >= row_offsets[:-1]).all()
    _require(
        row_offsets[0] == 0 and row_offsets[-1] == blocks and rising, "its row offsets are wrong"
    )
    _require(
        ((block_cols >= 0) & (block_cols < geometry.grid[1])).all(), "a column is out of range"
    )
    _require(((tile_ids >= packing.FULL) & (tile_ids < tiles)).all(), "a tile id is out of range")
    keys = stored.stacked_rows() * geometry.grid[1] + block_cols
    _require((keys[1:] > keys[:-1]).all(), "its blocks are repeated or out of order")

    builder = IndexBuilder(geometry)
    builder.add_pooled(*stored.coordinates(), tile_ids, pool)
    index = builder.finish()
    _require(index.digest == stored.digest, "its tiles are empty, repeated or outside the shape")
    return index


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(f"the layout is corrupt: {fault}")
