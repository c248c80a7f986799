"""bfloat16, which some instruction sets multiply in pairs and the others widen."""

import pytest
import torch
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import _backends, _native
from popsparse_py import patterns as P
from popsparse_py._backends import cpu

from support import dense, properties
from support.problems import Problem

SETS = _native.instruction_sets()
IN_PAIRS = [name for name in SETS if name == "wide" or name.endswith("bf16")]
in_pairs = pytest.mark.parametrize("kernels", IN_PAIRS, indirect=True)


def assert_as_accurate_as_torch(ours, torchs, shapes):
    """The result and each gradient, against float64."""
    inputs = [torch.randn(shape).bfloat16() for shape in shapes]
    upstream = torch.randn(ours(*inputs).shape).bfloat16()

    def results(fn, dtype):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = fn(*leaves)
        return [x.double() for x in (out, *torch.autograd.grad(out, leaves, upstream.to(dtype)))]

    found = results(ours, torch.bfloat16), results(torchs, torch.bfloat16)
    for own, other, exact in zip(*found, results(torchs, torch.float64)):
        assert (own - exact).norm() <= 2 * (other - exact).norm()


@pytest.mark.parametrize("block", [4, 16, (32, 6)], ids=str)
def test_products_are_as_accurate_as_torch_s(kernels, block):
    layout = ps.Layout.from_pattern(P.band(300, 300), (100, 700), block)
    assert_as_accurate_as_torch(
        lambda values, x: x @ ps.BlockSparseTensor(values, layout).mT,
        lambda values, x: x @ dense.to_matrices(values, layout).T,
        [(layout.num_blocks, *layout.block), (70, 700)],
    )


@pytest.mark.parametrize("block", [None, (1, 16), (1, 37), (64, 20)], ids=str)
def test_attention_is_as_accurate_as_torch_s(kernels, block):
    shape, mask = (1, 1, 301, 48), torch.ones(301, 301, dtype=torch.bool).tril()
    select = None
    if block is not None:
        lists = torch.randint(301 // block[1], (1, 1, -(-301 // block[0]), 5))
        select = ps.Selection(lists * torch.tensor([0, 1, 1, 1, 1]), block)  # so no row is empty
        mask = mask & dense.selected(select, torch.empty(shape), torch.empty(shape))
    assert_as_accurate_as_torch(
        lambda *qkv: ps.attention(*qkv, P.causal(), select=select),
        lambda *qkv: functional.scaled_dot_product_attention(*qkv, attn_mask=mask),
        [shape] * 3,
    )


@in_pairs
@pytest.mark.parametrize("check", properties.ALL)
def test_equals_dense(kernels, check):
    for seed in range(15):
        problem = Problem(kernels, seed)
        problem.dtype = torch.bfloat16
        check(problem)


@in_pairs
@pytest.mark.parametrize("block, depth", [(None, 33), ((1, 16), 64), ((2, 35), 7), ((40, 3), 40)])
def test_hidden_keys_stay_out_of_their_neighbours_pairs(kernels, set_threads, block, depth):
    set_threads(3)
    q, k, v = torch.randn(3, 1, 1, 451, depth).bfloat16()
    options = {"key_mask": torch.rand(1, 451) < 0.9, "softcap": 4.0}
    for x in (k, v):
        x.masked_fill_(~options["key_mask"][..., None], float("nan"))
    if block is not None:
        lists = torch.randint(451 // block[1] + 1, (1, 1, -(-451 // block[0]), 6))
        options["select"] = ps.Selection(lists, block)
    kept = torch.ones(451, 451, dtype=torch.bool).tril().triu(-300)
    dense.assert_matches(
        kernels,
        lambda *x: ps.attention(*x, P.sliding_window(301), **options),
        lambda *x: dense.attention(*x, kept, **options),
        [q, k, v],
    )


@pytest.mark.parametrize("name", IN_PAIRS)
def test_the_sets_with_dot_products_use_them(name, monkeypatch):
    """Those take a subnormal operand as zero, which tells them from widening."""
    layout = ps.Layout.from_pattern(P.full(), (32, 32), 16)
    tiny, huge = (torch.full((1, 1, 32, 32), x).bfloat16() for x in (2.0**-130, 2.0**120))
    every_block = ps.Selection(torch.arange(2).expand(1, 1, 32, 2), (1, 16))

    def products(instruction_set):
        monkeypatch.setitem(_backends._loaded, "cpu", cpu.CpuKernels(instruction_set))
        scores = [
            ps.attention(tiny, huge, huge, P.full(), select=select, return_lse=True)[1]
            for select in (None, every_block)
        ]
        return [
            ps.BlockSparseTensor.from_dense(huge[0, 0], layout) @ tiny[0, 0],
            ps.masked_matmul(huge[0, 0], tiny[0, 0], layout).values,
            *(lse - torch.tensor(32.0).log() for lse in scores),
        ]

    widening = next(other for other in SETS if other not in IN_PAIRS)
    assert all((x.abs() < 1e-5).all() for x in products(name))
    assert all((x > 1e-3).all() for x in products(widening))
