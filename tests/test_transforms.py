"""Transforms and tracers see only torch's ops, so no native kernel may run unseen under one."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions

from support import dense

LAYOUT = ps.Layout.from_pattern(P.band(3, 1), (8, 8), 4)
MASK = LAYOUT.to_dense_mask()
WEIGHTS = ps.BlockSparseTensor.from_dense(torch.arange(64.0).view(8, 8).double(), LAYOUT)
MATRIX = WEIGHTS.to_dense()
OPERATIONS = {
    "product": (lambda x: WEIGHTS @ x, lambda x: MATRIX @ x),
    "sampled": (lambda x: ps.masked_matmul(x, x, LAYOUT).to_dense(), lambda x: x @ x * MASK),
    "softmax": (
        lambda x: ps.BlockSparseTensor.from_dense(x, LAYOUT).softmax().to_dense(),
        lambda x: x.masked_fill(~MASK, -torch.inf).softmax(-1),
    ),
    "attention": (
        lambda x: ps.attention(x, x, x, P.band(3, 1), scale=1),
        lambda x: (x @ x.mT).masked_fill(~MASK, -torch.inf).softmax(-1) @ x,
    ),
}
each_operation = pytest.mark.parametrize("ours, expected", OPERATIONS.values(), ids=OPERATIONS)


def sample():
    return torch.randn(1, 1, 8, 8, dtype=torch.float64)


def forward_mode(function, x, y):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, y)
        return forward_ad.unpack_dual(dual + function(dual)).tangent


TRANSFORMS = {
    "forward mode": forward_mode,
    "jvp": lambda f, x, y: torch.func.jvp(f, (x,), (y,))[1],
    "grad": lambda f, x, y: torch.func.grad(lambda x: (f(x) * y).sum())(x),
    "vmap": lambda f, x, y: torch.vmap(f)(torch.stack([x, y])),
    "make_fx": lambda f, x, y: make_fx(f)(x)(y),
}


@each_operation
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_transform_equals_that_of_the_dense_operation(transform, ours, expected):
    x, y = sample(), sample()
    dense.assert_close(transform(ours, x, y), transform(expected, x, y))
    assert ps.backend_for(x) == "cpu"


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
@pytest.mark.parametrize("name", ["jvp", "grad", "vmap"])
def test_a_transform_inside_a_compiled_function(name):
    x, y, (ours, expected) = sample(), sample(), OPERATIONS["attention"]
    compiled = torch.compile(TRANSFORMS[name], backend="aot_eager")
    dense.assert_close(compiled(ours, x, y), TRANSFORMS[name](expected, x, y))


@each_operation
def test_a_transform_of_the_backward_pass_alone_is_refused(ours, expected):
    x = sample().requires_grad_()
    out = ours(x)
    with pytest.raises(RuntimeError, match="its forward pass did not"):
        forward_mode(lambda grad: torch.autograd.grad(out, x, grad)[0], sample(), sample())


@each_operation
@pytest.mark.filterwarnings("ignore")
def test_jit_tracing_is_refused(ours, expected):
    with pytest.raises(RuntimeError, match=r"use torch\.export or torch\.compile"):
        torch.jit.trace(ours, sample())


@pytest.mark.skipif(not versions.HAS_EXPORT, reason="needs torch 2.7 or later")
def test_an_exported_model_equals_the_eager_one():
    model = torch.nn.Sequential(
        ps.nn.BlockSparseAttention(8, 2, P.sliding_window(5)), ps.nn.BlockSparseLinear(8, 8, LAYOUT)
    )
    x, y = torch.randn(2, 3, 20, 8)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(y), model(y))


def test_second_derivatives_of_fused_attention_are_refused_and_portable_has_them():
    def hessian(function):
        return torch.autograd.functional.hessian(lambda x: function(x).sum(), x)

    x, (ours, expected) = sample(), OPERATIONS["attention"]
    with pytest.raises(RuntimeError, match="no second derivative"):
        hessian(ours)
    with ps.use_backend("portable"):
        dense.assert_close(hessian(ours), hessian(expected))
    x.requires_grad_()
    dense.assert_close(
        *(torch.autograd.grad(f(x).sum(), x, create_graph=True)[0] for f in (ours, expected))
    )
