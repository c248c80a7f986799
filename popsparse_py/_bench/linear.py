"""`BlockSparseLinear` against dense layers, in each precision."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from .. import BlockSparseTensor, quantize
from .._utils import checks
from ..nn import BlockSparseLinear
from . import baselines
from .baselines import PRECISIONS
from .runner import Baseline, Benchmark, Rows
from .timing import Run
from .workloads import bind, kept_elements, random_layout

# Of the largest output. Ours errs by about 1%, and a dense layer with one scale for the whole
# input, and only 7 bits on one side, by 2 to 4%.
_INT8_TOLERANCE = 6e-2


def _weight_bytes(module: nn.Module) -> int:
    """The size of its state, which for a sparse layer includes the layout."""
    return sum(x.numel() * x.element_size() for x in module.state_dict().values())


def _in_precision(layer: nn.Module, precision: str) -> nn.Module:
    model = nn.Sequential(copy.deepcopy(layer))
    if precision == "int8":
        quantize(model)
    return model[0] if precision == "int8" else model[0].bfloat16()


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
        grad = None if grad_output is None else grad_output.to(dtype)
        return bind(layer, [x.to(dtype)], grad, layer.parameters())

    def stored_gradient(result: Any) -> Any:
        if not backward:
            return result
        out, of_input, of_weight, of_bias = result
        if of_weight.dim() == 2:
            of_weight = BlockSparseTensor.from_dense(of_weight, layout).values
        return out, of_input, of_weight, of_bias

    is_float32 = precision == "float32"
    ours = sparse if is_float32 else _in_precision(sparse, precision)
    name, second = (default, plain) if is_float32 else ("our float32", sparse)
    return Benchmark(
        timed(ours, torch.bfloat16 if precision == "bfloat16" else torch.float32),
        [Baseline(name, timed(second), True, is_float32, _weight_bytes(second))],
        flops=(6 if backward else 2) * rows * kept_elements(layout),
        comparable=stored_gradient,
        dense=baselines.linear(
            plain.weight.detach(), plain.bias.detach(), x, precision, grad_output
        ),
        weight_bytes=_weight_bytes(ours),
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
LINEAR: Rows = {
    **{f"block {block}": partial(linear, block) for block in (64, 32, 16, 8, 4, (1, 4))},
    "block 32, 50% kept": partial(linear, density=0.5),
    "block 32, 100% kept": partial(linear, density=1),
    "block 32, forward and backward": partial(linear, backward=True),
    "block 32, 1 row": partial(linear, rows=1),
    "768 to 3072, block 32, 1 row": partial(linear, rows=1, inputs=768, outputs=3072),
    "768 to 3072, block 32, 512 rows": partial(linear, inputs=768, outputs=3072),
    **{f"bfloat16, block {block}": partial(_bfloat16, block) for block in (32, 16)},
    "bfloat16, block 32, forward and backward": partial(_bfloat16, 32, backward=True),
    "bfloat16, block 16, forward and backward": partial(_bfloat16, 16, backward=True),
    **{f"int8, block {block}": partial(_int8, block) for block in (32, 16, 4)},
    "int8, block 16, 1 row": partial(_int8, 16, rows=1),
    "int8, block 16, 16 rows": partial(_int8, 16, rows=16),
    "tiny inputs": _tiny,
}

# For the chart in docs/benchmarks.md.
DENSITY: Rows = {
    f"block {block}, {percent}% kept" + ("" if precision == "float32" else f", {precision}"): (
        partial(linear, block, percent / 100, precision=precision, default="dense")
    )
    for precision in PRECISIONS
    for block in ((1, 4, 32) if precision == "float32" else (4, 32))
    for percent in (1, 2, 5, 10, 20, 50, 100)
}

# The sizes of BERT's and GPT-2's layers, at densities that they tolerate.
MODELS: Rows = {
    f"{precision}, {inputs} to {outputs}, {rows} rows, block {block}, {percent}% kept": (
        partial(linear, block, percent / 100, rows, inputs, outputs, precision)
    )
    for precision in PRECISIONS
    for inputs, outputs in [(768, 3072), (3072, 768), (768, 768)]
    for rows in (128, 1024)
    for block in (16, (32, 4))
    for percent in (15, 25)
}
