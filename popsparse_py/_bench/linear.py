"""`BlockSparseLinear` against dense layers, in each precision."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import BlockSparseTensor, quantize
from .._utils import checks
from ..nn import BlockSparseLinear
from . import baselines, memory
from .baselines import PRECISIONS
from .runner import Baseline, Benchmark, Case
from .timing import Run
from .workloads import kept_elements, random_layout

# Of the largest output. Ours errs by about 1%, and a dense layer with one scale for the whole
# input, and only 7 bits on one side, by 2 to 4%.
_INT8_TOLERANCE = 6e-2


def _in_precision(layer: nn.Module, precision: str) -> nn.Module:
    if precision == "float32":
        return layer
    model = nn.Sequential(copy.deepcopy(layer))
    if precision == "int8":
        quantize(model)
        return model[0]
    return model[0].bfloat16()


def _step(layer: nn.Module, x: Tensor, grad_output: Tensor) -> Run:
    x = x.detach().requires_grad_()

    def run() -> tuple[Tensor, ...]:
        out = layer(x)
        return (out, *torch.autograd.grad(out, [x, *layer.parameters()], grad_output))

    return run


def linear(
    block: checks.Block = 32,
    density: float = 0.1,
    rows: int = 512,
    inputs: int = 4096,
    outputs: int = 4096,
    precision: str = "float32",
    backward: bool = False,
    default: str = "nn.Linear",
) -> Benchmark:
    """Beside the fastest dense layer: `nn.Linear` (named `default`), or else our float32 layer."""
    layout = random_layout((outputs, inputs), block, density)
    sparse = BlockSparseLinear(inputs, outputs, layout).requires_grad_(backward)
    plain = sparse.to_dense()
    x, grad_output = torch.randn(rows, inputs), torch.randn(rows, outputs) if backward else None

    def timed(layer: nn.Module, dtype: torch.dtype = torch.float32) -> Run:
        if grad_output is None:
            return partial(layer, x.to(dtype))
        return _step(layer, x.to(dtype), grad_output.to(dtype))

    def stored_gradient(result: Any) -> Any:
        if not backward:
            return result
        out, of_input, of_weight, of_bias = result
        if of_weight.dim() == 2:
            of_weight = BlockSparseTensor.from_dense(of_weight, layout).values
        return out, of_input, of_weight, of_bias

    ours, is_float32 = _in_precision(sparse, precision), precision == "float32"
    name, second = (default, plain) if is_float32 else ("our float32", sparse)
    return Benchmark(
        timed(ours, torch.bfloat16 if precision == "bfloat16" else torch.float32),
        [Baseline(name, timed(second), True, is_float32, memory.weight_bytes(second))],
        flops=(6 if backward else 2) * rows * kept_elements(layout),
        comparable=stored_gradient,
        dense=baselines.linear(
            plain.weight.detach(), plain.bias.detach(), x, precision, grad_output
        ),
        weight_bytes=memory.weight_bytes(ours),
        tolerance=_INT8_TOLERANCE if precision == "int8" else None,
    )


_bfloat16, _int8 = partial(linear, precision="bfloat16"), partial(linear, precision="int8")


def _tiny() -> Benchmark:
    sparse = BlockSparseLinear(16, 16, random_layout((16, 16), 16, 1)).requires_grad_(False)
    dense, x = sparse.to_dense(), torch.randn(16, 16)
    plain = partial(functional.linear, x, dense.weight, dense.bias)
    return Benchmark(
        partial(sparse, x), [Baseline("F.linear", plain), Baseline("nn.Linear", partial(dense, x))]
    )


# 4096 x 4096, a tenth kept, 512 rows, with a bias, unless the name says otherwise.
LINEAR = [
    *(Case(f"block {block}", partial(linear, block)) for block in (64, 32, 16, 8, 4, (1, 4))),
    Case("block 32, 50% kept", partial(linear, density=0.5)),
    Case("block 32, 100% kept", partial(linear, density=1)),
    Case("block 32, forward and backward", partial(linear, backward=True)),
    Case("block 32, 1 row", partial(linear, rows=1)),
    Case("768 to 3072, block 32, 1 row", partial(linear, rows=1, inputs=768, outputs=3072)),
    Case("768 to 3072, block 32, 512 rows", partial(linear, inputs=768, outputs=3072)),
    *(
        Case(f"bfloat16, block {block}{suffix}", partial(_bfloat16, block, backward=backward))
        for suffix, backward in [("", False), (", forward and backward", True)]
        for block in (32, 16)
    ),
    *(Case(f"int8, block {block}", partial(_int8, block)) for block in (32, 16, 4)),
    Case("int8, block 16, 1 row", partial(_int8, 16, rows=1)),
    Case("int8, block 16, 16 rows", partial(_int8, 16, rows=16)),
    Case("tiny inputs", _tiny),
]


# For the chart in docs/benchmarks.md.
DENSITY = [
    Case(
        f"block {block}, {percent}% kept" + ("" if precision == "float32" else f", {precision}"),
        partial(linear, block, percent / 100, precision=precision, default="dense"),
        rounds=5,
    )
    for precision in PRECISIONS
    for block in ((1, 4, 32) if precision == "float32" else (4, 32))
    for percent in (1, 2, 5, 10, 20, 50, 100)
]


# The sizes of BERT's and GPT-2's layers, at densities that they tolerate.
MODELS = [
    Case(
        f"{precision}, {inputs} to {outputs}, {rows} rows, block {block}, {percent}% kept",
        partial(linear, block, percent / 100, rows, inputs, outputs, precision),
    )
    for precision in PRECISIONS
    for inputs, outputs in [(768, 3072), (3072, 768), (768, 768)]
    for rows in (128, 1024)
    for block in (16, (32, 4))
    for percent in (15, 25)
]
