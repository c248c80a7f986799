"""The kernels for RMSNorm, the gated MLP and the projections with RoPE, on each instruction set."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import _native
from popsparse_py._backends.cpu import CpuKernels


@pytest.fixture(params=_native.instruction_sets())
def kernels(request):
    return CpuKernels(request.param)


def int8_layers(*sizes):
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    ps.quantize(model, dense=True)
    return model, [(*x._operands()[:3], x._operands()[3]._index) for x in model]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(7,), (0, 8), (1, 3, 33), (700, 48)])
def test_rms_norm(kernels, shape, dtype, set_threads):
    set_threads(2)
    x, weight = torch.randn(shape).to(dtype), torch.randn(shape[-1]).to(dtype)
    wide = x.double()
    expected = wide * (wide.square().mean(-1, keepdim=True) + 0.1).rsqrt() * (weight.double() + 1)
    torch.testing.assert_close(kernels.rms_norm(x, weight, 0.1, 1), expected.to(dtype))


@pytest.mark.parametrize("rows", [0, 1, 20, 800, 3100])
@pytest.mark.parametrize("is_gelu", [False, True])
@torch.no_grad()
def test_gated_mlp(kernels, rows, is_gelu, set_threads):
    set_threads(2)
    (gate, up, down), operands = int8_layers((16, 21), (16, 21), (21, 5))
    x = torch.randn(rows, 16) * torch.logspace(-1, 3, rows)[:, None]
    gates = functional.gelu(gate(x), approximate="tanh") if is_gelu else functional.silu(gate(x))
    terms = (1.5957691216, 0.0713548163) if is_gelu else (1, 0)
    found, expected = kernels.gated_mlp(operands, x, *terms), down(gates * up(x))
    assert found.shape == expected.shape
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    # Now and then, the last bit of an activation decides how it is rounded to int8.
    assert (errors < 0.05).all() and (errors > 1e-4).sum() <= rows // 100


@pytest.mark.parametrize("batch, length, tables", [(1, 1, 1), (3, 7, 1), (2, 450, 2), (2, 0, 2)])
@torch.no_grad()
def test_rotary_projection(kernels, batch, length, tables, set_threads):
    set_threads(2)
    layers, operands = int8_layers((16, 18), (16, 6), (16, 12))
    x, (cos, sin) = torch.randn(batch, length, 16), torch.randn(2, tables, length, 6)
    expected = [layer(x).unflatten(2, (-1, 6)).transpose(1, 2) for layer in layers]
    for n, heads in enumerate(expected[:2]):
        turned = torch.cat([-heads[..., 3:], heads[..., :3]], 3)
        expected[n] = heads * cos[:, None] + turned * sin[:, None]
    torch.testing.assert_close(list(kernels.rotary_projection(operands, x, cos, sin)), expected)


def test_sizes_that_do_not_fit_are_refused(kernels):
    with pytest.raises(ValueError, match="do not fit"):
        kernels.gated_mlp(int8_layers((4, 8), (4, 9), (8, 4))[1], torch.ones(1, 4), 1, 0)
    with pytest.raises(ValueError, match="the input must have the shape"):
        kernels.gated_mlp(int8_layers((4, 8), (4, 8), (8, 4))[1], torch.ones(1, 5), 1, 0)
    x, table = torch.ones(1, 1, 4), torch.ones(1, 1, 4)
    with pytest.raises(ValueError, match="do not fit"):
        kernels.rotary_projection(int8_layers((4, 8), (4, 6), (4, 4))[1], x, table, table)
    with pytest.raises(ValueError, match="the input must have the shape"):
        kernels.rms_norm(torch.ones(2, 4), torch.ones(5), 0.1, 0)


@torch.no_grad()
def test_layers_that_round_their_input_differently_do_not_share_it(kernels):
    layers, operands = int8_layers((128, 32), (128, 32), (128, 32), (32, 8))
    narrow = nn.Sequential(ps.nn.BlockSparseLinear.from_dense(nn.Linear(128, 32), (16, 16)))
    ps.quantize(narrow)
    operands[1] = (*narrow[0]._operands()[:3], narrow[0]._operands()[3]._index)
    x, ones = torch.randn(1, 40, 128), torch.ones(1, 40, 32)
    heads = kernels.rotary_projection(operands[:3], x, ones, 0 * ones)
    for found, layer in zip(heads, (layers[0], narrow, layers[2])):
        assert torch.equal(found[:, 0], layer(x))
    found = kernels.gated_mlp([*operands[:2], operands[3]], x, 0, 0)  # the activation halves
    assert torch.equal(found, layers[3](layers[0](x) / 2 * narrow(x)))
