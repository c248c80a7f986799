"""Whole models under `torch.compile`."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support.tiny_transformers import (
    SINKS,
    assert_close,
    build,
    each_alone,
    generate,
    gradients,
    packed,
    padded,
)

SETTINGS = {
    "window": {"pattern": P.sliding_window(3), "num_hidden_layers": 1},
    "first tokens": {"pattern": SINKS, "num_hidden_layers": 1},
    "all": {
        "pattern": lambda n: [SINKS, P.full()][n],
        "select": lambda n: [None, ps.TopK(12, (1, 4), 2, 1)][n],
        "dense_tail": 2,
    },
}


def compiled(model):
    torch._dynamo.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    return torch.compile(model, backend=backend, fullgraph=True), graphs


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_new_packings_compile_nothing(setting):
    model, _ = build("llama", **setting)
    fast, graphs = compiled(model)
    for first in range(1, 11):
        batch, _ = packed([[first, 30 - first], [2] * first + [30 - 2 * first]])
        actual, expected = (run(**batch).logits for run in (fast, model))
        assert_close(actual, expected)
    assert_close(gradients(model, actual), gradients(model, expected))
    assert len(graphs) == 1


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_new_paddings_compile_nothing(setting):
    model, _ = build("mistral", **setting)
    fast, graphs = compiled(model)
    for start in range(3):
        batch = padded((0, start), 30)
        batch["attention_mask"][0, 5 : 5 + start] = 0
        real = batch["attention_mask"] == 1
        assert_close(fast(**batch, use_cache=False).logits[real], model(**batch).logits[real])
    assert len(graphs) == 1


def test_positions_that_a_model_does_not_pass_on_still_part_documents():
    model, _ = build("llama4_text", P.sliding_window(3), num_hidden_layers=1)
    fast, graphs = compiled(model)
    for lengths in ([12], [5, 7]):
        batch, documents = packed([lengths])
        assert_close(fast(**batch).logits[0], each_alone(model, documents))
    assert len(graphs) == 1


def test_backward_repeats_the_forward_pass_s_dropout():
    model, _ = build("llama", SINKS, attention_dropout=0.5, num_hidden_layers=1)
    torch._dynamo.reset()
    fast = torch.compile(model.train(), backend="aot_eager", fullgraph=True)
    batch, _ = packed([[5, 7]])
    weight, direction = model.model.layers[0].self_attn.v_proj.weight, torch.randn(16, 32)

    def loss(step):
        torch.manual_seed(0)
        weight.data += step * direction
        return fast(**batch, use_cache=False).logits.square().mean()

    slope = (torch.autograd.grad(loss(0), weight)[0] * direction).sum()
    torch.testing.assert_close((loss(1e-3) - loss(-2e-3)) / 2e-3, slope, rtol=0.02, atol=0)


@pytest.mark.parametrize("cache", ["static", "evicting"])
def test_compiled_generation(cache):
    model, _ = build("llama", SINKS, num_hidden_layers=1)
    batch = padded((0, 4))
    given = batch["input_ids"], batch["attention_mask"]
    expected = generate(model, *given)
    torch._dynamo.reset()
    part, options = model, {"cache_implementation": cache}
    if cache == "evicting":  # it breaks the graph, and each function around it is traced anew
        part = model.model.layers[0].self_attn
        options = {"past_key_values": ps.hf.EvictingCache(model)}
    part.forward = torch.compile(part.forward, backend="eager", fullgraph=cache == "static")
    assert_close(generate(model, *given, **options), expected)
