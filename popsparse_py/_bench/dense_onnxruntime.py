"""Dense layers in onnxruntime. Each takes a layer and an input, and returns the call to time."""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from .dense_torch import quantize_reduced_range
from .timing import Run


def version() -> str:
    try:
        import onnxruntime
    except ImportError:
        return "not installed"
    return onnxruntime.__version__


def _single_node(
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


def float32(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return _single_node("MatMul" if bias is None else "Gemm", [x], [weight.T, bias])


def unpacked(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    return _single_node("MatMul" if bias is None else "Gemm", [x, weight.T], [bias])


def int8(weight: Tensor, bias: Tensor | None, x: Tensor) -> Run:
    """The node that onnxruntime's `quantize_dynamic` and graph optimizer make of a layer."""
    values, scale = quantize_reduced_range(weight)
    constants = [values.T, torch.tensor(scale), torch.tensor(0, dtype=torch.int8), bias]
    return _single_node("DynamicQuantizeMatMul", [x], constants, "com.microsoft")
