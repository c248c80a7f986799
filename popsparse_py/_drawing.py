"""A layout as text."""

from __future__ import annotations

import numpy as np

from . import _arrays
from ._index import BlockIndex

_EMPTY, _PARTIAL, _FULL = "·░█"


def coverage(index: BlockIndex, side: int) -> tuple[np.ndarray, int]:
    """The kept share of each cell, `[groups, rows, columns]`, and the blocks along a cell's side.

    There are at most `side` cells each way, and the work follows the stored blocks.
    """
    step = max(1, -(-max(index.grid) // side))
    sizes = []
    for length, block in zip(index.shape, index.block):
        sizes.append(np.diff(np.append(np.arange(0, length, step * block), length)))
    cells = (index.groups, len(sizes[0]), len(sizes[1]))
    kept = np.zeros(cells[0] * cells[1] * cells[2])
    (group, row, col), counts = index.coordinates(), index.kept_counts()
    for part in _arrays.slices(index.num_blocks, 2**22):
        cell = (group[part] * cells[1] + row[part] // step) * cells[2] + col[part] // step
        kept += np.bincount(cell, counts[part], len(kept))
    return kept.reshape(cells) / np.outer(*sizes), step


def draw(index: BlockIndex, side: int) -> str:
    shares, _ = coverage(index, side)
    symbols = np.where(shares == 0, _EMPTY, np.where(shares == 1, _FULL, _PARTIAL))
    pictures = ["\n".join("".join(line) for line in group) for group in symbols]
    if index.grouped:
        pictures = [f"group {group}\n{picture}" for group, picture in enumerate(pictures)]
    return "\n".join(pictures)
