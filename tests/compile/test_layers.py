"""Whole models compile to one graph."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.func import functional_call

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions

from support import torch_functions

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


def test_a_compiled_layer_follows_a_layout_that_is_written_in_place_or_lent():
    layer, x = linear(0), torch.randn(3, 16)
    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(layer, fullgraph=True, backend=counter)
    fast(x)
    written, lent = linear(1), linear(2)
    for key, entry in layer.state_dict().items():
        entry.copy_(written.state_dict()[key])
    torch.testing.assert_close(fast(x), written(x))
    assert counter.frame_count == 1
    whole = versions.TORCH_VERSION > (2, 4)  # which breaks the graph at any `functional_call`
    call = torch.compile(lambda *given: functional_call(*given), fullgraph=whole, backend="eager")
    torch.testing.assert_close(call(layer, lent.state_dict(), x), lent(x))


@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_inference_is_one_operator_that_still_checks_the_layout(int8):
    layers = torch.nn.ModuleList(map(linear, range(3)))
    if int8:
        ps.quantize(layers)
    layer, written, lent = layers
    x, counter = torch.randn(1, 3, 16), CompileCounterWithBackend("eager")
    fast = torch.compile(lambda layer: layer(x), fullgraph=True, backend=counter)
    for each in layers:  # they share a graph
        torch.testing.assert_close(fast(each), each(x))
    for key, entry in layer.state_dict().items():
        entry.copy_(written.state_dict()[key])
    torch.testing.assert_close(fast(layer), written(x))
    (graph,) = counter.graphs
    assert sum("popsparse_py" in str(node.target) for node in graph.graph.nodes) == 1

    layer.get_buffer("layout").copy_(lent.get_buffer("layout"))
    with pytest.raises(RuntimeError, match="buffers were overwritten"):
        fast(layer)
    layer.load_state_dict(written.state_dict())
    expected = lent(x)
    layer.weight, layer.bias, layer.layout = lent.weight, lent.bias, lent.get_buffer("layout")
    if int8:
        layer.scale = lent.scale
    torch.testing.assert_close(fast(layer), expected)


def test_a_compiled_function_can_read_a_layers_layout_and_parameters():
    def scaled(layer, x):
        scale = sum(parameter.sum() for parameter in layer.parameters())
        return ps.BlockSparseTensor(layer.weight, layer.layout) @ x * scale

    layer, x = linear(1), torch.randn(16, 3)
    fast = torch.compile(scaled, fullgraph=True, backend="eager")
    torch.testing.assert_close(fast(layer, x), scaled(layer, x))


def test_pruning_between_a_compiled_forward_and_its_backward_is_named():
    layer = linear(0)
    loss = torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.randn(3, 16)).sum()
    ps.pruning.prune(layer, None, 0.1)
    with pytest.raises(RuntimeError, match="layout changed"):
        loss.backward()


@pytest.mark.parametrize("name", torch_functions.CASES)
def test_torchs_functions_on_a_sparse_tensor(name):
    # Older versions of Dynamo pass no method of a tensor to `__torch_function__`.
    whole = name != "methods" or versions.TORCH_VERSION >= (2, 6)
    torch_functions.check(name, lambda f: torch.compile(f, fullgraph=whole, backend="aot_eager"))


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
