"""Casts and sums that raise where they would lose a value."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

# Sums in these neither wrap nor round more than in float32.
WIDE = (torch.bool, torch.float32, torch.float64, torch.complex64, torch.complex128)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`. It may round to a float or test for zero, and changes nothing else."""
    if dtype in (values.dtype, torch.bool):
        return values.to(dtype)
    if values.is_complex() and not dtype.is_complex:
        _refuse(values, values.imag != 0, dtype)
        values = values.real
    result = values.to(dtype)
    if dtype.is_complex:
        lost = values.isfinite() & ~result.to(torch.complex128).isfinite()
    elif dtype.is_floating_point:  # float8 may saturate, so look at the input too
        wide, limits = values.double(), torch.finfo(dtype)
        overflows = ~result.double().isfinite() | (wide.abs() > limits.max * (1 + limits.eps))
        lost = overflows & (result.double() != wide) & ~wide.isnan()
    else:
        lost = (result.to(values.dtype) != values) | (result.double() != values.double())
    _refuse(values, lost, dtype)
    return result


def _refuse(values: Tensor, lost: Tensor, dtype: torch.dtype) -> None:
    if lost.any():
        raise ValueError(
            f"{dtype} cannot hold the value {values[lost][0].item()}: use a wider dtype"
        )


def exact_sums(sums: Tensor, add: Callable[[Tensor], Tensor], terms: Tensor) -> Tensor:
    """Corrects `sums`, which is `add(terms)`, for the rounding and wrapping of a narrow dtype."""
    dtype = sums.dtype
    if dtype in WIDE or sums.is_meta:
        return sums
    if dtype.is_floating_point or dtype.is_complex:
        return cast(add(terms.to(torch.complex64 if dtype.is_complex else torch.float32)), dtype)
    wide = add(terms.double())  # inexact for int64, but by far less than a wrap
    _refuse(wide, (wide - sums.double()).abs() > torch.iinfo(dtype).max / 2, dtype)
    return sums
