"""Dropout's choice as a hash of the seed and each weight's place: that of the CPU kernels.

So it repeats in a backward pass with no stored mask, and needs no generator and no wait for a
device. torch has no unsigned arithmetic, but its signed products wrap round in the same way.
"""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor


def query_codes(seed: Tensor, shape: Sequence[int]) -> Tensor:
    """int32 `[B, H, Lq]`."""
    return _codes(seed, 2 * torch.arange(math.prod(shape), device=seed.device)).view(shape)


def key_codes(seed: Tensor, keys: int) -> Tensor:
    """int32 `[Lk]`."""
    return _codes(seed, 2 * torch.arange(keys, device=seed.device) + 1)


def drops(of_queries: Tensor, of_keys: Tensor, probability: float) -> Tensor:
    """Bool: True where the weight between these codes, which broadcast, is dropped."""
    x = _stir(_stir(of_queries + of_keys, 16, 0x85EBCA6B), 13, 0xC2B2AE35)
    return _shifted(x, 1) < min(int(probability * 2**31), 2**31 - 1)


def _codes(seed: Tensor, numbers: Tensor) -> Tensor:
    x = seed + numbers * _signed(0x9E3779B97F4A7C15, 64)
    return _shifted(_stir(_stir(x, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB), 32).int()


def _stir(x: Tensor, shift: int, factor: int) -> Tensor:
    return (x ^ _shifted(x, shift)) * _signed(factor, 8 * x.element_size())


def _shifted(x: Tensor, shift: int) -> Tensor:
    """To the right, with zeros coming in."""
    return x.bitwise_right_shift(shift) & (2 ** (8 * x.element_size() - shift) - 1)


def _signed(number: int, bits: int) -> int:
    return number - 2**bits if number >> (bits - 1) else number
