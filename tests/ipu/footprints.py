"""What the stand-in's model of memory says of a training step, at the sizes of real models.

Run as a module, it prints the IPU figures of docs/benchmarks.md.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from ipu.standin import session
from ipu.standin.tracing import Traced
from torch import Tensor

import popsparse_py as ps
from popsparse_py import patterns as P

from support import targets

TILES, KB, MIB = 1472, 2**10, 2**20


class Figures(NamedTuple):
    temporaries: float  # KB on the fullest tile, at the peak of any custom op
    kept: float  # KB a tile, from forward to backward, beyond the arguments and the result
    steps: int  # in the code of all custom ops


def of_training(
    fn: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    result_shape: Sequence[int],
    bound: int | None = None,
    **constants: Tensor,
) -> Figures:
    kept: dict[int, Tensor] = {}

    def address(x: Any) -> int:
        return x.value.untyped_storage().data_ptr()

    def watched(*arguments: Tensor, **keywords: Tensor) -> Tensor:
        def keep(x: Any) -> Tensor:
            kept[address(x)] = x.value
            return x.value

        with torch.autograd.graph.saved_tensors_hooks(keep, Traced):
            result = fn(*arguments, **keywords)
        for x in (*arguments, *keywords.values(), result):
            kept.pop(address(x), None)
        return result

    upstream = torch.zeros(tuple(result_shape), dtype=inputs[0].dtype)
    with ps.ipu.limit_temporary_memory(bound), session.building_only():
        targets.load("ipu").run(watched, inputs, upstream, **constants)
    ops = session.footprints()
    kept_bytes = sum(x.untyped_storage().nbytes() for x in kept.values())
    peak = max(op.temporaries for op in ops)
    return Figures(peak / KB, kept_bytes / TILES / KB, sum(op.steps for op in ops))


def attention(
    batch: int = 1, length: int = 4096, bound: int | None = None, **options: Any
) -> Figures:
    """8 heads of 64 in float16, with a window of 256 and a key mask."""
    x, key_mask = torch.zeros(batch, 8, length, 64).half(), torch.ones(batch, length).bool()

    def attend(*qkv: Tensor, **masks: Tensor) -> Tensor:
        return ps.attention(*qkv, P.sliding_window(256), **masks)

    return of_training(attend, [x, x, x], x.shape, bound, key_mask=key_mask, **options)


def linear(bound: int | None = None, rows: int = 8192) -> Figures:
    """4096 x 4096 in float16, with a random tenth of its blocks of 16."""
    ranks = torch.randperm(256**2, generator=torch.Generator().manual_seed(0))
    layout = ps.Layout.from_block_mask(ranks.view(256, 256) < 256**2 // 10, 16)
    x, weight = torch.zeros(rows, 4096).half(), torch.zeros(layout.num_blocks, 16, 16).half()

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        return x @ ps.BlockSparseTensor(weight, layout).mT

    return of_training(multiply, [x, weight], x.shape, bound)


def main() -> None:
    def row(work: str, bound: int | None, figures: Figures) -> None:
        limit = "default" if bound is None else f"{bound // MIB} MiB"
        temporaries, kept, steps = figures
        print(f"| {work} | {limit} | {temporaries:.0f} | {kept:.1f} | {steps} |")

    bounds = None, 64 * MIB, 16 * MIB
    row("Attention, batch 1", None, attention())
    for length in (4096, 16384):
        for bound in bounds:
            row(f"Attention, batch 3, length {length}", bound, attention(3, length, bound))
    bias = torch.zeros(1)
    row("With a `bias`, batch 1", None, attention(bias=bias))
    for length in (4096, 16384):
        figures = attention(3, length, 16 * MIB, bias=bias)
        row(f"With a `bias`, batch 3, length {length}", 16 * MIB, figures)
    for bound in bounds:
        row("Linear", bound, linear(bound))


if __name__ == "__main__":
    main()
