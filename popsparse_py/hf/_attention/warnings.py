"""Warns where a pattern leaves part of a model dense or slow. The results are still right.

The arguments are plain strings, so that under `torch.compile` each runs once and breaks no graph.
"""

from __future__ import annotations

import warnings

from ..._compat.tracing import assume_constant_result
from .registry import REGISTERED


def _warn(name: str, text: str) -> None:
    settings = REGISTERED[name]
    if not settings.is_dense:
        warnings.warn(f"the pattern {settings.description} {text}", stacklevel=2)


def of_own_attention(name: str, kind: str) -> None:
    _warn(name, f"is ignored by {kind}, which does not use transformers' AttentionInterface")


@assume_constant_result
def of_dense_mask(name: str) -> None:
    _warn(name, "meets a model that computes with its attention mask, which takes quadratic memory")


@assume_constant_result
def of_other_keys(name: str, kind: str) -> None:
    _warn(name, f"is ignored by {kind}, whose queries and keys have no positions in common")
