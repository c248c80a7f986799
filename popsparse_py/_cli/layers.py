"""The contests of `BlockSparseLinear` with the dense layers, in each precision."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import BlockSparseTensor, quantize
from .._utils import checks
from ..nn import BlockSparseLinear
from . import dense, memory
from .clock import Run
from .timing import Contest, Peer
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


def _step(layer: nn.Module, x: Tensor, upstream: Tensor) -> Run:
    x = x.detach().requires_grad_()

    def run() -> tuple[Tensor, ...]:
        out = layer(x)
        return (out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream))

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
) -> Contest:
    """The second peer is `nn.Linear`, named `default`, in float32, and otherwise our float32."""
    layout = random_layout((outputs, inputs), block, density)
    sparse = BlockSparseLinear(inputs, outputs, layout).requires_grad_(backward)
    plain = sparse.to_dense()
    x, upstream = torch.randn(rows, inputs), torch.randn(rows, outputs) if backward else None

    def timed(layer: nn.Module, dtype: torch.dtype = torch.float32) -> Run:
        if upstream is None:
            return partial(layer, x.to(dtype))
        return _step(layer, x.to(dtype), upstream.to(dtype))

    def stored_gradient(result: Any) -> Any:
        if not backward:
            return result
        out, of_input, of_weight, of_bias = result
        if of_weight.dim() == 2:
            of_weight = BlockSparseTensor.from_dense(of_weight, layout).values
        return out, of_input, of_weight, of_bias

    ours, is_float32 = _in_precision(sparse, precision), precision == "float32"
    name, second = (default, plain) if is_float32 else ("our float32", sparse)
    return Contest(
        timed(ours, torch.bfloat16 if precision == "bfloat16" else torch.float32),
        [Peer(name, timed(second), True, is_float32, memory.weight_bytes(second))],
        flops=(6 if backward else 2) * rows * kept_elements(layout),
        comparable=stored_gradient,
        dense=dense.linear(plain.weight.detach(), plain.bias.detach(), x, precision, upstream),
        weight_bytes=memory.weight_bytes(ours),
        tolerance=_INT8_TOLERANCE if precision == "int8" else None,
    )
