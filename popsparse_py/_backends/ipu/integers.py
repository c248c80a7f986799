"""PopLibs can store and cast narrow integers, but has few other codelets for them."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ..._compat.tracing import running_on_ipu

_NARROW = (torch.bool, torch.uint8, torch.int8, torch.int16)


def widened(operation: Callable[..., Tensor], values: Tensor, *others: Any) -> Tensor:
    """`operation(values, *others)`, which in PopTorch's trace takes narrow integers as int32.

    `others` is at most one tensor or number, with which `values` is promoted.
    """
    if values.dtype not in _NARROW or not running_on_ipu():
        return operation(values, *others)
    dtype = torch.result_type(values, *others) if others else values.dtype
    result = operation(values.int(), *others)
    return result if result.is_floating_point() else result.to(dtype)
