"""Dense layers in onnxruntime. Each takes a layer and an input, and returns the call to time.

A model of one node is simple enough to write out here, which spares users the `onnx` package.
The numbers are those of the fields in its `onnx.proto`.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..._utils import optional
from ..clock import Run
from .weights import in_7_bits

_TYPES = {torch.float32: 1, torch.int8: 3}


def version() -> str:
    try:
        return optional.load("onnxruntime").__version__
    except ImportError:
        return "not installed"


def _varint(n: int) -> bytes:
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + _varint(n >> 7)


def _message(*fields: tuple[int, int | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, int):
            parts += [_varint(number << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_varint(number << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _constant(name: str, x: Tensor) -> bytes:
    data = x.contiguous().numpy().tobytes()
    return _message(*((1, size) for size in x.shape), (2, _TYPES[x.dtype]), (8, name), (9, data))


def _variable(name: str, shape: Sequence[int]) -> bytes:
    sizes = _message(*((1, _message((1, size))) for size in shape))
    return _message((1, name), (2, _message((1, _message((1, _TYPES[torch.float32]), (2, sizes))))))


def _call(
    operator: str, inputs: Sequence[Tensor], constants: Sequence[Tensor | None], domain: str = ""
) -> Run:
    """The first two operands are matrices, and the result is as large as their product."""
    runtime = optional.load("onnxruntime")
    operands = {f"x{n}": x for n, x in enumerate([*inputs, *constants]) if x is not None}
    names, (a, b, *_) = list(operands), operands.values()
    fed = names[: len(inputs)]
    graph = _message(
        (1, _message(*((1, name) for name in names), (2, "y"), (4, operator), (7, domain))),
        (2, "layer"),
        *((5, _constant(name, operands[name])) for name in names if name not in fed),
        *((11, _variable(name, operands[name].shape)) for name in fed),
        (12, _variable("y", (a.shape[0], b.shape[1]))),
    )
    operator_sets = _message((1, ""), (2, 13)), _message((1, "com.microsoft"), (2, 1))
    model = _message((1, 7), (7, graph), *((8, x) for x in operator_sets))
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or the weights, once packed, would leave room in its arena that hides a call's memory.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    run = runtime.InferenceSession(model, options, ["CPUExecutionProvider"]).run
    feed = {name: operands[name].contiguous().numpy() for name in fed}
    return lambda: torch.from_numpy(run(["y"], feed)[0])


def float32(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return _call("MatMul" if bias is None else "Gemm", [x], [weight.T, bias])


def of_two_inputs(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return _call("MatMul" if bias is None else "Gemm", [x, weight.T], [bias])


def int8(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """The node that its `quantize_dynamic` and its optimiser make of a layer."""
    values, scale = in_7_bits(weight)
    constants = [values.T, torch.tensor(scale), torch.tensor(0, dtype=torch.int8), bias]
    return _call("DynamicQuantizeMatMul", [x], constants, "com.microsoft")
