import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py.nn import BlockSparseLinear

from support import dense


def linear_with(weight):
    linear = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    linear.weight = nn.Parameter(weight)
    return linear


def identity_layout(size=8, block=4):
    return ps.Layout.from_pattern(P.band(0, 0), (size, size), block)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("block", [1, 4, 12, (1, 4), (32, 16)])
@pytest.mark.parametrize(
    "batch, bias", [((), True), ((5,), False), ((2, 3), True), ((1, 3), True), ((0,), True)]
)
def test_equals_masked_dense_with_gradients(backend, block, batch, bias):
    layout = ps.Layout.from_dense_mask(torch.rand(37, 21) < 0.1, block)
    layer = BlockSparseLinear(21, 37, layout, bias, dtype=torch.float64)
    x = torch.randn(*batch, 21, dtype=torch.float64, requires_grad=True)
    expected = functional.linear(x, dense.to_matrices(layer.weight, layout), layer.bias)
    upstream, leaves = torch.randn_like(expected), [x, *layer.parameters()]
    with ps.use_backend(backend):
        out = layer(x)
        grads = torch.autograd.grad(out, leaves, upstream)
        with torch.no_grad():
            dense.assert_close(layer(x), expected)
    dense.assert_close(out, expected)
    for grad, wanted in zip(grads, torch.autograd.grad(expected, leaves, upstream)):
        dense.assert_close(grad, wanted)


def test_parameters_are_the_stored_blocks_and_the_bias():
    layer = BlockSparseLinear(8, 8, identity_layout())
    shapes = {name: (type(p), p.shape) for name, p in layer.named_parameters()}
    assert shapes == {"weight": (nn.Parameter, (2, 4, 4)), "bias": (nn.Parameter, (8,))}
    assert [name for name, _ in layer.named_buffers()] == ["layout"]
    assert "block=(4, 4), density=0.125" in repr(layer)
    with pytest.raises(AttributeError):
        layer.layout = identity_layout()


def test_a_layer_with_no_blocks_gives_its_bias():
    layer = BlockSparseLinear.from_dense(linear_with(torch.zeros(8, 12)), 4)
    x = torch.randn(3, 12, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert torch.equal(out, layer.bias.expand(3, 8))
    assert layer.weight.grad.shape == (0, 4, 4)
    assert not x.grad.any()


def test_the_bias_trains_when_the_weight_is_frozen():
    layer = BlockSparseLinear(8, 8, identity_layout())
    layer.weight.requires_grad_(False)
    layer(torch.randn(3, 8)).sum().backward()
    assert torch.equal(layer.bias.grad, torch.full((8,), 3.0))


def test_each_output_is_initialised_for_its_own_fan_in():
    fan_in = torch.tensor([1000, 10, 0]).repeat(300)
    layout = ps.Layout.from_dense_mask(torch.arange(1000) < fan_in[:, None], 16)
    layer = BlockSparseLinear(1000, 900, layout)
    assert not layer.weight[~dense.kept_slots(layout)].any()
    matrix = layer.to_dense().weight
    for first, inputs in enumerate([1000, 10]):
        for values in matrix[first::3, :inputs], layer.bias[first::3]:
            assert 0.95 < values.abs().max() * inputs**0.5 <= 1.001
            assert values.var().item() == pytest.approx(1 / 3 / inputs, rel=0.2)
    assert not layer.bias[2::3].any()


def test_without_a_density_the_blocks_with_a_non_zero_are_kept():
    weight = torch.zeros(10, 9)
    weight[0, 0], weight[9, 8] = 1, 1e-30  # whose square is zero
    linear = linear_with(weight).eval()
    layer = BlockSparseLinear.from_dense(linear, 4)
    assert layer.layout.to_block_mask().nonzero().tolist() == [[0, 0], [2, 2]]
    assert layer.layout.density == (16 + 2) / 90
    back = layer.to_dense()
    assert type(back) is nn.Linear and not back.training
    assert torch.equal(back.weight, weight) and torch.equal(back.bias, linear.bias)
    assert len({module.bias.data_ptr() for module in (linear, layer, back)}) == 3


@pytest.mark.parametrize("density, blocks", [(0, 0), (1e-9, 1), (0.07, 7), (0.071, 8), (1, 100)])
def test_a_density_keeps_the_strongest_blocks_rounding_up(density, blocks):
    strength = torch.randperm(100).view(10, 10)
    layer = BlockSparseLinear.from_dense(
        linear_with(torch.kron(strength.float(), -torch.ones(2, 3))), (2, 3), density
    )
    assert torch.equal(layer.layout.to_block_mask().flatten(), dense.strongest(strength, blocks))


@pytest.mark.parametrize("dtype, scale", [(torch.float32, 1), (torch.float16, 40000)])
def test_blocks_are_ranked_by_frobenius_norm(dtype, scale):
    weight = torch.zeros(4, 12)
    weight[0, 0], weight[:2, 4:6], weight[:, 8:] = 1.5, 0.9, torch.eye(4)
    layer = BlockSparseLinear.from_dense(linear_with((weight * scale).to(dtype)), 4, 1 / 3)
    assert layer.layout.to_block_mask().tolist() == [[False, False, True]]
    assert layer.weight.dtype == dtype


@pytest.mark.parametrize("exact", [True, False])
def test_with_exact_a_band_stays_a_band_in_training(exact):
    band = torch.ones(20, 20).tril(1).triu(-1)
    layer = BlockSparseLinear.from_dense(linear_with(band), 8, exact=exact)
    optimizer = torch.optim.AdamW(layer.parameters())
    for _ in range(3):
        layer(torch.randn(4, 20)).square().sum().backward()
        optimizer.step()
    assert torch.equal(layer.to_dense().weight != 0, band != 0) == exact


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_conversion_keeps_what_is_frozen_and_draws_no_random_numbers(masked, trains):
    linear = nn.Linear(8, 8)
    linear.weight.requires_grad_(trains)
    state = torch.get_rng_state()
    with torch.no_grad():
        layer = BlockSparseLinear.from_dense(
            prune.identity(linear, "weight") if masked else linear, 4
        )
        for module in layer, layer.to_dense():
            assert module.weight.requires_grad == trains and module.bias.requires_grad
    assert torch.equal(torch.get_rng_state(), state)


def test_conversion_applies_torchs_masks_to_the_latest_weights():
    linear, x = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5), torch.randn(3, 8)
    linear.weight_orig.data *= 2  # as an optimizer's step would
    layer = BlockSparseLinear.from_dense(linear, 4)
    torch.testing.assert_close(layer(x), linear(x))
    prune.l1_unstructured(layer, "weight", 0.75).weight_orig.data *= 2
    torch.testing.assert_close(layer.to_dense()(x), layer(x))


def test_layers_of_one_size_each_use_their_own_layout():
    x = torch.randn(3, 8)
    for stored in [[1, 0], [0, 1]], [[0, 1], [1, 0]]:
        layer = BlockSparseLinear(8, 8, ps.Layout.from_block_mask(stored, 4))
        torch.testing.assert_close(layer(x), layer.to_dense()(x))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: BlockSparseLinear(8, 9, identity_layout()), ValueError, r"\(9, 8\), got Layout"),
        (lambda: BlockSparseLinear(8, 8, P.causal()), TypeError, "layout must be a Layout"),
        (lambda: BlockSparseLinear(8.0, 8, identity_layout()), TypeError, "in_features"),
        (
            lambda: BlockSparseLinear(8, 8, ps.Layout.from_pattern([P.full()], (8, 8), 4)),
            ValueError,
            "one matrix",
        ),
        (lambda: BlockSparseLinear(8, 8, identity_layout(), dtype=torch.int8), TypeError, "dtype"),
        (lambda: BlockSparseLinear(8, 8, identity_layout())(torch.ones(2, 7)), ValueError, "7"),
        (lambda: BlockSparseLinear.from_dense(nn.ReLU(), 4), TypeError, "nn.Linear, got ReLU"),
        (lambda: BlockSparseLinear.from_dense(nn.Linear(8, 8), 0), ValueError, "block"),
        (lambda: BlockSparseLinear.from_dense(nn.Linear(8, 8), 4, 10), ValueError, "density"),
        (lambda: BlockSparseLinear.from_dense(nn.Linear(8, 8), 4, math.nan), ValueError, "density"),
        (lambda: BlockSparseLinear.from_dense(nn.Linear(8, 8).to("meta"), 4), ValueError, "meta"),
        (lambda: BlockSparseLinear.from_dense(nn.Linear(8, 8), 2**20), ValueError, "limit"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
