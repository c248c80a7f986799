"""Time the forward pass of sliding-window attention on an IPU, against masked dense attention.

The operands are parameters and only a sample of the result leaves the device, so that the host's
transfers stay out of the times.
"""

from __future__ import annotations

import argparse
import statistics
import time

import poptorch
import torch
from torch import Tensor, nn

import popsparse_py as ps
from popsparse_py import patterns as P

DEPTH = 64


class Attention(nn.Module):
    def __init__(self, qkv: Tensor, layout: ps.Layout, sparse: bool) -> None:
        super().__init__()
        self.qkv, self.layout = nn.Parameter(qkv.clone()), layout
        self.register_buffer("hidden", None if sparse else ~layout.to_dense_mask())

    def forward(self, zero: Tensor) -> Tensor:
        q, k, v = self.qkv[0] + zero, self.qkv[1], self.qkv[2]
        if self.hidden is None:
            out = ps.attention(q, k, v, self.layout)
        else:
            scores = (q * DEPTH**-0.5) @ k.transpose(2, 3)
            out = scores.masked_fill(self.hidden, -1e4).softmax(-1) @ v
        return out.amax(dim=2)


def measure(model: nn.Module, arguments: argparse.Namespace) -> tuple[Tensor, float]:
    """The result, and the median seconds for one pass."""
    iterations = 1 if arguments.ipu_model else 100
    options = poptorch.Options().useIpuModel(arguments.ipu_model).deviceIterations(iterations)
    compiled = poptorch.inferenceModel(model.eval(), options)
    zeros = torch.zeros(iterations, 1, 1, 1, dtype=torch.float16)
    result = compiled(zeros)[:1].float()  # compiles
    times = []
    for _ in range(arguments.rounds):
        start = time.perf_counter()
        compiled(zeros)
        times.append((time.perf_counter() - start) / iterations)
    compiled.destroy()
    return result, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ipu-model", action="store_true", help="a trial run: times mean nothing")
    parser.add_argument("--lengths", type=int, nargs="+", default=[1024, 2048, 4096])
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--block", type=int, default=64)
    parser.add_argument("--max-temporary-bytes", type=int)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()

    for length in arguments.lengths:
        torch.manual_seed(0)
        qkv = torch.randn(3, 1, arguments.heads, length, DEPTH).half()
        pattern = P.sliding_window(arguments.window)
        layout = ps.Layout.from_pattern(pattern, (length, length), arguments.block)
        expected = ps.attention(*qkv.float(), layout).amax(dim=2)
        for name in ("dense", "sparse"):
            try:
                with ps.ipu.limit_temporary_memory(arguments.max_temporary_bytes):
                    result, seconds = measure(Attention(qkv, layout, name == "sparse"), arguments)
            except poptorch.Error as error:  # usually, it does not fit in tile memory
                print(f"length {length:6}  {name:6}  failed: {str(error).splitlines()[0]}")
                continue
            torch.testing.assert_close(result, expected, rtol=0, atol=2e-2)
            print(f"length {length:6}  {name:6}  {seconds * 1e3:8.3f} ms")


if __name__ == "__main__":
    main()
