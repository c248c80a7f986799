"""Autocast: products and attention run in the low precision, as torch's own do."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor

from . import _compat

_T = TypeVar("_T")
_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)


def run(operation: Callable[..., _T], operands: Sequence[Tensor], *rest: Any) -> _T:
    """`operation(*operands, *rest)`, with autocast applied to the operands and to nothing else."""
    if _compat.any_autocast_enabled():
        device_type = operands[-1].device.type
        dtype = _compat.autocast_dtype(device_type)
        if dtype is not None:
            cast = [x.to(dtype) if x.dtype in _CASTABLE else x for x in operands]
            with torch.autocast(device_type, enabled=False):
                return operation(*cast, *rest)
    return operation(*operands, *rest)
