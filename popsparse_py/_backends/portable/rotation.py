"""The rotation of an int8 layer's inputs, as `custom_ops/cpu/kernels/int8/rotation.hpp` has it."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def rotate(x: Tensor, size: int) -> Tensor:
    """A signed Hadamard transform of each `size` columns of `[rows, n]`, divided by `size`.

    It adds in the kernels' order, and so gives their bits.
    """
    if size == 1:
        return x
    rows, groups = x.shape[0], x.shape[1] // size
    x = x.reshape(rows, groups, size) * (x.new_tensor(signs(size)) / size)
    for distance in [2**level for level in range(int(math.log2(size)))]:
        first, second = x.reshape(rows, groups * size // (2 * distance), 2, distance).unbind(2)
        x = torch.stack([first + second, first - second], 2)
    return x.flatten(1)


def signs(size: int) -> list[float]:
    return [(-1.0) ** sum([i >> n & i >> n + 1 & 1 for n in (0, 2, 4)]) for i in range(size)]


def rotate_back(x: Tensor, size: int) -> Tensor:
    """The transpose of `rotate`, along the last dimension, which is a multiple of `size`."""
    return (x.unflatten(-1, (-1, size)) @ matrix(x, size).mT).flatten(-2) if size > 1 else x


def matrix(like: Tensor, size: int) -> Tensor:
    """`x @ matrix` rotates one group, faster than `rotate` but with other rounding."""
    return rotate(torch.eye(size, dtype=like.dtype, device=like.device), size)
