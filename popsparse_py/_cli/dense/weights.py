"""Weights for the dense int8 forms."""

from __future__ import annotations

import torch
from torch import Tensor


def in_7_bits(weight: Tensor) -> tuple[Tensor, float]:
    """int8 values and their scale, as `reduce_range` makes them.

    Without VNNI, x86 adds pairs of products in 16 bits, which would saturate with all 8 bits on
    both sides. The narrower range costs no time.
    """
    scale = float(weight.abs().max()) / 63
    return (weight / scale).round_().to(torch.int8), scale
