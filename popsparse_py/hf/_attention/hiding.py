"""A rule does not read the bias, so it must be told of the keys that a mask hides through that."""

from __future__ import annotations

from typing import Sequence

import torch

from ...layout import Layout
from ...patterns import Pattern
from .dense_mask import HIDES
from .inputs import Operands
from .registry import Sparsity

_BLOCK = 256  # a rule only looks its blocks up, so the fewer the better


def may_mislead_rule(x: Operands, sparsity: Sparsity) -> bool:
    return sparsity.select is not None and x.bias is not None


def misleads_rule(x: Operands, sparsity: Sparsity) -> bool:
    return sparsity.select is not None and x.bias is not None and bool((x.bias <= HIDES).any())


def narrowed(
    patterns: Sequence[Pattern], sample: Operands, q_offset: int, k_offset: int
) -> Layout | None:
    """What both the patterns and one sample's bias keep, or None if the bias hides no more."""
    assert sample.bias is not None
    shape = sample.query.shape[2], sample.key.shape[2]
    layout = Layout.from_pattern(patterns, shape, _BLOCK, row_offset=q_offset, col_offset=k_offset)
    kept = layout.to_dense_mask()
    if sample.key_mask is not None:
        kept &= sample.key_mask.cpu()
    both = kept & (sample.bias[0] > HIDES).cpu()
    if torch.equal(both, kept.expand_as(both)):
        return None
    return Layout.from_dense_mask(both.squeeze(0), _BLOCK)
