"""Whole models compile to one graph."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._torch import versions

pytestmark = pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")


def linear(shift):
    return ps.nn.BlockSparseLinear(
        16, 16, ps.Layout.from_block_mask(torch.eye(4).roll(shift, 0), 4)
    )


def assert_same(fast, model, x):
    outs = fast(x), model(x)
    grads = [torch.autograd.grad(out.square().sum(), list(model.parameters())) for out in outs]
    torch.testing.assert_close(*zip(outs, grads))


def test_twenty_lengths_through_layers_of_different_layouts():
    attention = ps.nn.BlockSparseAttention(16, 4, P.sliding_window(5), num_kv_heads=2)
    model = torch.nn.Sequential(linear(1), attention, linear(2))
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(model, fullgraph=True, backend=counter)
    for length in range(1, 140, 7):
        assert_same(fast, model, torch.randn(2, length, 16))
    assert counter.frame_count <= 3


def test_a_compiled_layer_follows_a_new_layout():
    layer, x = linear(0), torch.randn(3, 16)
    fast = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_same(fast, layer, x)
    denser = ps.nn.BlockSparseLinear(16, 16, ps.Layout.from_pattern(P.causal(), (16, 16), 4))
    for other in (linear(1), denser):
        layer.load_state_dict(other.state_dict())
        assert_same(fast, layer, x)
        with torch.no_grad():
            torch.testing.assert_close(fast(x), other(x))


def test_a_copied_layer_calls_its_own_function():
    class Window:
        size = 2

        def __call__(self, i, j):
            return (i - j).abs() < self.size

    window = Window()
    layer = ps.nn.BlockSparseAttention(16, 2, P.from_function(window))
    twin, x = copy.deepcopy(layer), torch.randn(1, 9, 16)
    window.size = 4
    for model in (layer, twin):
        assert_same(torch.compile(model, fullgraph=True, backend="aot_eager"), model, x)


def test_band_part():
    x = torch.randn(2, 5, 6)
    fast = torch.compile(lambda x: ps.band_part(x, 1, 2), fullgraph=True, backend="aot_eager")
    assert torch.equal(fast(x), x.triu(-1).tril(2))
