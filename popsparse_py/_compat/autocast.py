"""Autocast: products and attention run in the low precision, as torch's own do."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager

import torch
from torch import Tensor

from .tracing import assume_constant_result
from .versions import TORCH_VERSION

_CASTABLE = (torch.float32, torch.float16, torch.bfloat16)

is_on_anywhere: Callable[[], bool] = torch._C._is_any_autocast_enabled


def cast(*operands: Tensor) -> list[Tensor]:
    """Casts the operands to autocast's dtype, if autocast is enabled on their device."""
    dtype = _dtype(operands[-1].device.type)
    return [x.to(dtype) if dtype is not None and x.dtype in _CASTABLE else x for x in operands]


def off(like: Tensor) -> ContextManager[Any]:
    """Disables autocast on the device of `like`, for code that chooses its own precision."""
    if is_on_anywhere() and _dtype(like.device.type) is not None:
        return torch.autocast(like.device.type, enabled=False)
    return contextlib.nullcontext()


@assume_constant_result  # since older versions of Dynamo cannot trace it
def _is_available(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def _dtype(device_type: str) -> torch.dtype | None:
    if TORCH_VERSION >= (2, 4):
        if _is_available(device_type) and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    elif device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    elif device_type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None
