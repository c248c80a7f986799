"""Rounds the input of an int8 layer, to the bit as the C++ kernel does."""

from __future__ import annotations

import torch
from torch import Tensor

from ..interface import INT8_LARGEST


def quantized_rows(input: Tensor) -> tuple[Tensor, Tensor]:
    """`[rows, inputs]` as whole numbers in float32, and each row's scale: `[rows, 1]`."""
    x = input.float()
    peaks = x.abs().amax(1, keepdim=True) if x.shape[1] else x.new_zeros(x.shape[0], 1)
    # By a tensor, since CUDA would multiply by the rounded reciprocal of a number.
    scales = (peaks / x.new_full((), INT8_LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
    is_broken = ~peaks.isfinite()
    steps = (x * scales.reciprocal()).round().masked_fill(is_broken, 0)
    return steps, scales.masked_fill(is_broken, float("nan"))
