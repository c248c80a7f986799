import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import popsparse_py as ps
from popsparse_py import patterns as P

# Written once, by version 0.1.0. Every later release must read them: never write them again.
SAVED = Path(__file__).parent / "saved"


def mlp():
    return nn.Sequential(nn.Linear(18, 32), nn.BatchNorm1d(32), nn.Linear(32, 10)).eval()


def sparse_mlp(block=4, density=0.4):
    model = mlp()
    ps.sparsify(model, block, density)
    return model


def snapshot(model):
    return repr(model), {key: value.tolist() for key, value in model.state_dict().items()}


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("build", [mlp, sparse_mlp])
def test_load_sparse_restores_the_model(store, build):
    source, model, x = mlp(), build(), torch.randn(3, 18)
    ps.sparsify(source, 8, 0.5, include=None if build is sparse_mlp else "2")
    assert ps.load_sparse(model, store(source.state_dict())) is model
    assert snapshot(model) == snapshot(source)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("block, density", [(4, 0.4), ((2, 8), 0.9), (4, 0)])
def test_a_state_dict_loads_into_another_layout_and_trains_there(store, block, density):
    source, model, x = sparse_mlp(), sparse_mlp(block, density), torch.randn(3, 18)
    weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), lr=0.1)
    old_graph = model(x).sum()
    old_graph.backward()
    state = store(source.state_dict())
    model.load_state_dict(state)
    assert state.keys() == source.state_dict().keys()
    assert model[0].weight is weight and snapshot(model) == snapshot(source)
    model(x).sum().backward()
    optimizer.step()
    assert not torch.equal(weight, source[0].weight)
    assert torch.equal(state["0.weight"], source[0].weight)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="assign came with torch 2.1")
def test_assign_fills_a_model_on_meta():
    source, model = sparse_mlp(), sparse_mlp(8).to("meta")
    model.load_state_dict(source.state_dict(), assign=True)
    assert snapshot(model) == snapshot(source)


def changed(position, value):
    return lambda words: words.index_fill(0, torch.tensor(position), value)


FAULTS = [
    ("2.layout", changed(0, 2), "format version 2.*upgrade"),
    ("2.layout", changed(9, 99), "corrupt"),
    ("2.layout", lambda words: words[:-1], "corrupt"),
    ("2.layout", lambda words: words.half(), "int32"),
    ("2.layout", lambda words: words.tolist(), "torch.Tensor"),
    ("2.layout", lambda _: sparse_mlp()[0].layout.to_tensor(), r"\(10, 32\), got Layout"),
    ("2.weight", lambda weight: weight[1:], "must be a tensor of shape"),
    ("2.bias", lambda bias: bias[1:], "must be a tensor of shape"),
]


@pytest.mark.parametrize("key, damage, words", FAULTS)
def test_a_faulty_layer_is_named_and_left_as_it_was(key, damage, words):
    state, model, fresh = sparse_mlp().state_dict(), sparse_mlp(8), mlp()
    state[key] = damage(state[key])
    before = snapshot(model[2]), snapshot(fresh)
    with pytest.raises(RuntimeError, match=f"{key}: .*{words}"):
        model.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match=f"{key}: .*{words}"):
        ps.load_sparse(fresh, state)
    assert (snapshot(model[2]), snapshot(fresh)) == before


def test_a_layout_and_its_weight_come_together():
    state, layer = sparse_mlp()[0].state_dict(), sparse_mlp()[0]
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match="weight is missing"):
        layer.load_state_dict({"layout": state["layout"]}, strict=False)
    assert snapshot(layer) == before
    with pytest.raises(RuntimeError, match=r'Missing key.*"layout"'):
        layer.load_state_dict(dict(layer.named_parameters()))


@pytest.mark.parametrize(
    "damage, words",
    [
        (lambda state: state.pop("1.bias"), r"missing.*1\.bias"),
        (lambda state: state.pop("2.weight"), r"missing.*2\.weight"),
        (lambda state: state.pop("2.layout"), r"2\.weight.*\(10, 32\)"),
        (lambda state: state.update({"1.layout": state["0.layout"]}), r"unexpected.*1\.layout"),
        (lambda state: state.update({"1.bias": torch.ones(3)}), r"1\.bias.*\(32,\)"),
    ],
)
def test_load_sparse_checks_every_key_first(damage, words):
    state, model = sparse_mlp().state_dict(), mlp()
    damage(state)
    before = snapshot(model)
    with pytest.raises(ValueError, match=words):
        ps.load_sparse(model, state)
    assert snapshot(model) == before


UNLOADABLE = {
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "quantized": lambda tensor: torch.quantize_per_tensor(tensor.float(), 1, 0, torch.qint8),
    "nested": lambda tensor: torch.nested.nested_tensor([tensor]),
    "lazy": lambda tensor: nn.UninitializedParameter(),
    "array": lambda tensor: tensor.numpy(),
}


@pytest.mark.parametrize("build", [mlp, sparse_mlp])
@pytest.mark.parametrize("kind", UNLOADABLE)
@pytest.mark.filterwarnings("ignore:.*(nested|quantized) tensor")
def test_a_value_that_cannot_be_copied_leaves_the_model_as_it_was(kind, build):
    state, model = sparse_mlp(8).state_dict(), build()
    before = snapshot(model)
    for key in "1.running_var", "2.weight", "2.bias", "2.layout":
        with pytest.raises(ValueError, match=f"cannot load {key}"):
            ps.load_sparse(model, {**state, key: UNLOADABLE[kind](state[key])})
        assert snapshot(model) == before


def test_load_state_dict_keeps_a_layer_whose_new_weight_cannot_be_copied():
    state, layer = sparse_mlp(8)[0].state_dict(), sparse_mlp()[0]
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match="cannot load weight"):
        layer.load_state_dict({**state, "weight": state["weight"].to("meta")})
    assert snapshot(layer) == before


def test_a_model_made_in_inference_mode_loads_only_there():
    state = sparse_mlp().state_dict()
    with torch.inference_mode():
        model = mlp()
    before = snapshot(model)
    with pytest.raises(ValueError, match="outside inference_mode"):
        ps.load_sparse(model, state)
    assert snapshot(model) == before
    with torch.inference_mode():
        assert torch.equal(ps.load_sparse(model, state)[0].weight, state["0.weight"])


RENAMINGS = {
    "mask": lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
    "parametrization": lambda x: parametrize.register_parametrization(x, "weight", nn.Tanh()),
    "spectral norm": parametrizations.spectral_norm,  # it has a vector with a number for each block
}


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, ps.load_sparse])
@pytest.mark.parametrize("block, density", [(4, 0.4), (8, 0.7)])
@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
def test_a_renamed_weight_loads_another_layout(rename, block, density, load):
    source, model, x = sparse_mlp(), sparse_mlp(block, density), torch.randn(3, 18)
    for each in source, model:
        rename(each[0])
        each.eval()
    parameters = list(map(id, model.parameters()))
    load(model, source.state_dict())
    assert snapshot(model) == snapshot(source) and list(map(id, model.parameters())) == parameters
    assert torch.equal(model(x), source(x))


def test_load_sparse_refuses_a_path_and_a_model_without_memory():
    with pytest.raises(TypeError, match="state_dict must map"):
        ps.load_sparse(mlp(), "model.pt")
    with pytest.raises(ValueError, match="meta"):
        ps.load_sparse(mlp().to("meta"), sparse_mlp().state_dict())


def test_load_sparse_needs_only_one_of_tied_tensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def build():
        shared = nn.Linear(8, 8)
        model = nn.Sequential(nn.Embedding(8, 8), shared, shared, nn.Linear(8, 8))
        model[3].weight = model[0].weight
        return model

    source, path = build(), str(tmp_path / "model.safetensors")
    ps.sparsify(source, 4, 0.5)
    safetensors.save_model(source, path)
    state = safetensors.load_file(path)
    assert len(state) < len(source.state_dict())
    model = ps.load_sparse(build(), state)
    assert snapshot(model) == snapshot(source)
    assert model[1] is model[2] and model[3].weight is model[0].weight
    with pytest.raises(ValueError, match="one shared layer"):
        other = ps.Layout.from_dense_mask(~source[1].layout.to_dense_mask(), 4)
        ps.load_sparse(build(), {**state, "2.layout": other.to_tensor()})


def test_a_tenth_of_the_blocks_makes_a_tenth_of_the_file(tmp_path):
    model = nn.Sequential(nn.Linear(768, 3072))
    torch.save(model.state_dict(), tmp_path / "dense")
    ps.sparsify(model, 32, 0.1)
    torch.save(model.state_dict(), tmp_path / "sparse")
    assert (tmp_path / "sparse").stat().st_size < 0.105 * (tmp_path / "dense").stat().st_size


BAND = ps.Layout.from_pattern(P.band(2, 1), (10, 7), (4, 2))
MATRIX = torch.arange(1.0, 71).view(10, 7).tril(1).triu(-2)


@pytest.mark.parametrize("version", ["2.0", "2.13"])
def test_saved_checkpoints_of_either_torch_still_load(version):
    state = torch.load(SAVED / f"checkpoint-torch-{version}.pt", weights_only=True)
    model = ps.load_sparse(nn.Sequential(nn.Linear(7, 10)), state)
    assert model[0].layout == BAND
    assert torch.equal(model(torch.eye(7)), MATRIX.T + torch.arange(10))


def test_saved_pickles_still_load():
    def load(name):
        return pickle.loads((SAVED / f"{name}.pickle").read_bytes())

    pattern = P.causal() & (P.sliding_window(3) | P.global_tokens([0, 5])) & ~P.strided(4)
    assert load("layout") == BAND
    assert load("pattern") == pattern
    linear, attention = torch.load(SAVED / "modules.pt", weights_only=False)
    assert torch.equal(linear(torch.eye(7)), MATRIX.T + torch.arange(10))
    assert attention.pattern == pattern
    assert attention(torch.ones(1, 3, 4)).shape == (1, 3, 4)


def test_a_saved_report_still_loads_and_prints():
    report = pickle.loads((SAVED / "report.pickle").read_bytes())
    assert report.converted == ["1"] and report.model_bytes is None and not report.unconvertible
    assert (
        str(report).splitlines()[-1] == "1 of 2 converted                      4,680          1,696"
    )
