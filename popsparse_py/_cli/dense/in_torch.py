"""Dense layers in torch. Each takes a layer and an input, and returns the call to time."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..._bench import dense_ops
from ..clock import Run
from .weights import in_7_bits


def default(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return partial(functional.linear, x, weight, bias)


def dynamic(engine: str, weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """What `quantize_dynamic` makes of a layer on that engine, less the module's overhead."""
    backend, operators = torch.backends.quantized, torch.ops.quantized
    before = backend.engine
    backend.engine = engine
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that quantised tensors are deprecated
            scale = float(weight.abs().max()) / 127
            quantised = torch.quantize_per_tensor(weight, scale, 0, torch.qint8)
            packed = operators.linear_prepack(quantised, bias)
    finally:
        backend.engine = before
    reduce_range = engine != "qnnpack"  # which does not saturate, and warns of the option
    return partial(operators.linear_dynamic.default, x, packed, reduce_range)


def _input_scale(x: Tensor) -> float:
    low, high = torch.aminmax(x)
    return max(-float(low), float(high)) / 127


def onednn_qlinear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    values, weight_scale = in_7_bits(weight)
    packed = torch.ops.onednn.qlinear_prepack(values, list(x.shape))
    layer = packed, torch.tensor([weight_scale]), torch.zeros(1, dtype=torch.long), bias
    qlinear = torch.ops.onednn.qlinear_pointwise.default

    def run() -> Tensor:
        scale = _input_scale(x)
        unsigned = torch.add(torch.tensor(128.5), x, alpha=1 / scale).to(torch.uint8)
        return qlinear(unsigned, scale, 128, *layer, 1.0, 0, torch.float32, "none", [], "")

    return run


def int_mm(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    values, weight_scale = in_7_bits(weight)
    offset = torch.zeros(len(weight)) if bias is None else bias

    def run() -> Tensor:
        scale = _input_scale(x)
        sums = dense_ops.int_mm((x * (1 / scale)).round_().to(torch.int8), values.T)
        return torch.add(offset, sums, alpha=scale * weight_scale)

    return run


def training(
    weight: Tensor,
    bias: Tensor | None,
    x: Tensor,
    upstream: Tensor,
    forward: Callable[..., Tensor] = functional.linear,
) -> Run:
    """The result, then the gradients of the input, weight and bias."""
    leaves = [y.detach().requires_grad_() for y in (x, weight, bias) if y is not None]
    upstream = upstream.contiguous()

    def run() -> tuple[Tensor, ...]:
        out = forward(*leaves)
        return (out, *torch.autograd.grad(out, leaves, upstream))

    return run


def onednn_training(weight: Tensor, bias: Tensor | None, x: Tensor, upstream: Tensor) -> Run:
    """An input in oneDNN's layout sends both passes there. Only plain weights get a gradient."""

    def forward(x: Tensor, *parameters: Tensor) -> Tensor:
        return functional.linear(x.to_mkldnn(), *parameters).to_dense()

    return training(weight, bias, x, upstream, forward)
