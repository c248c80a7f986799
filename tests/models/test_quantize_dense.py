"""`quantize(dense=True)`, and what the rotation gains."""

import copy

import pytest
import torch
from torch import nn

import popsparse_py as ps

Int8 = ps.nn.QuantizedBlockSparseLinear


def error(found, expected):
    return (found - expected).norm() / expected.norm()


def quantized(model):
    model = copy.deepcopy(model)
    ps.quantize(model, dense=True)
    return model


@pytest.mark.parametrize("sizes", [(1, 1), (7, 3), (48, 17), (192, 40)])
def test_a_dense_layer_of_any_size_stays_close(sizes):
    model, x = nn.Sequential(nn.Linear(*sizes)), torch.randn(50, sizes[0])
    int8 = quantized(model)
    assert type(int8[0]) is Int8 and int8[0].layout.density == 1
    assert error(int8(x), model(x)) < 0.01
    with ps.use_backend("portable"):
        portable = int8(x)
    assert torch.equal(portable, int8(x))
    assert error(ps.densify(int8)[0].weight, model[0].weight) < 0.01


def test_an_outlier_costs_the_other_inputs_little():
    model, x = nn.Sequential(nn.Linear(256, 64, bias=False)), torch.randn(50, 256)
    x[:, 3] = 60
    step = x.abs().amax(1, keepdim=True) / 127
    one_scale = error(model((x / step).round() * step), model(x))
    assert error(quantized(model)(x), model(x)) < one_scale / 3


def test_the_rotation_keeps_masked_weights_zero():
    mask = (torch.rand(8, 8) < 0.5).repeat_interleave(4, 1)
    layer = ps.nn.BlockSparseLinear(32, 8, ps.Layout.from_dense_mask(mask, (4, 16)))
    int8 = quantized(layer)
    assert int8.get_buffer("layout")[0] == -2 and int8.layout == layer.layout
    assert not int8.weight[
        ps.BlockSparseTensor.from_dense(mask * 1.0, layer.layout).values == 0
    ].any()
    assert error(int8.to_dense().weight, layer.to_dense().weight) < 0.01


def test_sparse_and_dense_layers_are_converted_together_or_by_name():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), nn.Linear(8, 16), nn.Linear(16, 2))
    model[2].weight = model[0].weight
    ps.sparsify(model, 4, 0.5, include="1")
    assert ps.quantize(model, include=["0", "1", "2"], dense=True).converted == ["0", "1", "2"]
    assert [type(layer) for layer in model] == [Int8, Int8, Int8, nn.Linear]
    assert model[0].weight is model[2].weight and model[1].layout.density == 0.5


def test_a_layer_whose_weight_its_parent_reads_stays_in_floats():
    model = nn.MultiheadAttention(8, 2)
    with pytest.warns(UserWarning, match="left 1 of 1 layers in floats"):
        assert not ps.quantize(model, dense=True).converted


def test_dense_must_be_a_bool():
    with pytest.raises(TypeError, match="dense must be True or False"):
        ps.quantize(nn.Sequential(), dense="yes")
