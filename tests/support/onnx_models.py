"""Layers as ONNX models of one node, and sessions. Importing this skips without onnxruntime."""

import pytest
import torch
from torch import nn

import popsparse_py as ps

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

NODE = "the.layer"
KINDS = "float", "int8 form 1", "int8 form 2"


def layer_of(kind, inputs=64, outputs=48, block=(16, 4), density=0.5, bias=True, exact=False):
    dense = nn.Linear(inputs, outputs, bias)
    if exact:  # whole groups of columns, so that a rotation stays possible
        kept = torch.rand(outputs, -(-inputs // 2)).repeat_interleave(2, 1)[:, :inputs] < 0.7
        dense.weight.data *= kept
    model = nn.Sequential(ps.nn.BlockSparseLinear.from_dense(dense, block, density, exact))
    if kind != "float":
        ps.quantize(model)
    if kind == "int8 form 1":
        state = {name: x.clone() for name, x in model.state_dict().items()}
        state["0.layout"][0] = -1
        model.load_state_dict(state)
    return model[0].eval()


def tensors_of(layer):
    """The node's inputs after the first, which are the layer's state."""
    state = layer.state_dict()
    return {x: state[x].numpy().copy() for x in ("layout", "weight", "scale", "bias") if x in state}


def one_node(tensors, overridable=False, operator=None, **attributes):
    helper = onnx.helper
    operator = operator or ("Quantized" if "scale" in tensors else "") + "BlockSparseLinear"
    attributes = {"version": 1, "activation": "none", **attributes}
    node = helper.make_node(operator, ["x", *tensors], ["y"], NODE, None, "popsparse_py")
    node.attribute.extend(
        helper.make_attribute(name, x) for name, x in attributes.items() if x is not None
    )
    constants = [onnx.numpy_helper.from_array(x, name) for name, x in tensors.items()]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    more = [helper.make_tensor_value_info(c.name, c.data_type, None) for c in constants]
    graph = helper.make_graph([node], "layer", [x, *(more if overridable else [])], [y], constants)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("popsparse_py", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def load(model, threads=1, library=True, optimized=None):
    """From bytes or a path. onnxruntime writes the graph that it runs to `optimized`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.optimized_model_filepath = str(optimized or "")
    if library:
        options.register_custom_ops_library(ps.onnx.library_path())
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"], enable_fallback=0)


def run(session, *args, **kwargs):
    """The first output."""
    inputs = {**dict(zip([x.name for x in session.get_inputs()], args)), **kwargs}
    arrays = {name: torch.as_tensor(x).numpy() for name, x in inputs.items()}
    return torch.from_numpy(session.run(None, arrays)[0])


def assert_matches(found, layer, x):
    """An int8 layer has the same bits everywhere."""
    with torch.no_grad():
        expected = layer(x)
    tolerances = {"rtol": 0, "atol": 0} if layer.weight.dtype is torch.int8 else {}
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)
