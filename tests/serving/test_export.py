"""`ps.onnx.export`, and torch's own exporter."""

import collections
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py._ops.export import onnx_linear

from support.onnx_models import KINDS, assert_matches, layer_of, load, onnx, run

pytest.importorskip("onnxscript")
pytestmark = [
    pytest.mark.skipif(not versions.HAS_ONNX_OPS, reason="needs torch 2.9 or later"),
    pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning"),
]
FREE = ({0: "batch", 1: "length"},)


class Each(nn.Module):
    """Gives one input to several layers, each followed by a function. An export takes seconds."""

    def __init__(self, layers, functions=None):
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.functions = functions or [lambda x: x] * len(layers)

    def forward(self, x):
        return [function(layer(x)) for layer, function in zip(self.layers, self.functions)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def outputs(session, x):
    return [torch.from_numpy(out) for out in session.run(None, {"x": x.numpy()})]


def operators(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def many_layers():
    sizes = [{}, {"block": (16, 64)}, {"outputs": 21, "block": (4, 8), "exact": True}]
    sizes += [{"block": (3, 5), "bias": False}, {"density": 0.0}]
    return Each([layer_of(kind, **own) for kind in KINDS for own in sizes]).eval()


def test_each_layer_is_one_node_that_takes_any_batch_and_length(path):
    model = many_layers()
    ps.onnx.export(model, torch.randn(1, 1, 64), path)
    assert operators(path) == {"BlockSparseLinear": 5, "QuantizedBlockSparseLinear": 10}
    assert onnx.load(path).graph.node[1].name == "layers.1"
    assert [x.name for x in path.parent.iterdir()] == [path.name]
    session = load(path)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("x", ["batch", "length", 64])]
    assert [x.name for x in session.get_outputs()][:2] == ["output_0", "output_1"]
    for x in torch.randn(1, 1, 64), torch.randn(3, 17, 64):
        for found, layer in zip(outputs(session, x), model.layers):
            assert_matches(found, layer, x)


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@pytest.mark.parametrize("opset", [18, None])
def test_activations_are_fused_however_they_are_written(path, opset):
    cases = [
        (torch.relu, "relu"),
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (written_out_gelu, "gelu_tanh"),
        (functional.silu, "silu"),
        (torch.tanh, "tanh"),
        (lambda x: x.relu() ** 2, "relu"),
        (lambda x: x * torch.sigmoid(1.702 * x), "none"),
        (lambda x: x.relu() - (x - 100).relu(), "none"),
        (lambda x: torch.cat([x, x.relu()], -1), "none"),
    ]
    functions, names = zip(*cases)
    model, x = Each([layer_of("float") for _ in cases], functions), torch.randn(5, 64) * 3
    ps.onnx.export(model, (x,), path, opset_version=opset)
    nodes = [node for node in onnx.load(path).graph.node if node.domain == "popsparse_py"]
    found = [a.s.decode() for node in nodes for a in node.attribute if a.name == "activation"]
    assert tuple(found) == names
    assert not {"Gelu", "Erf", "Tanh"} & operators(path).keys()
    torch.testing.assert_close(outputs(load(path), x), model(x))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = layer_of("float"), nn.Dropout()

    def forward(self, Tokens, unused=None, *, pair, doubles=False):
        out = self.layer(self.dropout(Tokens)) + self.layer(pair[0] - 2 * pair[1])
        return {"out": out * 2 if doubles else out, "total": out.sum()}


def test_names_follow_forward_and_the_mode_is_kept(path):
    model, x = Keywords(), torch.randn(2, 64)
    ps.onnx.export(model, {"doubles": True, "pair": [x, x], "Tokens": x}, path)
    assert model.training and model.dropout.training and not model.layer.training
    session, (a, b, c) = load(path), torch.randn(3, 7, 64)
    assert [x.name for x in session.get_outputs()] == ["out", "total"]
    assert session.get_inputs()[0].shape == ["batch", 64]
    expected = model.eval()(a, pair=[b, c], doubles=True)["out"]
    torch.testing.assert_close(run(session, Tokens=a, pair_0=b, pair_1=c), expected)


class Features(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = layer_of("float")

    def forward(self, features, **unused):
        return self.layer(features["x"]) * features["gain"]


def test_a_dictionary_can_be_an_argument_itself(path):
    model, x, gain = Features(), torch.randn(3, 64), torch.randn(3, 1)
    ps.onnx.export(model, {"x": x[:2], "gain": gain[:2]}, path)
    found = run(load(path), features_x=x, features_gain=gain)
    torch.testing.assert_close(found, model({"x": x, "gain": gain}))


def test_an_input_of_one_number_does_not_fix_a_batch_of_one(path):
    model, x, gain = Features(), torch.randn(3, 64), torch.randn(1)
    ps.onnx.export(model, {"x": x[:1], "gain": gain}, path)
    found = run(load(path), features_x=x, features_gain=gain)
    torch.testing.assert_close(found, model({"x": x, "gain": gain}))


def test_keywords_reach_torch(path):
    layer, x = layer_of("int8 form 2"), torch.randn(2, 64)
    names = {"input_names": ["a"], "output_names": ["b"]}
    ps.onnx.export(layer, (x,), path, dynamic_shapes=({},), external_data=True, **names)
    session = load(path)
    found = [(x.name, x.shape) for x in (*session.get_inputs(), *session.get_outputs())]
    assert found == [("a", [2, 64]), ("b", [2, 48])]
    assert path.with_suffix(".onnx.data").stat().st_size > 0
    assert_matches(run(session, x), layer, x)


def test_convolutions_with_one_input_channel_and_in_half_precision(path):
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 1), nn.Conv2d(16, 32, 1, 2))
    ps.sparsify(model, (16, 4), 0.5, convolutions=True)
    ps.quantize(model, include="2")
    ps.onnx.export(model.half(), torch.randn(1, 1, 6, 6).half(), path)
    assert (
        operators(path)["BlockSparseLinear"] == operators(path)["QuantizedBlockSparseLinear"] == 1
    )
    x = torch.randn(3, 1, 6, 6).half()
    torch.testing.assert_close(run(load(path), x), model(x), rtol=0, atol=0.01)


def test_a_failed_export_leaves_the_old_file_and_later_exports_alone(path):
    layer = layer_of("float")
    path.write_text("old")
    with pytest.raises(torch.onnx.OnnxExporterError, match="inner sizes differ"):
        ps.onnx.export(layer, torch.randn(2, 63), path)
    with pytest.raises(TypeError, match="model must be an nn"):
        ps.onnx.export(layer.forward, torch.randn(2, 64), path)
    with pytest.raises(ValueError, match="dynamo must be True"):
        ps.onnx.export(layer, torch.randn(2, 64), path, dynamo=False)
    with pytest.raises(TypeError, match=r"args must hold a tensor.*return_tensors"):
        ps.onnx.export(layer, {"input": [[1, 2]]}, path)
    assert path.read_text() == "old"
    torch.onnx.export(layer, (torch.randn(2, 64),), path, dynamo=True, verbose=False)
    assert "BlockSparseLinear" not in operators(path)


class Attention(nn.Module):
    def forward(self, x, kept):
        q = x.unflatten(2, (4, 4)).transpose(1, 2)
        k, v, segments = q[:, :2], q[:, 2:], kept.cumsum(1) // 3
        bias = torch.where(kept, x[..., 0], -torch.inf)[:, None, None]
        some = kept | ~kept.any(1, keepdim=True)  # torch's exporter needs a key for each query
        return (
            ps.attention(q, k, v, P.full()),
            ps.attention(q, q, q, P.full(), key_mask=kept, scale=0.3),
            ps.attention(q, k, v, P.causal(), bias=bias, softcap=2.0),
            ps.attention(q, k, v, P.band(2, 1), q_offset=1, segment_ids=segments),
            functional.scaled_dot_product_attention(q, q, q, some[:, None, None]),
            functional.scaled_dot_product_attention(q, q, q, is_causal=True),
        )


@pytest.mark.parametrize("opset", [18, None])
def test_attention_under_a_band_takes_any_length(path, opset):
    model, example = Attention(), (torch.randn(2, 5, 16), torch.ones(2, 5, dtype=torch.bool))
    ps.onnx.export(model, example, path, opset_version=opset)
    for batch, length in (1, 1), (3, 70):
        x, kept = torch.randn(batch, length, 16), torch.rand(batch, length) < 0.7
        kept[1:2], kept[2:, :3] = False, False  # queries with no key
        found = load(path).run(None, {"x": x.numpy(), "kept": kept.numpy()})
        torch.testing.assert_close(tuple(map(torch.from_numpy, found)), model(x, kept))


class Window(nn.Module):
    def forward(self, x, kept):
        q = x.unflatten(2, (4, 4)).transpose(1, 2)
        return ps.attention(q, q, q, P.sliding_window(3) | P.global_tokens(1), key_mask=kept)


def window_input(batch, length):
    return torch.randn(batch, length, 16), torch.rand(batch, length) < 0.7


@pytest.mark.parametrize("length", [1, 9, 70])
def test_attention_under_another_pattern_keeps_its_length_and_takes_any_batch(path, length):
    model = Window()
    ps.onnx.export(model, window_input(1, length), path)
    session = load(path)
    assert [x.shape for x in session.get_inputs()] == [["batch", length, 16], ["batch", length]]
    for batch in 1, 3:
        x, kept = window_input(batch, length)
        torch.testing.assert_close(run(session, x=x, kept=kept), model(x, kept))


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_transformers_model_with_our_attention(path, kind):
    from support.tiny_transformers import build

    auto = "AutoModel" if kind == "bert" else "AutoModelForCausalLM"
    model, _ = build(kind, P.full(), auto, use_cache=False, num_hidden_layers=1)
    ps.sparsify(model, (16, 4), 0.5, include="*.0.*")
    ids = torch.randint(1, 50, (1, 6))
    ps.onnx.export(model, {"attention_mask": torch.ones_like(ids), "input_ids": ids}, path)
    session = load(path, optimized=path.with_name("optimized.onnx"))
    assert session.get_outputs()[0].name == ("last_hidden_state" if kind == "bert" else "logits")
    if kind == "bert":
        found = operators(path.with_name("optimized.onnx"))
        assert found["BlockSparseLinear"] == 6 and found["SkipLayerNormalization"] >= 1
        assert found["Transpose"] <= 1 or not found["Attention"]
    for batch, length in (1, 1), (3, 37):
        ids, kept = torch.randint(1, 50, (batch, length)), torch.ones(batch, length).long()
        kept[1:2, 20:], kept[2:, :9] = 0, 0
        found, expected = run(session, input_ids=ids, attention_mask=kept), model(ids, kept)[0]
        torch.testing.assert_close(found[kept == 1], expected[kept == 1], rtol=1e-4, atol=1e-4)


def test_an_int8_embedding_stays_int8(path):
    model, ids = nn.Sequential(nn.Embedding(500, 64)), torch.randint(500, (3, 9))
    ps.quantize(model, embeddings=True)
    ps.onnx.export(model, ids[:1, :2], path)
    assert path.stat().st_size < 1.5 * 500 * 64
    torch.testing.assert_close(run(load(path), ids), model(ids))


def test_a_plain_export_equals_eager_and_runs_as_dense_products(path):
    model, example = many_layers(), (torch.randn(2, 3, 64),)
    with ps.keep_kernels():  # which has no meaning here
        torch.onnx.export(model, example, path, dynamic_shapes=FREE, dynamo=True, verbose=False)
    session = load(path, library=False, optimized=path.with_name("optimized.onnx"))
    assert not {"ScatterND", "Gather"} & operators(path.with_name("optimized.onnx")).keys()
    for x in torch.randn(1, 1, 64), torch.randn(3, 17, 64):
        torch.testing.assert_close(outputs(session, x), model(x))
    x[0, 1, 5], x[1, 2, 40], x[2, 3] = torch.nan, torch.inf, 0
    torch.testing.assert_close(outputs(session, x)[5:], model(x)[5:], equal_nan=True)


@pytest.mark.parametrize("kind", ["float", "int8 form 2"])
def test_a_plain_export_is_small(path, kind):
    layer = layer_of(kind, 384, 384, density=0.05)  # which the exporter would fold if it could
    torch.onnx.export(layer, (torch.randn(2, 384),), path, dynamo=True, verbose=False)
    stored = sum(x.nbytes for x in layer.state_dict().values())
    assert sum(x.stat().st_size for x in path.parent.iterdir()) < 1.2 * stored + 50_000


def test_a_plain_export_never_expands_a_huge_and_very_sparse_layer(path, monkeypatch):
    monkeypatch.setattr(onnx_linear, "_MOST_EXPANDED_ELEMENTS", 100)
    monkeypatch.setattr(onnx_linear, "_LEAST_EXPANDED_DENSITY", 0.75)
    layer, x = layer_of("float"), torch.randn(2, 64)
    torch.onnx.export(layer, (x,), path, dynamo=True, verbose=False)
    assert "Gather" in operators(path) and "ScatterND" not in operators(path)
    assert_matches(run(load(path, library=False), x), layer, x)
