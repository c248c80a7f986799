"""Recognises a stored layout that was averaged with itself, in floats, and rounded back.

A moving average over a whole `state_dict` does that. `0.9 * 7 + 0.1 * 7` can come out a hair under
7 and be cut to 6, and float32 drops the low bits of a tile's word.
"""

from __future__ import annotations

import numpy as np

_DRIFT = 2**-9  # of a large word, over many steps at a slow decay
_EXACT_BELOW = 2**16  # smaller words are only ever cut towards zero


def is_near(original: bytes, found: bytes) -> bool:
    """Whether rounding can explain each word on its own."""
    if len(original) != len(found):
        return False
    old, new = _words(original), _words(found)
    close = np.abs(new - old) <= 1 + np.abs(old) * _DRIFT
    close &= (np.abs(new) <= np.abs(old)) | (np.abs(old) >= _EXACT_BELOW)
    may_overflow = old >= 2**31 * (1 - _DRIFT)
    return bool((close | may_overflow).all())


def is_uniform(original: bytes, found: bytes) -> bool:
    """Whether equal words have stayed equal, as under rounding, and unlike when a block moves."""
    old, new = _words(original), _words(found)
    order = np.argsort(old)
    return not np.diff(new[order])[np.diff(old[order]) == 0].any()


def _words(stored: bytes) -> np.ndarray:
    return np.frombuffer(stored, np.int32).astype(np.int64)
