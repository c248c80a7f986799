"""Checks and expands the offsets of a user's CSR or CSC matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._utils import checks


def expand(name: str, offsets: Any, lines: int, entries: int) -> np.ndarray:
    """int64 `[entries]`: the line of each entry, from `lines + 1` offsets."""
    offsets = checks.index_array(name, offsets, 2**63)
    if len(offsets) != lines + 1:
        raise ValueError(f"{name} must hold {lines + 1} numbers, got {len(offsets)}")
    if offsets[0] != 0 or offsets[-1] != entries:
        raise ValueError(
            f"{name} must run from 0 to the {entries} entries, got {offsets[0]} to {offsets[-1]}"
        )
    check_sorted(name, offsets)
    return np.repeat(np.arange(lines), np.diff(offsets))


def check_sorted(name: str, numbers: np.ndarray) -> None:
    falls = (numbers[1:] < numbers[:-1]).nonzero()[0]
    if len(falls):
        before, after = numbers[falls[0] : falls[0] + 2]
        raise ValueError(f"{name} must be sorted, got {after} after {before}")


def longest_first(offsets: np.ndarray) -> np.ndarray:
    """int32 `[lines]`: the lines from the longest down, in their own order where equal."""
    return np.argsort(-np.diff(offsets), kind="stable").astype(np.int32)
