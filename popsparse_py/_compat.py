"""Everything that differs between the supported torch versions, 2.0 and later."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled

HAS_CUSTOM_OPS = TORCH_VERSION >= (2, 4)

# True only in code that torch.compile is tracing.
is_compiling: Callable[[], bool] = (
    torch.compiler.is_dynamo_compiling if TORCH_VERSION >= (2, 3) else torch._utils.is_compiling
)


_RECORDING_MODES = ("FakeTensorMode", "ProxyTorchDispatchMode")


def under_transform() -> bool:
    """Forward mode or `torch.func`. The compiler can trace this question."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def needs_torch_ops() -> bool:
    """Whether a transform or a tracer is following torch's ops, and would miss a native kernel."""
    return not is_compiling() and (
        under_transform()
        or torch._C._is_tracing()
        or (
            torch._C._len_torch_dispatch_stack() > 0
            and any(
                type(m).__name__ in _RECORDING_MODES for m in _get_current_dispatch_mode_stack()
            )
        )
    )


def outside_cuda_graphs() -> dict[str, Any]:
    """Options of `custom_op` for an operator whose Python has to run on every call."""
    return {"tags": (torch.Tag.cudagraph_unsafe,)} if TORCH_VERSION >= (2, 8) else {}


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


@contextlib.contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """An operator's body runs below autograd, which `enable_grad` alone does not undo."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
