"""Block-sparse attention for models of Hugging Face transformers."""

from __future__ import annotations

import functools
import re
from typing import Sequence

from .._internal import imports
from ..patterns import Pattern
from . import _attention, _mask

__all__ = ["register"]

# transformers looks for these inside a name, and takes one with a slash for a kernel on the Hub.
_RESERVED = re.compile(r"eager|sdpa|flash|flex_attention|[/|]")


def register(name: str, pattern: Pattern | Sequence[Pattern]) -> None:
    """Make `attn_implementation=name` attend where both the model's mask and `pattern` allow.

    Positions count from each sample's first real token. Registering a name again changes the
    pattern of every model that uses it.

    Args:
        pattern: one pattern, or one for each query head. Cross attention does not use it.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if not name or _RESERVED.search(name):
        raise ValueError(
            "name must not be empty or contain eager, sdpa, flash, flex_attention, / or |, "
            f"which mean something to transformers, got {name!r}"
        )
    patterns = tuple(pattern) if isinstance(pattern, (list, tuple)) else (pattern,)
    if not patterns or not all(isinstance(item, Pattern) for item in patterns):
        raise TypeError(f"pattern must be a Pattern or a list of them, got {pattern!r}")
    transformers = imports.require("transformers", "hf")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):  # another mask hook
        raise ImportError(
            f"popsparse_py.hf needs transformers 5.4 or later, got {transformers.__version__}"
        )
    with imports.may_import():  # transformers imports each of its names on first use
        attentions, masks = transformers.AttentionInterface, transformers.AttentionMaskInterface
    attentions.register(name, functools.partial(_attention.forward, patterns))
    masks.register(name, functools.partial(_mask.create, patterns))
