"""What the CPU would refuse or mask, under PopTorch, where a compiled program cannot raise."""

import copy

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

INF = float("inf")


@pytest.fixture(params=["ipu", "portable"])
def each_backend(request, target):
    target = copy.copy(target)
    target.backend = request.param
    return target


def attend(pattern, **fixed):
    return lambda x, **options: ps.attention(x, x, x, pattern, **fixed, **options)


@pytest.mark.parametrize(
    "pattern, select, offset",
    [
        (P.sliding_window(200), ps.TopK(96), 0),
        (P.causal() & P.strided(8), ps.TopK(24, (1, 4), 5, 2), 0),
        (P.causal() & P.documents([5, 295]), ps.TopK(96), 0),
        ([P.causal(), P.sliding_window(200)], ps.TopK(96), 0),
        (P.causal(), ps.TopK(192, 64), 5),
    ],
    ids=["window", "gaps", "documents", "one head", "offset"],
)
def test_a_budget_that_the_cpu_refuses_is_refused_while_tracing(target, pattern, select, offset):
    x, call = torch.randn(1, 2, 300, 4), attend(pattern, select=select, q_offset=offset)
    for run in (call, lambda x: target.run(call, [x])):
        with pytest.raises(ValueError, match="first and local"):
            run(x)


def test_heads_count_against_one_budget_only_if_they_share_it(target):
    x, patterns = torch.randn(1, 2, 40, 4), [P.causal(), P.sliding_window(9)]

    def call(x, shared=False):
        select = ps.TopK(8, (1, 4), 1, 1, shared=shared)
        return ps.attention(x, x[:, :1], x[:, :1], patterns, select=select)

    dense.assert_close(target.run(call, [x])[0], call(x))
    with pytest.raises(ValueError, match="first and local"):
        target.run(call, [x], shared=True)


@pytest.mark.parametrize(
    "pattern",
    [P.strided(2), [P.sliding_window(9) | P.global_tokens([0, 20]), P.documents([30])]],
    ids=["many runs of keys", "a few runs, or none"],
)
@pytest.mark.parametrize("masks", [{}, {"key_mask": torch.arange(40)[None] > 2}], ids=len)
def test_top_k_sees_the_keys_that_the_pattern_keeps(each_backend, pattern, masks):
    x, call = torch.randn(1, 2, 40, 4), attend(pattern, select=ps.TopK(12, (1, 4), 1, 1))
    dense.assert_close(each_backend.run(call, [x], **masks)[0], call(x, **masks))


def test_the_least_budget_serves_a_mask_that_is_known_while_tracing(target):
    x, call = torch.randn(1, 1, 40, 4), attend(P.causal(), select=ps.TopK(12, (1, 4), 4, 4))
    dense.assert_close(target.run(call, [x])[0], call(x))


@pytest.mark.parametrize("name", ["key_mask", "segment_ids"])
def test_a_mask_that_is_data_needs_the_safe_budget(target, name):
    x, options = torch.randn(1, 1, 40, 4), {name: (torch.arange(40)[None] >= 5).int()}
    small, safe = (attend(P.causal(), select=ps.TopK(n, (1, 4), 4, 4)) for n in (12, 16))
    with pytest.raises(ValueError, match="raise keys to 16"):
        target.run(small, [x], **options)
    dense.assert_close(target.run(safe, [x], **options)[0], safe(x, **options))


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_gaps_in_a_key_mask_that_exceed_the_budget_give_nan(target, in_two_steps):
    def call(x, key_mask):
        select = ps.TopK(16, (1, 4), 4, 4)
        if in_two_steps:
            select = select.choose(x, x, P.causal(), key_mask=key_mask)
        return ps.attention(x, x, x, P.causal(), key_mask=key_mask, select=select)

    x, key_mask = torch.randn(1, 1, 40, 4), torch.arange(40)[None] % 4 == 0
    with pytest.raises(ValueError, match="first and local"):
        call(x, key_mask)
    assert target.run(call, [x], key_mask=key_mask)[0].isnan().all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32])
@pytest.mark.parametrize("select", [None, ps.TopK(16, (1, 4), 2, 0)])
def test_an_additive_integer_key_mask_gives_nan(each_backend, dtype, select):
    x, kept = torch.randn(2, 1, 20, 4), (torch.arange(20) < torch.tensor([[20], [13]])).to(dtype)
    call = attend(P.causal(), select=select)
    assert each_backend.run(call, [x], key_mask=(kept - 1) * 100)[0].isnan().all()
    dense.assert_close(each_backend.run(call, [x], key_mask=kept)[0], call(x, key_mask=kept))


def test_pooled_keys_of_another_cache_are_not_used(target):
    select, (q, k) = ps.TopK(16, (1, 4), 2, 0), torch.randn(2, 1, 1, 40, 4)

    def choose(q, k):
        return select.choose(q, k, P.causal(), summaries=select.summarise(q)).indices

    found = target.run(choose, [q, k])[0].long().sort().values
    assert torch.equal(found, select.choose(q, k, P.causal()).indices.sort().values)


class Masked(torch.nn.Module):
    def __init__(self, name, mask):
        super().__init__()
        self.name = name
        self.register_buffer("mask", mask)

    def forward(self, x):
        return ps.attention(x, x, x, P.full(), **{self.name: self.mask})


@pytest.mark.parametrize(
    "name, mask",
    [
        ("bias", torch.full((20, 20), -INF).triu(1) + 0.5),
        ("relative_bias", torch.tensor([[0.5, 1.0, -INF]])),
        ("sinks", torch.tensor([-INF, 1.0])),
    ],
)
def test_minus_infinity_in_a_half_buffer_masks(each_backend, name, mask):
    x = torch.randn(1, 2, 20, 8).half()
    out, _ = each_backend.run(Masked(name, mask).half(), [x])
    dense.assert_close(out, Masked(name, mask.double())(x.double()), 4)


def test_minus_infinity_in_half_scores_masks(each_backend):
    x, kept = torch.randn(20, 20).half(), torch.rand(20, 20) < 0.5
    layout = ps.Layout.from_pattern(P.full(), (20, 20), 8)
    out, _ = each_backend.run(
        lambda x: ps.BlockSparseTensor.from_dense(x, layout).softmax().to_dense(),
        [x.masked_fill(~kept, -INF)],
    )
    dense.assert_close(out, dense.softmax(x.double(), kept), 4)


def test_nan_in_a_half_bias_shows(target):
    bias = torch.zeros(20, 20).index_fill(0, torch.tensor(3), float("nan"))
    out, _ = target.run(Masked("bias", bias).half(), [torch.randn(1, 1, 20, 8).half()])
    assert out.isnan().any(3).flatten().tolist() == [n == 3 for n in range(20)]
