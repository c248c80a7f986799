"""Everything that differs between the supported torch versions, 2.0 and later."""

from __future__ import annotations

from typing import Callable, ContextManager

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """The dtype that autocast asks for on this kind of device, if it is on."""
    if TORCH_VERSION >= (2, 4):
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            return torch.get_autocast_dtype(device_type)
    elif device_type == "cpu" and torch.is_autocast_cpu_enabled():
        return torch.get_autocast_cpu_dtype()
    elif device_type == "cuda" and torch.is_autocast_enabled():
        return torch.get_autocast_gpu_dtype()
    return None


def ordinary_tensors() -> ContextManager[None]:
    """For tensors that are cached: one made in inference mode could never meet autograd."""
    return torch.inference_mode(False)
