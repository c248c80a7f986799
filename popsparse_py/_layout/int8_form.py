"""What an int8 layer adds to its layout: a rotation, and a tag before the serialized layout.

The tag is minus the version of the stored form (docs/formats.md). Version 2 has the rotation.
"""

from __future__ import annotations

import numpy as np

from . import bitmask, serialization
from .index import BlockIndex

VERSION = 2
_LARGEST_ROTATION = 64


def rotated(index: BlockIndex) -> BlockIndex:
    """The index with the largest rotation whose groups of columns are kept or masked whole."""
    size = int(np.gcd.reduce([index.block[1], index.shape[1], _LARGEST_ROTATION]))
    kept = bitmask.unpack(index.tiles, index.block)
    while size > 1 and (kept.reshape(-1, size) != kept.reshape(-1, size)[:, :1]).any():
        size //= 2
    twin = BlockIndex(index.geometry, *index.arrays)
    twin.rotation = size
    return twin if size > 1 else index


def plain(index: BlockIndex) -> BlockIndex:
    """The index without a rotation."""
    if index.rotation == 1:
        return index
    return index.derived(plain, lambda x: BlockIndex(x.geometry, *x.arrays))


def encode(index: BlockIndex) -> np.ndarray:
    return np.insert(serialization.encode(index), 0, -2 if index.rotation > 1 else -1)


def decode(words: np.ndarray) -> BlockIndex:
    """Reads a serialized layout, with or without a tag."""
    tag = min(int(words[0]), 0) if len(words) else 0
    if tag < -VERSION:
        raise ValueError(
            f"it has version {-tag} of the int8 format, but this release reads only up to "
            f"version {VERSION}: upgrade popsparse_py"
        )
    index = serialization.decode(words[1:] if tag else words)
    if tag == -2 and (index := rotated(index)).rotation == 1:
        raise ValueError("the layout is corrupt: its tag promises a rotation, but it allows none")
    return index
