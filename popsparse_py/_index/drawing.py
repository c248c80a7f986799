"""A layout as text."""

from __future__ import annotations

import numpy as np

from . import arithmetic
from .arithmetic import Pair
from .index import BlockIndex

_EMPTY, _PARTIAL, _FULL = "·░█"


def coverage(index: BlockIndex, side: int) -> tuple[np.ndarray, Pair]:
    """The kept share of each cell, `[groups, rows, columns]`, and a cell's size in elements.

    A cell is whole blocks, and as square as they allow. There are at most `side` cells each way,
    and the work follows the stored blocks.
    """
    down, across = (max(1, -(-max(index.shape) // (side * size))) for size in index.block)
    extent = down * index.block[0], across * index.block[1]
    sizes = [
        np.diff(np.append(np.arange(0, length, step), length))
        for length, step in zip(index.shape, extent)
    ]
    cells = (index.groups, len(sizes[0]), len(sizes[1]))
    kept = np.zeros(cells[0] * cells[1] * cells[2])
    (group, row, col), counts = index.coordinates(), index.kept_counts()
    for part in arithmetic.slices(index.num_blocks, max(2**18, len(kept))):
        cell = (group[part] * cells[1] + row[part] // down) * cells[2] + col[part] // across
        kept += np.bincount(cell, counts[part], len(kept))
    return kept.reshape(cells) / np.outer(*sizes), extent


def draw(index: BlockIndex, side: int) -> str:
    shares, _ = coverage(index, side)
    symbols = np.where(shares == 0, _EMPTY, np.where(shares == 1, _FULL, _PARTIAL))
    pictures = ["\n".join("".join(line) for line in group) for group in symbols]
    if index.grouped:
        pictures = [f"group {group}\n{picture}" for group, picture in enumerate(pictures)]
    return "\n".join(pictures)
