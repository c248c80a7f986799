"""`BlockSparseLinear` against `nn.Linear`: 4096 x 4096, a tenth kept, 512 rows, with a bias."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ... import BlockSparseTensor
from ..._internal import checks
from ...nn import BlockSparseLinear
from ..timing import Case, Contest, Peer, Run
from ..workloads import kept_elements, random_layout


def _layers(
    inputs: int, outputs: int, block: checks.Block, density: float
) -> tuple[BlockSparseLinear, nn.Linear]:
    sparse = BlockSparseLinear(inputs, outputs, random_layout((outputs, inputs), block, density))
    return sparse, sparse.to_dense()


def _forward(
    block: checks.Block = 32,
    density: float = 0.1,
    rows: int = 512,
    inputs: int = 4096,
    outputs: int = 4096,
) -> Contest:
    sparse, dense = _layers(inputs, outputs, block, density)
    x = torch.randn(rows, inputs)
    return Contest(
        partial(sparse.requires_grad_(False), x),
        [Peer("nn.Linear", partial(dense.requires_grad_(False), x))],
        flops=2 * rows * kept_elements(sparse.layout),
    )


def _training() -> Contest:
    sparse, dense = _layers(4096, 4096, 32, 0.1)
    x, upstream = torch.randn(512, 4096, requires_grad=True), torch.randn(512, 4096)

    def step(layer: nn.Module) -> Run:
        def run() -> tuple[Tensor, ...]:
            out = layer(x)
            return (out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream))

        return run

    def stored_gradient(result: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        out, of_input, of_weight, of_bias = result
        if of_weight.dim() == 2:
            of_weight = BlockSparseTensor.from_dense(of_weight, sparse.layout).values
        return out, of_input, of_weight, of_bias

    return Contest(
        step(sparse),
        [Peer("nn.Linear", step(dense))],
        flops=6 * len(x) * kept_elements(sparse.layout),
        comparable=stored_gradient,
    )


def _tiny() -> Contest:
    sparse, dense = (layer.requires_grad_(False) for layer in _layers(16, 16, 16, 1))
    x = torch.randn(16, 16)
    plain = partial(functional.linear, x, dense.weight, dense.bias)
    return Contest(
        partial(sparse, x), [Peer("F.linear", plain), Peer("nn.Linear", partial(dense, x))]
    )


CASES = [
    *(Case(f"block {block}", partial(_forward, block)) for block in (64, 32, 16, 8, 4, (1, 4))),
    Case("block 32, 50% kept", partial(_forward, density=0.5)),
    Case("block 32, 100% kept", partial(_forward, density=1)),
    Case("block 32, forward and backward", _training),
    Case("block 32, 1 row", partial(_forward, rows=1)),
    Case("768 to 3072, block 32, 1 row", partial(_forward, rows=1, inputs=768, outputs=3072)),
    Case("768 to 3072, block 32, 512 rows", partial(_forward, inputs=768, outputs=3072)),
    Case("tiny inputs", _tiny),
]
