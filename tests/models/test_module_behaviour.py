"""The layers are ordinary modules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense


def build(dropout=0.0):
    layout = ps.Layout.from_pattern(P.band(3, 2), (18, 16), 4)
    return nn.Sequential(
        ps.nn.BlockSparseAttention(16, 2, P.sliding_window(4), dropout=dropout),
        ps.nn.BlockSparseLinear(16, 18, layout),
        nn.ReLU(inplace=True),
    )


def gradients(model, out):
    model.zero_grad()
    out.float().square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_after_pruning_is_equal_and_independent(duplicate):
    model, x = build(), torch.randn(2, 9, 16)
    ps.pruning.prune(model, None, 0.4)
    expected = model(x)
    other = duplicate(model)
    assert other[1].layout == model[1].layout
    assert torch.equal(other(x), expected)
    ps.pruning.prune(other, None, 0.1)
    nn.init.zeros_(other[1].weight)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_another_dtype(dtype):
    model, x = build(), torch.randn(2, 9, 16)
    expected, layout = model(x), model[1].layout
    out = model.to(dtype)(x.to(dtype))
    assert out.dtype == dtype and model[1].layout == layout
    dense.assert_close(out.float(), expected, slack=1 if dtype == torch.float64 else 4000)


def test_built_and_run_on_meta_and_then_given_memory():
    with torch.device("meta"):
        model = build()
    assert model(torch.empty(2, 9, 16, device="meta")).shape == (2, 9, 18)
    layer = model.to_empty(device="cpu")[1]
    layer.reset_parameters()
    assert torch.equal(layer.to_dense().weight != 0, build()[1].layout.to_dense_mask())


@pytest.mark.parametrize("training", [True, False])
def test_autocast_computes_in_low_precision_and_keeps_float32_gradients(training):
    model, x = build(), torch.randn(2, 9, 16)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(training):
        out = model(x)
        assert model[1](x).dtype == torch.bfloat16
    dense.assert_close(out, expected)
    if training:
        for grad, wanted in zip(gradients(model, out), gradients(model, expected)):
            assert grad.dtype == torch.float32
            dense.assert_close(grad.bfloat16(), wanted, slack=4)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_repeats_the_dropout(reentrant):
    model, x = build(dropout=0.5), torch.randn(2, 9, 16, requires_grad=True)
    torch.manual_seed(1)
    expected = gradients(model, model(x))
    torch.manual_seed(1)
    grads = gradients(model, checkpoint(model, x, use_reentrant=reentrant))
    assert all(map(torch.equal, grads, expected))


def test_training_after_pruning_and_running_in_inference_mode():
    model, x = build(), torch.randn(2, 9, 16)
    with torch.inference_mode():
        ps.pruning.prune(model, None, 0.2)
        expected = model(x)
    out = model(x)
    assert torch.equal(out, expected)
    assert gradients(model, out)[-2].any()


def test_functional_call_uses_the_given_weight():
    layer, x = build()[1], torch.randn(3, 16)
    out = torch.func.functional_call(layer, {"weight": 2 * layer.weight}, x)
    torch.testing.assert_close(out, 2 * layer(x) - layer.bias)
