"""Private members of tensors."""

from __future__ import annotations

import operator
from typing import Callable

import torch
from torch import Tensor

# Rises with each write in place, except those through `.data` or NumPy.
write_count: Callable[[Tensor], int] = operator.attrgetter("_version")


def raw_coo_indices(sparse: Tensor) -> Tensor:
    """As they were given: `indices()` needs them coalesced first."""
    return sparse._indices()


def contiguous_if_symbolic(tensor: Tensor) -> Tensor:
    """A contiguous copy, if an export has left one of its sizes free.

    Reshaping a transposed tensor asks whether that size is 1, which ties the export to its example.
    """
    is_free = any(isinstance(size, torch.SymInt) for size in tensor.shape)
    return tensor.clone(memory_format=torch.contiguous_format) if is_free else tensor


def searchsorted(rising: Tensor, values: Tensor) -> Tensor:
    """As torch's, which older versions lack for meta tensors."""
    if values.is_meta:
        return torch.empty_like(values, dtype=torch.int64)
    return torch.searchsorted(rising, values)
