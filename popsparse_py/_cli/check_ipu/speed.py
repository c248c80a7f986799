"""Times forward passes on hardware, in float16.

The operands are parameters and only maxima leave the device, so that transfers take little time.
"""

from __future__ import annotations

import statistics
import time
from typing import Callable, NamedTuple

import torch
from torch import Tensor, nn

from ... import Layout, attention
from ... import patterns as P
from ...nn import BlockSparseLinear
from . import cases, device

_ITERATIONS, _ROUNDS = 100, 7


class Timing(NamedTuple):
    compilation: device.Compilation
    errors: dict[str, float]
    tolerance: float
    seconds: float


class _Attention(nn.Module):
    """Four heads of 64, with a causal window of 256."""

    def __init__(self, length: int, sparse: bool) -> None:
        super().__init__()
        self.q, self.k, self.v = (nn.Parameter(torch.randn(1, 4, length, 64)) for _ in range(3))
        self.layout = Layout.from_pattern(P.sliding_window(256), (length, length), 64)
        self.bias: Tensor | None
        self.register_buffer("bias", None if sparse else ~self.layout.to_dense_mask() * -1e4)

    def forward(self, zero: Tensor) -> Tensor:
        q = self.q + zero
        if self.bias is None:
            return attention(q, self.k, self.v, self.layout).amax(dim=2)
        scores = (q / 8) @ self.k.transpose(2, 3) + self.bias
        return (scores.softmax(-1) @ self.v).amax(dim=2)


class _Linear(nn.Module):
    def __init__(self, length: int, sparse: bool) -> None:
        super().__init__()
        layout = cases.feed_forward_layout()
        layer = BlockSparseLinear(768, 3072, layout)
        self.layer = layer if sparse else layer.to_dense()
        self.tokens = nn.Parameter(torch.randn(1, length, 768))

    def forward(self, zero: Tensor) -> Tensor:
        return self.layer(self.tokens + zero).amax(dim=1)


WORKLOADS: dict[str, Callable[[int, bool], nn.Module]] = {
    "window-speed": _Attention,
    "linear-speed": _Linear,
}


def measure(on: device.Device, name: str, length: int, sparse: bool) -> Timing:
    torch.manual_seed(0)
    model = WORKLOADS[name](length, sparse).half().float()
    with torch.no_grad():
        expected = model(torch.zeros(1))
    zeros = torch.zeros(_ITERATIONS, dtype=torch.float16)
    executor, compilation = device.compiled(on, model.half(), [zeros], iterations=_ITERATIONS)
    errors = {"the output": device.relative_error(executor(zeros)[:1], expected)}
    times = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        executor(zeros)
        times.append((time.perf_counter() - start) / _ITERATIONS)
    executor.destroy()
    return Timing(compilation, errors, device.TOLERANCES[torch.float16], statistics.median(times))
