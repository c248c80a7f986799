"""Gradients that arrive in an unusual form, or that would be needlessly large."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions

from support import dense

LAYOUT = ps.Layout.from_pattern(P.band(3, 1), (12, 12), 4)
MASK = LAYOUT.to_dense_mask()
OPERATIONS = {
    "product": (
        lambda x: ps.BlockSparseTensor.from_dense(x, LAYOUT) @ x,
        lambda x: (x * MASK) @ x,
    ),
    "sampled": (
        lambda x: ps.masked_matmul(x, x, LAYOUT).values,
        lambda x: dense.to_values(x @ x, LAYOUT),
    ),
    "softmax": (
        lambda x: ps.BlockSparseTensor.from_dense(x, LAYOUT).softmax().values,
        lambda x: dense.to_values(dense.softmax(x, MASK), LAYOUT),
    ),
    "attention": (
        lambda x: ps.attention(x, x, x, LAYOUT),
        lambda x: dense.attention(x, x, x, MASK),
    ),
    "lse": (
        lambda x: ps.attention(x, x, x, LAYOUT, return_lse=True)[1],
        lambda x: dense.attention(x, x, x, MASK, return_lse=True)[1],
    ),
}


def through(loss):
    return lambda out, x: torch.autograd.grad(loss(out), x)[0]


def batched(out, x):
    upstream = torch.arange(3.0 * out.numel()).view(3, *out.shape).cos().to(out)
    return torch.autograd.grad(out, x, upstream, is_grads_batched=True)[0]


GRADIENTS = {
    "lazy zeros": through(lambda out: out.sgn().sum()),
    "expanded": through(torch.sum),
    "lazily negated": lambda out, x: torch.autograd.grad(
        out, x, torch.complex(out.detach(), out.detach().cos()).conj().imag
    )[0],
    "batched": batched,
}


@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
@pytest.mark.parametrize("ours, expected", OPERATIONS.values(), ids=OPERATIONS)
def test_an_upstream_gradient_gives_what_dense_torch_gives(gradient, ours, expected):
    x = torch.randn(1, 1, 12, 12, dtype=torch.float64, requires_grad=True)
    dense.assert_close(gradient(ours(x), x), gradient(expected(x), x))


@pytest.mark.parametrize("name", ["attention", "lse"])
def test_a_sparse_upstream_gradient(name):
    x, (ours, expected) = torch.randn(1, 1, 12, 12).double().requires_grad_(), OPERATIONS[name]
    places = torch.zeros(1, dtype=torch.int64).expand(ours(x).shape)
    sparse = through(lambda out: out.gather(2, places, sparse_grad=True).sum())
    plain = through(lambda out: out.gather(2, places).sum())
    dense.assert_close(sparse(ours(x), x), plain(expected(x), x))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_nan_that_flows_back_from_an_empty_row_s_lse_goes_no_further(backend):
    for queries in (2, 12):
        x = torch.randn(2, 1, queries, 4, requires_grad=True)
        key_mask = torch.tensor([[True], [False]]).expand(2, queries)
        with ps.use_backend(backend):
            _, lse = ps.attention(x, x, x, P.full(), key_mask=key_mask, return_lse=True)
        (grad,) = torch.autograd.grad(lse.square().sum(), x)
        assert grad[0].isfinite().all() and grad[0].any() and not grad[1].any()


class LargestTensor(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for x in tree_flatten(result)[0]:
            if isinstance(x, torch.Tensor):
                self.bytes = max(self.bytes, x.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("shape", [(2, 1, 4096), (1, 4096, 1), (4096,)])
def test_a_learnt_bias_takes_no_more_memory_after_expand(shape):
    x, learnt = torch.randn(1, 2, 4096, 4), torch.randn(shape, requires_grad=True)
    results = []
    for expand in (lambda bias: bias, lambda bias: bias.expand(1, 2, 4096, 4096)):
        with LargestTensor() as largest:
            out = ps.attention(x, x, x, P.sliding_window(8), bias=expand(2 * learnt))
            results.append((torch.autograd.grad(out.sum(), learnt)[0], largest.bytes))
    torch.testing.assert_close(*results)


def test_a_relative_bias_takes_memory_linear_in_the_length():
    x, table = torch.randn(1, 2, 2048, 4), torch.randn(2, 4095, requires_grad=True)
    with LargestTensor() as largest:
        ps.attention(x, x, x, P.causal(), relative_bias=table).sum().backward()
    assert largest.bytes <= x.numel() * 4


def test_keys_of_one_sample_are_not_copied_for_the_others():
    q, k = torch.randn(64, 1, 1, 8), torch.randn(1, 1, 512, 8, requires_grad=True)
    with LargestTensor() as largest:
        ps.attention(q, k, k, P.full()).sum().backward()
    assert largest.bytes == k.numel() * 4


@pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_seed_gives_one_dropout_mask_eager_or_compiled_on_either_back_end(compiler):
    def attend(x):
        return ps.attention(x, x, x, LAYOUT, dropout_p=0.5)

    x, results = torch.randn(2, 2, 12, 4, requires_grad=True), []
    for backend in ("cpu", "portable"):
        for function in (attend, torch.compile(attend, backend=compiler, fullgraph=True)):
            torch.manual_seed(3)
            with ps.use_backend(backend):
                out = function(x)
            results.append((out, *torch.autograd.grad(out.square().sum(), x)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-5, atol=1e-5)
