"""Properties of patterns that `hf` and `distributed` need, found without building a layout."""

from __future__ import annotations

import hashlib
from typing import Sequence

import numpy as np

from ..._layout import lowering
from ...patterns import Pattern
from . import pattern_args


def is_diagonal(pattern: Pattern) -> bool:
    """Whether it depends on `i - j` alone, and so is the same wherever it starts."""
    return pattern._spec.is_diagonal()


def looks_back(pattern: Pattern) -> bool:
    return lowering.looks_back(pattern._spec)


def columns_in_use(patterns: Sequence[Pattern], first_row: int, cols: np.ndarray) -> np.ndarray:
    return lowering.columns_in_use([pattern._spec for pattern in patterns], first_row, cols)


def calls_function(pattern: Pattern) -> bool:
    return len(pattern._functions) > 0


def fingerprint(patterns: Sequence[Pattern]) -> str:
    """The same in every process for patterns that are equal apart from their functions."""
    form, numbers, _ = pattern_args.write(patterns)
    return hashlib.sha256(repr((form, numbers)).encode()).hexdigest()[:12]
