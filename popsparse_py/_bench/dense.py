"""Dense layers in torch and onnxruntime, including those that only Inductor normally calls.

Each takes a layer and an input, packs what it can, and returns the call to time. It raises
`AttributeError`, `ImportError` or `RuntimeError` if the library or the processor lacks the op.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .timing import Run
from .workloads import bind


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
    values, weight_scale = _quantize_reduced_range(weight)
    packed = torch.ops.onednn.qlinear_prepack(values, list(x.shape))
    layer = packed, torch.tensor([weight_scale]), torch.zeros(1, dtype=torch.long), bias
    qlinear = torch.ops.onednn.qlinear_pointwise.default

    def run() -> Tensor:
        scale = _input_scale(x)
        unsigned = torch.add(torch.tensor(128.5), x, alpha=1 / scale).to(torch.uint8)
        return qlinear(unsigned, scale, 128, *layer, 1.0, 0, torch.float32, "none", [], "")

    return run


def int_mm(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    values, weight_scale = _quantize_reduced_range(weight)
    offset = torch.zeros(len(weight)) if bias is None else bias

    def run() -> Tensor:
        scale = _input_scale(x)
        sums = torch._int_mm((x * (1 / scale)).round_().to(torch.int8), values.T)
        return torch.add(offset, sums, alpha=scale * weight_scale)

    return run


def training(
    forward: Callable[..., Tensor], weight: Tensor, bias: Tensor | None, x: Tensor, grad: Tensor
) -> Run:
    """The call returns the output, then the gradients of the input, weight and bias."""
    return bind(forward, [y for y in (x, weight, bias) if y is not None], grad.contiguous())


def onednn_linear(x: Tensor, *parameters: Any) -> Tensor:
    """An input in oneDNN's layout sends both passes there. Only plain weights get a gradient."""
    return functional.linear(x.to_mkldnn(), *parameters).to_dense()


def onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """Without packing, for a weight that changes."""
    return partial(torch.ops.mkldnn._linear_pointwise.default, x, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    if hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return onednn(torch.ops.mkldnn._reorder_linear_weight(weight, len(x)), bias, x)
    layer = weight.to_mkldnn(), bias if bias is None else bias.to_mkldnn()  # all that 2.0 offers
    return partial(onednn_linear, x, *layer)


def mkl_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkl._mkl_linear.default, x, packed, weight, bias, len(x))


def _quantize_reduced_range(weight: Tensor) -> tuple[Tensor, float]:
    """int8 values and their scale, as `reduce_range` makes them.

    Without VNNI, x86 adds pairs of products in 16 bits, which would saturate with all 8 bits on
    both sides. The narrower range costs no time.
    """
    scale = float(weight.abs().max()) / 63
    return (weight / scale).round_().to(torch.int8), scale


def _onnx_node(
    operator: str, inputs: Sequence[Tensor], constants: Sequence[Tensor | None], domain: str = ""
) -> Run:
    """Runs a model of one node, whose result has the shape of its first two operands' product."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    operands = [x.contiguous().numpy() for x in [*inputs, *constants] if x is not None]
    named = [(f"x{n}", x) for n, x in enumerate(operands)]
    feed, shape = dict(named[: len(inputs)]), (operands[0].shape[0], operands[1].shape[1])
    graph = helper.make_graph(
        [helper.make_node(operator, [name for name, _ in named], ["y"], domain=domain)],
        "layer",
        [helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in feed.items()],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(x, name) for name, x in named[len(inputs) :]],
    )
    opsets = [helper.make_opsetid("", 13), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, ir_version=7, opset_imports=opsets).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise packing the weights leaves free space in the arena, which hides a call's memory.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    run = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run
    return lambda: torch.from_numpy(run(["y"], feed)[0])


def onnx_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return _onnx_node("MatMul" if bias is None else "Gemm", [x], [weight.T, bias])


def onnx_unpacked(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return _onnx_node("MatMul" if bias is None else "Gemm", [x, weight.T], [bias])


def onnx_int8(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """The node that onnxruntime's `quantize_dynamic` and graph optimizer make of a layer."""
    values, scale = _quantize_reduced_range(weight)
    constants = [values.T, torch.tensor(scale), torch.tensor(0, dtype=torch.int8), bias]
    return _onnx_node("DynamicQuantizeMatMul", [x], constants, "com.microsoft")
