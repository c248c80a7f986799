"""Small array helpers for index arithmetic."""

from __future__ import annotations

from typing import Iterator, Tuple

import numpy as np

Pair = Tuple[int, int]  # rows, then columns


def slices(length: int, step: int) -> Iterator[slice]:
    """Cuts `range(length)` into chunks. The last one may stop past the end."""
    return (slice(start, start + step) for start in range(0, length, step))


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[n]` items of each owner `n`: every item's owner, and its rank there."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def offsets(owners: np.ndarray, size: int) -> np.ndarray:
    """int32 `[size + 1]`: the CSR offsets of `[items]` with these owners."""
    result = np.zeros(size + 1, np.int32)
    np.cumsum(np.bincount(owners, minlength=size), out=result[1:])
    return result
