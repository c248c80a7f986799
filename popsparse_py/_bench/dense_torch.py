"""Dense layers in torch, including the fastest ones, which only Inductor normally calls.

Each takes a layer and an input, packs what it can, and returns the call to time. It raises
`AttributeError` or `RuntimeError` if this torch or this processor lacks the op.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .timing import Run


def default(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return partial(functional.linear, x, weight, bias)


def dynamic(engine: str, weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """The op that `quantize_dynamic` uses on this engine, without the module's overhead."""
    backend, operators = torch.backends.quantized, torch.ops.quantized
    before = backend.engine
    backend.engine = engine
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # quantized tensors are deprecated
            scale = float(weight.abs().max()) / 127
            quantized = torch.quantize_per_tensor(weight, scale, 0, torch.qint8)
            packed = operators.linear_prepack(quantized, bias)
    finally:
        backend.engine = before
    reduce_range = engine != "qnnpack"  # qnnpack does not saturate
    return partial(operators.linear_dynamic.default, x, packed, reduce_range)


def _input_scale(x: Tensor) -> float:
    low, high = torch.aminmax(x)
    return max(-float(low), float(high)) / 127


def onednn_qlinear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    values, weight_scale = quantize_reduced_range(weight)
    packed = torch.ops.onednn.qlinear_prepack(values, list(x.shape))
    layer = packed, torch.tensor([weight_scale]), torch.zeros(1, dtype=torch.long), bias
    qlinear = torch.ops.onednn.qlinear_pointwise.default

    def run() -> Tensor:
        scale = _input_scale(x)
        unsigned = torch.add(torch.tensor(128.5), x, alpha=1 / scale).to(torch.uint8)
        return qlinear(unsigned, scale, 128, *layer, 1.0, 0, torch.float32, "none", [], "")

    return run


def int_mm(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    values, weight_scale = quantize_reduced_range(weight)
    offset = torch.zeros(len(weight)) if bias is None else bias

    def run() -> Tensor:
        scale = _input_scale(x)
        sums = torch._int_mm((x * (1 / scale)).round_().to(torch.int8), values.T)
        return torch.add(offset, sums, alpha=scale * weight_scale)

    return run


def training(
    weight: Tensor,
    bias: Tensor | None,
    x: Tensor,
    grad_output: Tensor,
    forward: Callable[..., Tensor] = functional.linear,
) -> Run:
    """Returns the output, then the gradients of the input, weight and bias."""
    leaves = [y.detach().requires_grad_() for y in (x, weight, bias) if y is not None]
    grad_output = grad_output.contiguous()

    def run() -> tuple[Tensor, ...]:
        out = forward(*leaves)
        return (out, *torch.autograd.grad(out, leaves, grad_output))

    return run


def onednn_training(weight: Tensor, bias: Tensor | None, x: Tensor, grad_output: Tensor) -> Run:
    """An input in oneDNN's layout sends both passes there. Only plain weights get a gradient."""

    def forward(x: Tensor, *parameters: Tensor) -> Tensor:
        return functional.linear(x.to_mkldnn(), *parameters).to_dense()

    return training(weight, bias, x, grad_output, forward)


def onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """Without packing, for a weight that changes."""
    return partial(torch.ops.mkldnn._linear_pointwise.default, x, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    if hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return onednn(torch.ops.mkldnn._reorder_linear_weight(weight, len(x)), bias, x)
    layer = weight.to_mkldnn(), bias if bias is None else bias.to_mkldnn()  # all that 2.0 offers
    return lambda: torch.nn.functional.linear(x.to_mkldnn(), *layer).to_dense()


def mkl_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkl._mkl_linear.default, x, packed, weight, bias, len(x))


def quantize_reduced_range(weight: Tensor) -> tuple[Tensor, float]:
    """int8 values and their scale, as `reduce_range` makes them.

    Without VNNI, x86 adds pairs of products in 16 bits, which would saturate with all 8 bits on
    both sides. The narrower range costs no time.
    """
    scale = float(weight.abs().max()) / 63
    return (weight / scale).round_().to(torch.int8), scale
