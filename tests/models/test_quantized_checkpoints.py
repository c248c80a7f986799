"""The stored form of int8 layers."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py import patterns as P

# Written once, in version 1 of the form. Every later release must read them as they are.
SAVED = Path(__file__).parent / "saved"
X = torch.linspace(-2, 3, 54).view(3, 18)


def dense():
    return nn.Sequential(nn.Linear(18, 32), nn.ReLU(), nn.Linear(32, 10))


def floats(block=4):
    model = dense()
    ps.sparsify(model, block, 0.75)
    return model


def int8(block=4):
    return quantized(floats(block))


def quantized(model):
    model = copy.deepcopy(model)
    ps.quantize(model)
    return model


def snapshot(model):
    return repr(model), {key: (x.dtype, x.tolist()) for key, x in model.state_dict().items()}


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(state))


@pytest.mark.parametrize("store", [through_torch, through_safetensors])
@pytest.mark.parametrize("build", [dense, floats, int8])
@pytest.mark.parametrize("make", [floats, int8])
def test_load_sparse_gives_each_layer_the_saved_kind(make, build, store):
    source, model = make((3, 5)), build()
    assert ps.load_sparse(model, store(source.state_dict())) is model
    assert snapshot(model) == snapshot(source) and torch.equal(model(X), source(X))
    assert model[0].to_dense().weight.requires_grad


def test_load_sparse_takes_a_layer_as_the_model():
    source, layer = int8()[0], floats(8)[0]
    assert snapshot(ps.load_sparse(layer, source.state_dict())) == snapshot(source)


def test_load_sparse_keeps_the_model_s_dtype():
    source = int8()
    model = ps.load_sparse(dense().bfloat16(), source.state_dict())
    assert snapshot(model) == snapshot(source.bfloat16())
    assert ps.load_sparse(model, floats().state_dict())[0].weight.dtype is torch.bfloat16


@pytest.mark.parametrize("build, make", [(floats, int8), (dense, int8), (dense, floats)])
def test_load_sparse_does_not_drop_a_layer_s_own_forward(build, make):
    model = build()
    model[2].forward = lambda x: x
    layers = list(model)
    with pytest.raises(ValueError, match=r"layer '2'.*forward of its own"):
        ps.load_sparse(model, make().state_dict())
    assert list(model) == layers


@pytest.mark.parametrize("into_int8", [False, True])
@pytest.mark.parametrize("saved_tied", [False, True])
def test_load_sparse_keeps_the_ties_that_the_state_allows(saved_tied, into_int8):
    layout = floats()[0].layout

    def pair(is_tied, is_int8):
        model = nn.ModuleList(ps.nn.BlockSparseLinear(18, 32, layout) for _ in range(2))
        if is_tied:
            model[1].weight = model[0].weight
        return quantized(model) if is_int8 else model

    source = pair(saved_tied, into_int8)
    model = ps.load_sparse(pair(True, not into_int8), source.state_dict())
    assert snapshot(model) == snapshot(source)
    assert len(list(model.parameters())) == len(list(source.parameters()))


def test_a_shared_layer_is_saved_once(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    source, model = (nn.Sequential(*[nn.Linear(18, 18)] * 2) for _ in range(2))
    ps.sparsify(source, 4, 0.5)
    ps.quantize(source)
    safetensors.save_model(source, str(tmp_path / "model"))
    state = safetensors.load_file(tmp_path / "model")
    assert "1.scale" not in state
    assert torch.equal(ps.load_sparse(model, state)(X), source(X)) and model[0] is model[1]


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_takes_another_layout(assign):
    if assign and "assign" not in nn.Module.load_state_dict.__code__.co_varnames:
        pytest.skip("needs torch 2.1 or later")
    source, model = int8((3, 5)), int8().to("meta" if assign else "cpu")
    model.load_state_dict(source.state_dict(), **({"assign": True} if assign else {}))
    assert snapshot(model) == snapshot(source) and torch.equal(model(X), source(X))


def test_a_new_layer_is_zero_and_loads():
    source = int8()[0]
    layer = ps.nn.QuantizedBlockSparseLinear(18, 32, floats(8)[0].layout)
    assert not layer(X).any()
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(X), source(X))


def test_the_layout_travels_with_the_state():
    source, model = int8(2), int8(2)
    assert source[0].layout != model[0].layout
    assert torch.equal(torch.func.functional_call(model, source.state_dict(), X), source(X))
    for key, tensor in model.state_dict().items():
        tensor.copy_(source.state_dict()[key])
    assert torch.equal(model(X), source(X))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_equal_and_its_own(duplicate):
    model = int8()
    twin, before = duplicate(model), snapshot(model)
    assert snapshot(twin) == before and torch.equal(twin(X), model(X))
    twin.load_state_dict(int8(8).state_dict())
    assert snapshot(model) == before


def both_kinds(into_int8):
    """A model, and the other kind of it, on the same layouts."""
    model = floats()
    return (quantized(model), model) if into_int8 else (model, quantized(model))


@pytest.mark.parametrize("into_int8", [False, True])
@pytest.mark.parametrize("keys", [("weight", "scale", "layout"), ("weight",)])
def test_the_other_kind_is_refused_even_when_not_strict(keys, into_int8):
    model, other = both_kinds(into_int8)
    before = snapshot(model)
    state = {key: x for key, x in other.state_dict().items() if key.endswith(keys)}
    with pytest.raises(RuntimeError, match="int8"):
        model.load_state_dict(state, strict=False)
    with pytest.raises(ValueError, match="int8"):
        torch.func.functional_call(model, {"0.layout": other.state_dict()["0.layout"]}, X)
    assert snapshot(model) == before


def test_a_dense_model_refuses_int8_state():
    with pytest.raises(RuntimeError, match="size mismatch"):
        dense().load_state_dict(int8().state_dict(), strict=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("into_int8", [False, True])
def test_loaders_that_bypass_the_layer_refuse_the_other_kind(into_int8, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    from torch.distributed import checkpoint

    model, other = both_kinds(into_int8)
    checkpoint.save(other.state_dict(), checkpoint_id=tmp_path / "shards")
    with pytest.raises(checkpoint.CheckpointException):
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path / "shards")
    torch.save(other.state_dict(), tmp_path / "state.bin")
    with pytest.raises(ValueError, match="layout"):
        accelerate.load_checkpoint_in_model(model, str(tmp_path / "state.bin"), {"": "cpu"})


def with_first(tensor, value):
    tensor = tensor.clone()
    tensor.view(-1)[0] = value
    return tensor


@pytest.mark.parametrize(
    "name, spoil, words",
    [
        ("layout", lambda x: with_first(x, -3), "version 3 of the int8 format.*upgrade"),
        ("layout", lambda x: x[:-1], "0.layout"),
        ("layout", lambda x: x[1:], "int8"),
        ("layout", lambda x: x.float(), "int32"),
        ("weight", lambda x: x.float(), "torch.int8"),
        ("weight", lambda x: with_first(x, -128), "-128"),
        ("weight", torch.ones_like, "outside the mask must be zero"),
        ("weight", None, "0.weight is missing"),
        ("scale", lambda x: x.half(), "torch.float32"),
        ("scale", lambda x: x[1:], "shape"),
        ("scale", lambda x: with_first(x, float("inf")), "finite"),
        ("scale", None, "0.scale is missing"),
    ],
)
def test_a_state_that_breaks_the_form_changes_nothing(name, spoil, words):
    state, model = int8(8).state_dict(), int8()
    saved = state.pop(f"0.{name}")
    if spoil is not None:
        state[f"0.{name}"] = spoil(saved)
    for target in dense(), model:
        before = snapshot(target)
        with pytest.raises(ValueError, match=words):
            ps.load_sparse(target, state)
        assert snapshot(target) == before
    before = snapshot(model[0])
    with pytest.raises(RuntimeError, match=words):
        model.load_state_dict(state, strict=False)
    assert snapshot(model[0]) == before


def test_a_newer_version_that_is_written_in_place_is_refused_at_the_next_use():
    model = int8()
    model.state_dict()["0.layout"][0] = -3
    with pytest.raises(RuntimeError, match="version 3 of the int8 format"):
        model(X)


def test_the_first_version_still_loads():
    """The saved layer had `W[i, j] = (i + 1) * (127 - 9 * abs(i - j))` and the bias `i`."""
    i, j = torch.arange(6.0)[:, None], torch.arange(7.0)
    layout = ps.Layout.from_pattern(P.band(1, 2), (6, 7), (4, 2))
    matrix = (i + 1) * (127 - 9 * (i - j).abs()) * layout.to_dense_mask()
    x = torch.tensor([[127.0, -3, 5, 0, 60, -127, 1]])
    state = torch.load(SAVED / "checkpoint-int8.pt", weights_only=True)
    loaded = ps.load_sparse(nn.Sequential(nn.Linear(7, 6)), state)[0]
    for layer in loaded, torch.load(SAVED / "module-int8.pt", weights_only=False):
        assert layer.layout == layout and torch.equal(layer(x), x @ matrix.T + i.T)


@pytest.mark.parametrize("build", [floats, int8])
@pytest.mark.parametrize("apart", ["0.weight", "0.layout"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("block", [4, 8])
def test_a_layer_that_is_split_across_shards_names_the_cure(build, apart, order, block):
    """As `load_sharded_checkpoint` of transformers loads them: one at a time, in any order."""
    source, model = build(4), build(block)
    rest = copy.deepcopy(source.state_dict())
    shards = [{apart: rest.pop(apart)}, rest][::order]
    with pytest.raises(RuntimeError, match="merge the shards"):
        for shard in shards:
            model.load_state_dict(shard, strict=False)
    model.load_state_dict({**shards[0], **shards[1]})
    assert torch.equal(model(X), source(X))


def unrotated(model):
    """A model of the same layouts in the first version of the form, with other weights."""
    twin = copy.deepcopy(model)
    for n in 0, 2:
        layer = model[n]
        twin[n] = ps.nn.QuantizedBlockSparseLinear(
            layer.in_features, layer.out_features, layer.layout
        )
        twin[n].weight.copy_(layer.weight)
    return twin


def copy_in_place(model, state):
    for name, tensor in model.state_dict().items():
        tensor.copy_(state[name])


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, ps.load_sparse, copy_in_place])
@pytest.mark.parametrize("is_upgrade", [False, True])
def test_a_layer_takes_the_version_of_what_it_loads(load, is_upgrade):
    second = int8()
    first = unrotated(second)
    assert [x[2].get_buffer("layout")[0] for x in (first, second)] == [-1, -2]
    model, source = (first, second) if is_upgrade else (second, first)
    load(model, through_torch(source.state_dict()))
    assert snapshot(model) == snapshot(source) and torch.equal(model(X), source(X))
    assert torch.equal(pickle.loads(pickle.dumps(model))(X), source(X))


def test_a_rotated_weight_is_refused_by_a_layer_that_does_not_rotate():
    model = int8()
    other = unrotated(model)
    other[2].weight = model[2].weight
    with pytest.raises(RuntimeError, match="layout"):
        other(X)
