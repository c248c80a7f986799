"""A layer's patterns as an entry of a `state_dict`. docs/formats.md describes it."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._ops.attention.pattern_queries import calls_function
from ..._ops.export.mask_args import read_patterns, write_patterns
from ...patterns import Pattern

KEY = "popsparse_pattern"
_NOT_STORED = "null"


def encode(patterns: Sequence[Pattern]) -> Tensor:
    has_function = any(map(calls_function, patterns))
    text = _NOT_STORED if has_function else write_patterns([x._spec for x in patterns])
    return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).copy())


def decode(key: str, entry: Any) -> tuple[Pattern, ...] | None:
    """None if a pattern held a function."""
    try:
        text = bytes(entry.tolist()).decode()
        return None if text == _NOT_STORED else from_json(text)
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot load {key}: {error}") from None


def from_json(text: str) -> tuple[Pattern, ...]:
    found = read_patterns(text)
    if found == ():
        raise ValueError("it lists no pattern")
    return found if isinstance(found, tuple) else (found,)
