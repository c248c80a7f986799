"""Moves activations into our nodes, in an `onnx_ir.Model`.

An activation is recognized by what it computes, since models and opsets spell it in many ways.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from onnxscript import ir
from torch import Tensor
from torch.nn import functional

from ._graph import own_nodes

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
}
# Each takes an operator's inputs, and its attributes as keywords.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Div": torch.div,
    "Erf": torch.erf,
    "Gelu": functional.gelu,
    "Mul": torch.mul,
    "Pow": torch.pow,
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Swish": lambda x, alpha=1.0: x * torch.sigmoid(alpha * x),
    "Tanh": torch.tanh,
}
_TOLERANCE = 1e-6  # a file's constants are rounded to float32


def fuse(model: Any) -> None:
    magnitudes = torch.logspace(-3, 12, 600, dtype=torch.float64, device="cpu")
    probes = torch.cat([-magnitudes, magnitudes])
    expected = {name: function(probes) for name, function in _ACTIVATIONS.items()}
    for node in own_nodes(model):
        results = _functions_of(node.outputs[0], probes)
        for value, found in reversed(results.items()):
            names = [
                name
                for name, own in expected.items()
                if torch.allclose(found, own, _TOLERANCE, _TOLERANCE)
            ]
            if names and _take_over(node, value, results, names[0]):
                break


def _functions_of(source: Any, probes: Tensor) -> dict[Any, Tensor]:
    """Each value that is computed from `source` and scalars alone, with its result for `probes`."""
    results, pending = {source: probes}, list(source.consumers())
    for node in pending:
        operands = [results[x] if x in results else _scalar(x) for x in node.inputs]
        is_known = node.domain == "" and node.op_type in _ELEMENTWISE
        if is_known and node.outputs[0] not in results and all(x is not None for x in operands):
            attributes = {name: attribute.value for name, attribute in node.attributes.items()}
            results[node.outputs[0]] = _ELEMENTWISE[node.op_type](*operands, **attributes)
            pending += node.outputs[0].consumers()
    return results


def _scalar(value: Any) -> Tensor | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or len(tensor.shape) > 0 or tensor.dtype.is_string():
        return None
    return torch.tensor(float(tensor.numpy()), dtype=torch.float64, device="cpu")


def _take_over(node: Any, last: Any, results: dict[Any, Tensor], activation: str) -> bool:
    """Makes `node` compute `last`, unless a value on the way there is needed elsewhere."""
    values = [last]
    for value in values:
        values += [x for x in value.producer().inputs if x in results and x not in values]
    steps = {value.producer() for value in values} - {node}
    for value in values[1:]:
        if value.is_graph_output() or not steps.issuperset(value.consumers()):
            return False
    if any(step.graph is not node.graph for step in steps):
        return False
    node.attributes["activation"] = ir.AttrString("activation", activation)
    node.outputs[0].name = last.name
    ir.convenience.replace_all_uses_with(last, node.outputs[0], replace_graph_outputs=True)
    node.graph.remove(steps, safe=True)
    return True
