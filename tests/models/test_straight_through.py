"""The gradient that a frozen int8 layer passes on request."""

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py._compat import versions


def frozen(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(10, 7, dtype=dtype))
    ps.sparsify(model, (2, 4), 0.5)
    ps.quantize(model)
    model[0].scale.requires_grad_(False)
    model[0].straight_through = True
    return model[0]


def assert_gradients_are_the_float_layers(run, layer, x):
    dense, out = layer.to_dense().float(), run(x)
    with torch.no_grad():
        assert torch.equal(out, layer(x))
    upstream, wide = torch.randn_like(out), x.detach().float().requires_grad_()
    ours = torch.autograd.grad(out.mul_(2), [x, layer.bias], upstream)
    theirs = torch.autograd.grad(dense(wide) * 2, [wide, dense.bias], upstream.float())
    tolerance = 8 * torch.finfo(x.dtype).eps
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0, 3)])
def test_it_is_that_of_the_rounded_weights(batch, dtype):
    layer, x = frozen(dtype), torch.randn(*batch, 10, dtype=dtype, requires_grad=True)
    assert_gradients_are_the_float_layers(layer, layer, x)


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
def test_it_compiles():
    layer, x = frozen(), torch.randn(2, 3, 10, requires_grad=True)
    compiled = torch.compile(lambda x: layer(x) + 0, backend="aot_eager", fullgraph=True)
    assert_gradients_are_the_float_layers(compiled, layer, x)


def test_a_scale_that_trains_is_still_refused():
    layer = frozen()
    layer.scale.requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient"):
        layer(torch.randn(3, 10)).sum().backward()
