"""A linear layer in ONNX: one node of our domain, or else a dense product in standard operators.

For the latter the file holds only the stored blocks. A runtime expands them once, as it loads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..._backends.interface import INT8_LARGEST
from ..._backends.portable import blocks, rotation
from ..._compat import tracing
from ..._layout import int8_form, serialization
from ..._layout.index import BlockIndex
from ...layout import Layout
from .. import dispatch
from .onnx_target import has_library

DOMAIN = "popsparse_py"
FLOAT_OPERATOR, INT8_OPERATOR = "BlockSparseLinear", "QuantizedBlockSparseLinear"
_VERSION = 1  # of both (docs/onnx.md)
# Beyond both, a dense matrix would fill the memory, and be no faster than gathers.
_MOST_EXPANDED_ELEMENTS, _LEAST_EXPANDED_DENSITY = 2**28, 1 / 64
_ZERO_POINT = 128
_NARROWEST_PRODUCT = 16  # narrower ones waste most of a vector


def covers(layout: Layout, input: Any) -> bool:
    """If not, the layer takes its usual path, which also reports a bad input."""
    if not isinstance(input, Tensor) or not input.is_floating_point() or input.dim() == 0:
        return False
    outputs, inputs = layout.shape
    stored = layout.num_blocks * layout.block[0] * layout.block[1]
    expands = outputs * inputs <= max(_MOST_EXPANDED_ELEMENTS, stored / _LEAST_EXPANDED_DENSITY)
    return input.shape[-1] == inputs and outputs * inputs > 0 and (expands or has_library())


def linear(
    weight: Tensor, scale: Tensor | None, bias: Tensor | None, input: Tensor, layout: Layout
) -> Tensor:
    """An int8 layer if it has a `scale`, and otherwise a float one."""
    if tracing.is_compiling():
        return dispatch.call_outside_dynamo(linear, weight, scale, bias, input, layout)
    if scale is None and (input.dtype is torch.float64 or not has_library()):
        return functional.linear(input, _expanded(weight, layout._index), bias)
    multiply = _custom_node if has_library() else _integer_product
    bias = None if bias is None else bias.float()
    return multiply(weight, scale, bias, input.float(), layout._index).to(input.dtype)


def _custom_node(
    weight: Tensor, scale: Tensor | None, bias: Tensor | None, input: Tensor, index: BlockIndex
) -> Tensor:
    if scale is None:
        name, words, rest = FLOAT_OPERATOR, serialization.encode(index), [weight.float()]
    else:
        name, words, rest = INT8_OPERATOR, int8_form.encode(index), [weight, scale]
    return torch.onnx.ops.symbolic(
        f"{DOMAIN}::{name}",
        [input, blocks.constant(words, input), *rest, *([] if bias is None else [bias])],
        {"version": _VERSION, "activation": "none"},
        dtype=torch.float32,
        shape=(*input.shape[:-1], index.shape[0]),  # onnxruntime's fusions need it
        version=1,
    )


def _expanded(weight: Tensor, index: BlockIndex) -> Tensor:
    """The dense `[outputs, inputs]`."""
    (outputs, inputs), (rows, cols), (height, width) = index.shape, index.grid, index.block
    # The exporter would write the result of `torch.zeros`, and all that follows, into the file.
    shape = rows * cols, height, width
    sizes = blocks.constant(np.array(shape), weight)
    zeros = torch.onnx.ops.symbolic("ConstantOfShape", [sizes], dtype=torch.float32, shape=shape)
    _, row, col = index.coordinates()
    places = blocks.constant(row.astype(np.int64) * cols + col, weight)
    dense = zeros.to(weight.dtype).index_put((places,), blocks.fill_masked(weight, index))
    dense = dense.view(rows, cols, height, width).transpose(1, 2)
    return dense.reshape(rows * height, cols * width)[:outputs, :inputs]


def _integer_product(
    weight: Tensor, scale: Any, bias: Tensor | None, input: Tensor, index: BlockIndex
) -> Tensor:
    """The formula of docs/formats.md, in few passes over the activations."""
    x = _rotated(input, index.rotation)
    magnitudes = x.abs()
    steps = (magnitudes.amax(-1, True) / INT8_LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    steps = steps + magnitudes.mean(-1, True) * 0  # NaN, which a runtime's maximum may pass over
    one, zero_point = (
        blocks.constant(np.array(value, dtype), x)
        for value, dtype in ((1, np.float32), (_ZERO_POINT, np.uint8))
    )
    integers = torch.onnx.ops.symbolic(
        "QuantizeLinear",
        [x * steps.reciprocal(), one, zero_point],
        dtype=torch.uint8,
        shape=x.shape,
    )
    # With signed weights, onnxruntime's sums saturate on processors without VNNI.
    unsigned = _unsigned(_expanded(weight, index).T, zero_point)
    sums = torch.onnx.ops.symbolic(
        "MatMulInteger",
        [integers, unsigned, zero_point, zero_point],
        dtype=torch.int32,
        shape=(*x.shape[:-1], index.shape[0]),
    )
    out = sums.float() * scale * steps
    return out if bias is None else out + bias


def _unsigned(integers: Tensor, zero_point: Tensor) -> Tensor:
    return integers.to(torch.uint8) ^ zero_point


def _rotated(x: Tensor, size: int) -> Tensor:
    """`rotation.rotate`, with a product for each stage: runtimes are slow on short slices.

    Each result sums just two terms, so the bits are the same.
    """
    shape, factors = x.shape, np.array(rotation.signs(size)) / size
    for level in range(int(math.log2(size))):
        width = math.gcd(shape[-1], max(_NARROWEST_PRODUCT, 2 << level if level else size))
        pairs = np.kron([[1, 1], [1, -1]], np.eye(1 << level))
        stage = np.kron(np.eye(width // len(pairs)), pairs)
        stage = stage if level else stage * np.resize(factors, width)[:, None]
        x = x.reshape(-1, width) @ blocks.constant(stage.astype(np.float32), x)
    return x.reshape(shape)
