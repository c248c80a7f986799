"""Bit-packed mask tiles: row-major, lowest bit first, each padded with zeros to 32-bit words."""

from __future__ import annotations

import functools

import numpy as np

from . import arithmetic
from .arithmetic import Pair

FULL = -1  # the tile id of a block that keeps everything


def byte_count(block: Pair) -> int:
    return -(-block[0] * block[1] // 32) * 4


def pack(kept: np.ndarray) -> np.ndarray:
    """Bool `[n, height, width]` to uint8 `[n, bytes]`."""
    count, height, width = kept.shape
    bits = np.packbits(kept.reshape(count, height * width), axis=1, bitorder="little")
    tiles = np.zeros((count, byte_count((height, width))), np.uint8)
    tiles[:, : bits.shape[1]] = bits
    return tiles


def unpack(tiles: np.ndarray, block: Pair) -> np.ndarray:
    """uint8 `[n, bytes]` to bool `[n, height, width]`."""
    bits = np.unpackbits(tiles, axis=1, count=block[0] * block[1], bitorder="little")
    return bits.view(bool).reshape(len(tiles), *block)


@functools.lru_cache(maxsize=64)
def corner(block: Pair, height: int, width: int) -> np.ndarray:
    """`[1, bytes]`: the tile that keeps the first `height` rows of the first `width` columns."""
    kept = np.zeros((1, *block), bool)
    kept[0, :height, :width] = True
    tile = pack(kept)
    tile.flags.writeable = False
    return tile


def full(block: Pair) -> np.ndarray:
    """`[1, bytes]`: the tile that keeps everything."""
    return corner(block, *block)


def transpose(tiles: np.ndarray, block: Pair) -> np.ndarray:
    """`[n, bytes]` tiles of `block`, as tiles of `(width, height)`."""
    result = np.empty_like(tiles)
    for part in arithmetic.slices(len(tiles), max(1, 2**22 // (block[0] * block[1]))):
        result[part] = pack(unpack(tiles[part], block).transpose(0, 2, 1))
    return result


_BITS_IN_BYTE = np.array([bin(byte).count("1") for byte in range(256)], np.uint8)


def kept_counts(tiles: np.ndarray) -> np.ndarray:
    """int64 `[n]`: the set bits of each of `[n, bytes]` tiles."""
    return _BITS_IN_BYTE[tiles].sum(axis=1, dtype=np.int64)


def as_bytes(tiles: np.ndarray) -> list[bytes]:
    """Each of `[n, bytes]` contiguous tiles as a value that can be hashed."""
    return tiles.view(f"V{tiles.shape[1]}")[:, 0].tolist()
