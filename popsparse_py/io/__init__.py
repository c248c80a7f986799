"""Sparse matrices in files: Matrix Market (`.mtx`), scipy (`.npz`) and DLMC (`.smtx`)."""

from __future__ import annotations

import os

import torch

from .._compat.tracing import dynamo_disable
from .._utils import checks
from ..interop import _coo
from ..tensor import BlockSparseTensor
from . import _formats

__all__ = ["load", "save"]


@dynamo_disable
def load(
    path: str | os.PathLike[str], block: checks.Block = 1, *, dtype: torch.dtype | None = None
) -> BlockSparseTensor:
    """The matrix in a file, in the file's own dtype unless `dtype` is given.

    A file without values gives ones. A damaged one raises `ValueError` with its name and the cause.
    """
    block = checks.block(block)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    with _formats.reading(path, block) as entries:
        return entries.to_tensor(block).to(dtype)


@dynamo_disable
def save(path: str | os.PathLike[str], tensor: BlockSparseTensor) -> None:
    """Write the kept elements of one matrix. `.smtx` holds only their positions.

    If it fails, an old file of that name stays whole.
    """
    _coo.check_one_matrix(tensor)
    _formats.write(path, tensor)
