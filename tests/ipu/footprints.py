"""What the stand-in's model of the tiles says of a training step, at the sizes of real models.

Run as a module, it prints the IPU figures of docs/benchmarks.md.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from ipu.standin import session, tracing
from ipu.standin.tracing import Traced
from torch import Tensor
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import patterns as P

from support import targets

TILES, KB, MIB = 1472, 2**10, 2**20
TILE_KB = 624

# The assumptions of `encoder_stage`, for each tile.
PIECE_BYTES = 8  # an instruction to send it, and one to receive it
STEP_BYTES = 512  # control code and vertex state
PRODUCT_BYTES = 4 * KB  # beyond that, for a product's own exchanges and reductions
STANDARD_OPS_KB = 128  # codelets, stacks, and the code and temporaries of PopART's own ops
PARAMETER_BYTES = 16  # it and its gradient in float16; a copy and Adam's two moments in float32
STASHED_INPUTS = 7  # those of the first of four pipeline stages, which recomputes the rest


class Figures(NamedTuple):
    temporaries: float  # KB on the fullest tile, at the peak of any custom op
    kept: float  # KB a tile, from forward to backward, beyond the arguments and the result
    steps: int  # in the code of all custom ops
    pieces: int  # the sum of each custom op's busiest tile
    forward_pieces: int  # of those, in forward ops
    products: int  # the grouped products that the custom ops build
    constants: int  # bytes in all, of the custom ops and of the trace


def of_training(
    fn: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    result_shape: Sequence[int],
    bound: int | None = None,
    **constants: Tensor,
) -> Figures:
    kept: dict[int, Tensor] = {}
    folded: list[Tensor] = []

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
        folded.extend(x.value for x in tracing.current.constants())
        return result

    upstream = torch.zeros(tuple(result_shape), dtype=inputs[0].dtype)
    with ps.ipu.limit_temporary_memory(bound), session.building_only():
        targets.load("ipu").run(watched, inputs, upstream, **constants)
    ops, counters = session.footprints(), session.counters()
    return Figures(
        max((op.temporaries for op in ops), default=0) / KB,
        sum(x.untyped_storage().nbytes() for x in kept.values()) / TILES / KB,
        sum(op.steps for op in ops),
        sum(op.pieces for op in ops),
        sum(op.pieces for op in ops if "Grad" not in op.op),
        counters["matMulGrouped"],
        counters["constant bytes"] + sum(x.numel() * min(x.element_size(), 4) for x in folded),
    )


def attention(
    batch: int = 1, length: int = 4096, bound: int | None = None, **options: Any
) -> Figures:
    """8 heads of 64 in float16, with a window of 256 and a key mask."""
    x, key_mask = torch.zeros(batch, 8, length, 64).half(), torch.ones(batch, length).bool()

    def attend(*qkv: Tensor, **masks: Tensor) -> Tensor:
        return ps.attention(*qkv, P.sliding_window(256), **masks)

    return of_training(attend, [x, x, x], x.shape, bound, key_mask=key_mask, **options)


def top_k(length: int = 1024, pattern: P.Pattern | None = None, **masks: Tensor) -> Figures:
    """8 heads of 64 in float16, causal by default."""
    x, mask = torch.zeros(1, 8, length, 64).half(), P.causal() if pattern is None else pattern

    def attend(*qkv: Tensor, **masks: Tensor) -> Tensor:
        return ps.attention(*qkv, mask, select=ps.TopK(256), **masks)

    return of_training(attend, [x, x, x], x.shape, **masks)


def random_layout(
    shape: Sequence[int], density: float, block: int = 16, seed: int = 0
) -> ps.Layout:
    rows, cols = (side // block for side in shape)
    ranks = torch.randperm(rows * cols, generator=torch.Generator().manual_seed(seed))
    return ps.Layout.from_block_mask(ranks.view(rows, cols) < int(rows * cols * density), block)


def linear(bound: int | None = None, rows: int = 8192, layout: ps.Layout | None = None) -> Figures:
    """In float16. By default 4096 x 4096, with a random tenth of its blocks of 16."""
    own = random_layout((4096, 4096), 0.1) if layout is None else layout
    x, weight = torch.zeros(rows, own.shape[1]).half(), torch.zeros(own.num_blocks, *own.block)

    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        return x @ ps.BlockSparseTensor(weight, own).mT

    return of_training(multiply, [x, weight.half()], (rows, own.shape[0]), bound)


def encoder_stage(layers: int = 4, batch: int = 2, length: int = 128) -> dict[str, float]:
    """KB a tile for layers of BERT-base in float16, with 15% of the feed-forward blocks of 16."""
    width, heads, shapes = 768, 12, [(3072, 768), (768, 3072)]
    layouts = [random_layout(shapes[n % 2], 0.15, seed=n) for n in range(2 * layers)]
    blocks = [torch.zeros(x.num_blocks, *x.block).half() for x in layouts]
    projections = [torch.zeros(width, width).half()] * (4 * layers)
    x = torch.zeros(batch, length, width).half()

    def add_and_norm(x: Tensor, update: Tensor) -> Tensor:
        return functional.layer_norm(x + functional.dropout(update, 0.1), [width])

    def encode(x: Tensor, *weights: Tensor, key_mask: Tensor) -> Tensor:
        sparse = (ps.BlockSparseTensor(*pair).mT for pair in zip(weights, layouts))
        dense = iter(weights[len(layouts) :])
        for _ in range(layers):
            qkv = [(x @ next(dense)).unflatten(2, (heads, -1)).transpose(1, 2) for _ in range(3)]
            mixed = ps.attention(*qkv, P.full(), key_mask=key_mask, dropout_p=0.1)
            x = add_and_norm(x, mixed.transpose(1, 2).flatten(2) @ next(dense))
            x = add_and_norm(x, functional.gelu(x @ next(sparse)) @ next(sparse))
        return x

    key_mask = torch.ones(batch, length).bool()
    found = of_training(encode, [x, *blocks, *projections], x.shape, key_mask=key_mask)
    biases_and_norms = layers * (9 * width + 3072)
    parameters = sum(x.numel() for x in blocks + projections) + biases_and_norms
    code = found.pieces * PIECE_BYTES + found.steps * STEP_BYTES + found.products * PRODUCT_BYTES
    return {
        "Code of the custom ops": code / KB,
        "Allowance for standard ops": STANDARD_OPS_KB,
        "Weights and optimizer state": parameters * PARAMETER_BYTES / TILES / KB,
        "Activations": found.kept + STASHED_INPUTS * x.numel() * x.element_size() / TILES / KB,
        "Temporaries": found.temporaries,
    }


def main() -> None:
    def row(work: str, bound: int | None, found: Figures) -> None:
        limit = "default" if bound is None else f"{bound // MIB} MiB"
        print(
            f"| {work} | {limit} | {found.temporaries:.0f} | {found.kept:.1f} | {found.steps} | "
            f"{found.forward_pieces:,} | {found.pieces:,} |"
        )

    bounds, bias = (None, 16 * MIB), torch.zeros(1)
    for length in (4096, 16384):
        for bound in bounds:
            row(f"Attention, length {length}", bound, attention(3, length, bound))
    for length in (4096, 16384):
        row(f"With `bias`, length {length}", 16 * MIB, attention(3, length, 16 * MIB, bias=bias))
    row("`TopK(256)`, batch 1, length 1024", None, top_k())
    for bound in bounds:
        row("Linear", bound, linear(bound))
    parts = encoder_stage()
    print()
    for name, kilobytes in {**parts, f"In all, of {TILE_KB}": sum(parts.values())}.items():
        print(f"| {name} | {kilobytes:.0f} |")


if __name__ == "__main__":
    main()
