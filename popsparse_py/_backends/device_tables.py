"""Host-to-device copies that need no host sync, and are safe under CUDA graph capture."""

from __future__ import annotations

import torch
from torch import Tensor

from .._compat import tracing

# A CUDA graph holds raw addresses, and torch does not report its end, so its tables are kept.
_read_by_graphs: set[CachedTable] = set()


def is_eager_on_device(like: Tensor) -> bool:
    """Whether `like` is on an accelerator and untraced. A trace's copies must not be cached."""
    return not (
        like.is_cpu
        or tracing.is_compiling()
        or type(like) not in (Tensor, torch.nn.Parameter)
        or tracing.is_recorded()
        or tracing.running_on_ipu()
    )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def copy(host: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy, for the current stream. `host` may change as soon as this returns."""
    if is_capturing(device):  # the copy would be recorded, and not made
        raise RuntimeError(
            "a table cannot be copied to the device while a CUDA graph is being captured: make the "
            "same call once just before the capture, with its backward pass if that is captured "
            "too, and pass a pattern that calls a function as a Layout"
        )
    is_cuda = device.type == "cuda"
    with tracing.disable_tracing_modes():
        staged = torch.empty(host.shape, dtype=host.dtype, device="cpu", pin_memory=is_cuda)
        return staged.copy_(host).to(device, non_blocking=is_cuda)


def moved(tensor: Tensor, like: Tensor) -> Tensor:
    """A caller's tensor, which must not require grad, on the device of `like`."""
    if tensor.is_cpu and is_eager_on_device(like) and not tracing.under_transform():
        return copy(tensor, like.device)
    return tensor.to(like.device)


class CachedTable:
    """A device copy that later calls reuse, on any stream."""

    def __init__(self, host: Tensor, device: torch.device) -> None:
        self._tensor, self._device = copy(host, device), device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._copied = None if stream is None else stream.record_event()
        self._streams = {stream}

    def read(self) -> Tensor:
        """The copy, safe on the current stream. Ask for it anew in each call."""
        if is_capturing(self._device):
            # A capture starts after a synchronisation, and may not wait for earlier work.
            _read_by_graphs.add(self)
        elif self._copied is not None:
            stream = torch.cuda.current_stream(self._device)
            if stream not in self._streams:
                stream.wait_event(self._copied)
                self._tensor.record_stream(stream)
                self._streams.add(stream)
        return self._tensor
