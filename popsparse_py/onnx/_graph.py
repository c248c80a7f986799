"""Small rewrites of an exported `onnx_ir.Model`."""

from __future__ import annotations

import collections
from typing import Any

from onnxscript import ir, optimizer

from .._ops.export.onnx_linear import DOMAIN


def own_nodes(model: Any) -> list[Any]:
    return [node for node in model.graph.all_nodes() if node.domain == DOMAIN]


def optimize(model: Any) -> None:
    """Without the fusions that torch adds: their `RotaryEmbedding` fails on a batch."""
    optimizer.optimize_ir(model)


def expand_attention_masks(model: Any) -> None:
    """onnxruntime's `Attention` does not broadcast a mask over the queries or the keys."""
    for node in [x for x in model.graph.all_nodes() if _is(x, "Attention")]:
        (q, k), mask = node.inputs[:2], node.inputs[3] if len(node.inputs) > 3 else None
        if mask is None or any(x.shape is None or len(x.shape) != 4 for x in (q, k)):
            continue
        if mask.shape is None or mask.shape[-2:] != (q.shape[2], k.shape[2]):
            lengths = [ir.node("Shape", [x], {"start": 2, "end": 3}) for x in (q, k)]
            sizes = ir.node("Concat", [x.outputs[0] for x in lengths], {"axis": 0})
            expanded = ir.node("Expand", [mask, sizes.outputs[0]])
            node.graph.insert_before(node, [*lengths, sizes, expanded])
            node.replace_input_with(3, expanded.outputs[0])


def remove_unused(model: Any) -> None:
    ir.passes.common.RemoveUnusedNodesPass()(model)


def skip_head_transposes(model: Any) -> None:
    """Lets each `Attention` take `[batch, length, features]`, where a model splits that by head."""
    for node in [x for x in model.graph.all_nodes() if _is(x, "Attention")]:
        out, sources = node.outputs[0], [_before_split(x) for x in node.inputs[:3]]
        users = out.consumers()
        is_plain = len(node.inputs) <= 4 and len(node.outputs) == 1 and not out.is_graph_output()
        if not is_plain or None in sources or len(users) != 1 or not _swaps_heads(users[0]):
            continue
        heads, (_, kv_heads, _, width) = node.inputs[0].shape[1], node.inputs[2].shape
        for position, source in enumerate(sources):
            node.replace_input_with(position, source)
        for name, count in ("q_num_heads", heads), ("kv_num_heads", kv_heads):
            node.attributes[name] = ir.AttrInt64(name, count)
        out.shape = ir.Shape([*sources[0].shape[:2], heads * width])
        sizes = ir.node("Constant", [], {"value_ints": [0, 0, heads, width]})
        split = ir.node("Reshape", [out, sizes.outputs[0]])
        ir.convenience.replace_nodes_and_values(
            users[0].graph, users[0], users, [sizes, split], users[0].outputs, split.outputs
        )


def _is(node: Any, operator: str) -> bool:
    return node is not None and (node.domain, node.op_type) == ("", operator)


def _swaps_heads(node: Any) -> bool:
    return _is(node, "Transpose") and tuple(node.attributes.get_ints("perm", ())) == (0, 2, 1, 3)


def _before_split(value: Any) -> Any:
    """The `[B, L, H * D]` of which `value` is the `[B, H, L, D]`, or None."""
    if not _swaps_heads(value.producer()) or not _is(
        value.producer().inputs[0].producer(), "Reshape"
    ):
        return None
    source = value.producer().inputs[0].producer().inputs[0]
    if value.shape is None or source.shape is None:
        return None
    batch, heads, length, width = value.shape
    is_fixed = isinstance(heads, int) and isinstance(width, int)
    return source if is_fixed and source.shape == ir.Shape([batch, length, heads * width]) else None


def name_nodes(model: Any) -> None:
    """Names each node after its layer, for onnxruntime's errors and profiles."""
    counts = collections.Counter(node.name for node in model.graph.all_nodes())
    for node in own_nodes(model):
        layer, _, parameter = node.inputs[2].name.rpartition(".")
        if layer and parameter == "weight":
            node.name = f"{layer}#{counts[layer]}" if counts[layer] else layer
            counts[layer] += 1
