"""NumPy helpers that both the argument checks and the index need."""

from __future__ import annotations

import numpy as np


def unbroadcast(array: np.ndarray) -> np.ndarray:
    """A view in which each axis that only repeats one slice has length 1."""
    if 0 not in array.strides or not array.size:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
