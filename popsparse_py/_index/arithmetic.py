"""Small array helpers for index arithmetic."""

from __future__ import annotations

from typing import Iterator, Tuple

import numpy as np

Pair = Tuple[int, int]  # rows, then columns


def slices(length: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """A view in which each axis that only repeats one slice has length 1."""
    if 0 not in array.strides or not array.size:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[n]` items of each owner `n`: every item's owner, and its rank there."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def offsets(owners: np.ndarray, size: int) -> np.ndarray:
    """CSR offsets, `size + 1` of them, for items with these owners."""
    result = np.zeros(size + 1, np.int32)
    np.cumsum(np.bincount(owners, minlength=size), out=result[1:])
    return result
