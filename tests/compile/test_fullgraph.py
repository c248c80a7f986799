"""Every operation compiles to one graph, which equals the eager run."""

import copy
import gc
import operator
import pickle
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import popsparse_py as ps
from popsparse_py import _backends
from popsparse_py import patterns as P
from popsparse_py._compat import versions

from support import dense

pytestmark = pytest.mark.skipif(not versions.HAS_OPERATORS, reason="needs torch 2.4 or later")

LAYOUT = ps.Layout.from_pattern(P.band(5, 2), (13, 18), (4, 3))
GROUPED = ps.Layout.from_pattern([P.causal(), P.strided(3)], (13, 18), 4)


@pytest.fixture(params=["cpu", "portable"])
def backend(request):
    with ps.use_backend(request.param):
        yield


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, fullgraph=True, backend=backend, **options)


def values(layout, *batch):
    stored = torch.randn(*batch, layout.num_blocks, *layout.block)
    return stored.masked_fill(~dense.kept_slots(layout), float("nan"))


def qkv(queries=13, keys=18):
    return [torch.randn(2, 2, queries, 4), torch.randn(2, 1, keys, 4), torch.randn(2, 1, keys, 6)]


def assert_same(fast, eager, inputs, *constants):
    results = []
    for fn in (fast, eager):
        leaves = [x.detach().requires_grad_() for x in inputs]
        outs = fn(*leaves, *constants)
        outs = outs if isinstance(outs, tuple) else (outs,)
        loss = sum(
            (out.float() * torch.arange(out.numel()).view(out.shape).cos()).sum() for out in outs
        )
        results.append((outs, torch.autograd.grad(loss, leaves)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=2e-5)


def products(stored, x, y, layout):
    sparse = ps.BlockSparseTensor(stored, layout)
    return sparse @ x, y @ sparse, sparse.mT @ y.mT, x.mT @ sparse.mT, sparse @ x[0, 0, :, 0]


def steps(a, b, factor, layout):
    scores = ps.masked_matmul(a, b, layout)
    other = ps.BlockSparseTensor.from_dense(a[:, :1] @ b[:, :1], layout)
    mixed = (factor * scores - other / 2 + 3 * scores * factor).softmax()
    return mixed.to_dense(), (scores.mT + other.mT).softmax().values, scores.mT.to_dense()


@pytest.mark.parametrize("layout", [LAYOUT, GROUPED], ids=["plain", "grouped"])
def test_products(backend, layout):
    inputs = [values(layout), torch.randn(3, 2, 18, 5), torch.randn(3, 2, 7, 13)]
    assert_same(compiled(products), products, inputs, layout)


@pytest.mark.parametrize("layout", [LAYOUT, GROUPED], ids=["plain", "grouped"])
def test_attention_step_by_step(backend, layout):
    inputs = [torch.randn(3, 2, 13, 5), torch.randn(3, 2, 5, 18), torch.tensor(0.3)]
    assert_same(compiled(steps), steps, inputs, layout)


def attend_in_every_way(q, k, v, bias, key_mask, segments):
    local = P.sliding_window(4) | P.global_tokens(2)
    return (
        ps.attention(q, k, v, GROUPED, key_mask=key_mask, bias=bias.detach(), scale=0.3),
        ps.attention(q, k, v, local, segment_ids=segments, q_offset=8, k_offset=3),
        ps.attention(q, k, v, [P.causal(), ~local], key_mask=key_mask, bias=bias, q_offset=5),
        ps.attention(q, q, q, P.causal()),
        ps.attention(q, k, v, P.full()),
    )


def attention_arguments():
    segments = torch.randint(2, (2, 13)), torch.randint(2, (2, 18))
    return [*qkv(), torch.randn(2, 1, 18)], torch.randint(2, (2, 18)), segments


def test_attention(backend):
    assert_same(compiled(attend_in_every_way), attend_in_every_way, *attention_arguments())


def attend_with_options(q, k, v, scale, table, sinks, steps):
    learnt = {"scale": scale, "relative_bias": table, "sinks": sinks}
    first = ps.attention(q, k[:1], v[:1], P.full(), softcap=2.0, return_lse=True)
    second = ps.attention(q, k, v, P.band(9, 9), **learnt, q_offset=steps, return_lse=True)
    return (
        *ps.merge_attention([first[0], second[0]], [first[1], second[1]]),
        ps.attention(q, k, v, GROUPED, relative_bias=table, q_offset=5, k_offset=steps),
        ps.attention(q, k, v, GROUPED, relative_bias=table, q_offset=k.shape[2] - q.shape[2]),
        ps.attention(q, k, v, P.full(), sinks=sinks, return_lse=True)[0],
        ps.attention(q, k, v, P.full(), bias=scale.expand(1, 1), return_lse=True)[1],
    )


def option_inputs():
    return [*qkv(), torch.tensor(0.3), torch.randn(2, 7), torch.randn(2)]


def test_the_options_of_attention_with_no_new_graph_for_new_positions(backend):
    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(attend_with_options, counter)
    for steps in ([0, 5], [3, 3], [4, 1]):
        assert_same(fast, attend_with_options, option_inputs(), torch.tensor(steps))
    assert counter.frame_count == 1


def test_the_options_of_attention_under_inductor():
    fast = compiled(attend_with_options, "inductor")
    assert_same(fast, attend_with_options, option_inputs(), torch.tensor([2, 5]))


def test_inductor():
    def model(q, k, v, bias, key_mask, segments):
        scores = ps.masked_matmul(q, k.mT, GROUPED) * 0.5
        return *attend_in_every_way(q, k, v, bias, key_mask, segments), v.mT @ scores.softmax().mT

    assert_same(compiled(model, "inductor"), model, *attention_arguments())


def every_pattern():
    return [
        P.full(),
        P.band(2, -1) & P.nearly_diagonal(7),
        P.strided(3) | P.global_tokens([5, 1]) | P.global_tokens([]),
        P.block_diagonal(4) & ~P.documents([3, 0, 6]),
        P.prefix_lm(3) & P.fixed(4),
        P.random_blocks(16, 2, 3, seed=2**64 - 1),
        P.longformer(4, [0], 2),
        P.bigbird(16, 2, 1, 1, 1) & P.neighborhood_2d(4, 4, (3, 1)),
    ]


def test_every_pattern_built_inside_or_outside():
    def attend(x, outside):
        return ps.attention(x, x, x, every_pattern()), ps.attention(x, x, x, outside)

    assert_same(compiled(attend), attend, [torch.randn(1, 8, 16, 4)], every_pattern())


def test_each_function_pattern_keeps_its_own_function():
    def multiples(n):
        return P.from_function(lambda i, j: j % n == 0)

    def attend(x, pattern):
        return ps.attention(x, x, x, [P.causal() & pattern, ~pattern])

    fast = compiled(attend)
    stored = pickle.loads(pickle.dumps(P.from_function(operator.ge) | P.strided(2)))
    for pattern in [multiples(2), multiples(3), multiples(2) | copy.deepcopy(multiples(5)), stored]:
        assert_same(fast, attend, [torch.randn(1, 2, 12, 4)], pattern)


def test_backward_uses_the_mask_that_forward_had():
    kept = torch.rand(12) < 0.5
    pattern = P.from_function(lambda i, j: kept[j])
    x = torch.randn(1, 1, 12, 4, requires_grad=True)
    expected = torch.autograd.grad(ps.attention(x, x, x, pattern).sum(), x)
    out = compiled(lambda x: ps.attention(x, x, x, pattern))(x)
    kept.logical_not_()
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


@pytest.mark.parametrize("bias_requires_grad", [False, True])
def test_dropout_repeats_in_backward_and_follows_the_seed(backend, bias_requires_grad):
    bias = torch.zeros(24, requires_grad=bias_requires_grad)
    q, v = torch.zeros(1, 1, 24, 2), torch.eye(24)[None, None].requires_grad_()
    fast = compiled(lambda v: ps.attention(q, q, v, P.full(), bias=bias, dropout_p=0.25))
    torch.manual_seed(1)
    weights, later = fast(v), fast(v)
    torch.manual_seed(1)
    assert torch.equal(fast(v), weights) and not torch.equal(later, weights)
    torch.testing.assert_close(weights, (weights != 0) / 24 / 0.75)
    assert 0.15 < (weights == 0).float().mean() < 0.35
    upstream = torch.randn(weights.shape)
    torch.testing.assert_close(torch.autograd.grad(weights, v, upstream)[0], weights.mT @ upstream)


@pytest.mark.parametrize("dynamic", [None, True])
def test_twenty_lengths_compile_at_most_three_times(backend, dynamic):
    def attend(q, k, v):
        return ps.attention(q, k, v, P.sliding_window(5) | P.prefix_lm(q.shape[2] // 2))

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(attend, counter, dynamic=dynamic)
    for length in range(1, 140, 7):
        assert_same(fast, attend, qkv(length, length))
    assert counter.frame_count <= 3


def test_twenty_offsets_compile_at_most_three_times():
    def decode(q, k, v, position):
        return ps.attention(q, k, v, P.sliding_window(5), q_offset=position)

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(decode, counter)
    for position in range(20):
        assert_same(fast, decode, qkv(1, position + 1), position)
    # torch 2.4 also compiles for the first integer argument above 1 that it sees.
    assert counter.frame_count <= 3 + (versions.TORCH_VERSION == (2, 4))


def test_layouts_of_one_size_share_a_graph_but_not_their_blocks():
    def multiply(stored, x, layout):
        return x @ ps.BlockSparseTensor(stored, layout).mT

    counter = CompileCounterWithBackend("aot_eager")
    fast = compiled(multiply, counter)
    for shift in range(4):
        layout = ps.Layout.from_block_mask(torch.eye(4).roll(shift, 0), 2)
        assert_same(fast, multiply, [values(layout), torch.randn(3, 8)], layout)
    assert counter.frame_count == 1


def test_a_layout_lives_until_backward_and_no_longer():
    fast = compiled(lambda x, layout: ps.attention(x, x, x, layout))
    x = torch.randn(1, 1, 8, 4, requires_grad=True)
    expected = torch.autograd.grad(fast(x, ps.Layout.from_pattern(P.causal(), (8, 8), 4)).sum(), x)
    layout = ps.Layout.from_pattern(P.causal(), (8, 8), 4)
    out, index = fast(x, layout), weakref.ref(layout._index)
    del layout
    gc.collect()
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)
    del out
    gc.collect()
    assert index() is None


def test_sparse_tensors_go_in_and_come_out():
    sparse = ps.BlockSparseTensor(values(LAYOUT), LAYOUT)
    result = compiled(lambda sparse: sparse.mT.softmax())(sparse)
    assert result.layout == LAYOUT.T
    torch.testing.assert_close(result.to_dense(), sparse.mT.softmax().to_dense())


def test_a_sum_checks_its_layouts_on_every_call():
    def identity(shift):
        layout = ps.Layout.from_block_mask(torch.eye(2).roll(shift, 0), 1)
        return ps.BlockSparseTensor(torch.ones(2, 1, 1), layout)

    fast = compiled(lambda a, b: (a + b).to_dense())
    assert torch.equal(fast(identity(0), identity(0)), 2 * torch.eye(2))
    with pytest.raises(ValueError, match="same elements"):
        fast(identity(0), identity(1))


def test_autocast(backend):
    def model(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return ps.attention(q, k, v, LAYOUT), ps.masked_matmul(q, k.mT, LAYOUT) @ v

    inputs = qkv()
    assert {out.dtype for out in compiled(model)(*inputs)} == {torch.bfloat16}
    torch.testing.assert_close(compiled(model)(*inputs), model(*inputs))


def test_activation_checkpointing():
    def attend(x):
        return ps.attention(x.sin(), x, x, P.sliding_window(3))

    inside = compiled(lambda x: checkpoint(attend, x, use_reentrant=False))
    assert_same(inside, attend, [torch.randn(1, 2, 9, 4)])
    if versions.TORCH_VERSION == (2, 4):  # which cannot compile anything inside a checkpoint
        return
    fast = compiled(attend)
    assert_same(
        lambda x: checkpoint(fast, x, use_reentrant=False), attend, [torch.randn(1, 2, 9, 4)]
    )


def test_the_chosen_back_end_runs_forward_and_backward(monkeypatch):
    used = []

    class Recording:
        def __getattr__(self, name):
            used.append(name)
            return getattr(_backends.load("cpu"), name)

    def attend(x):
        return ps.attention(x, x, x, P.causal())

    def choose_inside(x):
        with ps.use_backend("cuda"):
            return attend(x)

    monkeypatch.setitem(_backends._loaded, "cuda", Recording())
    fast, x = compiled(attend), torch.randn(1, 1, 8, 4, requires_grad=True)
    fast(x).sum().backward()
    assert not used
    with ps.use_backend("cuda"):
        out = fast(x)
    out.sum().backward()
    traces_contextlib = versions.TORCH_VERSION >= (2, 7)
    fast = torch.compile(choose_inside, fullgraph=traces_contextlib, backend="aot_eager")
    fast(x).sum().backward()
    assert used == 2 * [
        "pattern_block",
        "supports_fused_attention",
        "attention",
        "supports_fused_attention",
        "attention_backward",
    ]
    assert ps.backend_for(x) == "cpu"
