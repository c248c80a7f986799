"""The same kept elements in blocks of another size."""

from __future__ import annotations

import numpy as np

from . import arithmetic, coordinates
from .arithmetic import Pair
from .building import IndexBuilder
from .index import BlockIndex, Geometry

_SLOTS_AT_ONCE = 2**20


def reblocked(index: BlockIndex, block: Pair) -> BlockIndex:
    """Goes by bands of whole new block rows, so that few elements are listed at a time."""
    builder = IndexBuilder(index.geometry._replace(block=block))
    rows, cols = index.shape
    slots_per_row = index.num_blocks * index.geometry.block_elements // max(index.groups * rows, 1)
    band = block[0] * max(1, _SLOTS_AT_ONCE // max(slots_per_row * block[0], 1))
    for group in range(index.groups):
        for top in range(0, rows, band):
            height = min(band, rows - top)
            elements = _elements_of_band(index, group, top, height)
            part = coordinates.to_index(*elements, Geometry((height, cols), block))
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
