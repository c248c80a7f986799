"""`quantize(embeddings=True)`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py._compat.versions import TORCH_VERSION

Int8 = ps.nn.QuantizedEmbedding
IDS = torch.tensor([[0, 5, 29], [7, 7, 1]])


def table(dtype=torch.float32, **options):
    model = nn.Sequential(nn.Embedding(30, 24, padding_idx=0, **options))
    model[0].weight.data *= torch.logspace(-3, 2, 30)[:, None]
    return model.to(dtype)


def quantized(model, **options):
    model = copy.deepcopy(model)
    ps.quantize(model, embeddings=True, **options)
    return model


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_each_row_is_within_half_a_step_of_its_own_scale(dtype):
    model, ids = table(dtype), torch.arange(30)
    int8 = quantized(model)
    assert type(int8[0]) is Int8 and int8(ids).dtype is dtype is next(int8.parameters()).dtype
    expected = model(ids).double()
    bound = expected.abs().amax(1, keepdim=True) * (0.501 / 127 + torch.finfo(dtype).eps)
    assert ((int8(ids) - expected).abs() <= bound).all()
    rows = int8(ids)
    assert repr(ps.densify(int8)) == repr(model) and torch.equal(int8(ids), rows)


def test_the_report_counts_a_byte_for_each_weight_and_a_second_call_does_nothing():
    model = table()
    report = ps.quantize(model, embeddings=True)
    assert (report.bytes_before, report.bytes_after) == (30 * 24 * 4, 30 * 24 + 30 * 4)
    assert not ps.quantize(model, embeddings=True).converted


def test_a_table_of_several_chunks_is_converted_whole():
    model = nn.Sequential(nn.Embedding(1100, 1000))
    assert (ps.densify(quantized(model))[0].weight - model[0].weight).abs().max() < 0.03


def test_tables_stay_unless_asked_for_and_small_ones_unless_named():
    model = nn.ModuleList([nn.Embedding(100, 8), nn.Embedding(2, 8), nn.Linear(8, 8)])
    assert ps.quantize(model, dense=True).converted == ["2"]
    assert ps.quantize(model, embeddings=True).converted == ["0"]
    assert ps.quantize(model, include="1", embeddings=True).converted == ["1"]


@pytest.mark.parametrize("bad", [-1, 30])
def test_an_index_outside_the_table_raises(bad):
    with pytest.raises(IndexError):
        quantized(table())(torch.tensor([bad]))


class Shifted(nn.Embedding):
    embed_scale = 2.0

    def forward(self, ids):
        return super().forward(ids + 1) * self.embed_scale


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(30, 24)

    def forward(self, x):
        return x @ self.table.weight.T


@pytest.mark.parametrize(
    "model, reason",
    [
        (table(max_norm=1), "max_norm"),
        (nn.Sequential(Shifted(30, 24)), "forward of its own"),
        (Reader(), "reads .weight"),
    ],
)
def test_a_table_that_does_more_than_look_up_stays_in_floats(model, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not ps.quantize(model, embeddings=True).converted


def test_a_table_that_is_not_finite_is_refused():
    model = table()
    model[0].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match="table '0' must be finite"):
        ps.quantize(model, embeddings=True)
    assert type(model[0]) is nn.Embedding


def test_a_table_that_is_tied_to_a_head_is_converted_only_with_it():
    model = nn.Sequential(nn.Embedding(30, 64), nn.Linear(64, 30, bias=False))
    model[1].weight = model[0].weight
    with pytest.warns(UserWarning, match=r"tied to 1\.weight.*dense=True"):
        assert not ps.quantize(model, embeddings=True).converted
    int8 = quantized(model, dense=True)
    assert type(int8[0]) is Int8 and (int8(IDS) - model(IDS)).norm() < 0.02 * model(IDS).norm()


def test_tied_tables_stay_tied():
    model = nn.ModuleList([nn.Embedding(30, 8), nn.Embedding(30, 8)])
    model[1].weight = model[0].weight
    int8 = quantized(model)
    loaded = ps.load_sparse(model, int8.state_dict())
    for each in int8, loaded, ps.densify(copy.deepcopy(int8)):
        assert each[0].weight is each[1].weight


def test_it_is_saved_loaded_pickled_and_cast():
    int8, empty = quantized(table()), nn.Sequential(Int8(30, 24))
    empty.load_state_dict(int8.state_dict())
    for each in empty, ps.load_sparse(table(), int8.state_dict()), pickle.loads(pickle.dumps(int8)):
        assert torch.equal(each(IDS), int8(IDS))
    half = empty.bfloat16()
    assert half[0].weight.dtype is torch.int8 and half(IDS).dtype is torch.bfloat16


def test_neither_kind_of_table_loads_the_other():
    model, int8 = table(), quantized(table())
    for target, source in (model, int8), (int8, model):
        before = target(IDS)
        with pytest.raises(RuntimeError, match=r"0\.weight"):
            target.load_state_dict(source.state_dict(), strict=False)
        assert torch.equal(target(IDS), before)


@pytest.mark.parametrize(
    "key, change",
    [
        ("0.weight", lambda x: x.float()),
        ("0.weight", lambda x: x[1:]),
        ("0.absmax", lambda x: x / 0),
        ("0.absmax", lambda x: x.long()),
    ],
)
def test_a_damaged_tensor_is_named(key, change):
    state, model = quantized(table()).state_dict(), table()
    with pytest.raises(ValueError, match=key):
        ps.load_sparse(model, {**state, key: change(state[key])})
    assert type(model[0]) is nn.Embedding


@pytest.mark.skipif(TORCH_VERSION < (2, 7), reason="needs torch 2.7")
def test_it_compiles_and_exports_and_stays_small(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    int8, longer = quantized(nn.Sequential(nn.Embedding(2000, 64))).eval(), IDS.repeat(2, 2)
    assert torch.equal(torch.compile(int8, fullgraph=True, backend="aot_eager")(IDS), int8(IDS))
    free, path = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC), tmp_path / "table.onnx"
    torch.onnx.export(int8, (IDS,), path, dynamo=True, dynamic_shapes=(free,), external_data=False)
    (found,) = runtime.InferenceSession(path).run(None, {"input": longer.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), int8(longer))
    assert path.stat().st_size < 1.2 * 2000 * 64
