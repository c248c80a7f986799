"""Imports transformers, or says which version is needed."""

from __future__ import annotations

from typing import Any

from .._utils import optional


def require_transformers() -> Any:
    transformers = optional.require("transformers", "hf")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 4):  # another mask hook
        raise ImportError(
            f"popsparse_py.hf needs transformers 5.4 or later, got {transformers.__version__}"
        )
    return transformers
