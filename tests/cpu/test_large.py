"""Sizes at which the kernels split their work: into threads, slabs, rounds and partial sums."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense, targets

CPU = targets.load("cpu")


def random_layout(shape, block, density):
    height, width = (block, block) if isinstance(block, int) else block
    stored = torch.rand(-(-shape[0] // height), -(-shape[1] // width)) < density
    mask = stored.repeat_interleave(height, 0).repeat_interleave(width, 1)
    return ps.Layout.from_dense_mask(mask[: shape[0], : shape[1]], block)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape, block, columns",
    [
        ((70, 9001), 1, 100),
        ((70, 9001), 32, 3),
        ((1300, 700), 16, 530),
        ((300, 1000), (200, 600), 40),
        ((20, 20_000), (4, 16), 450),
        ((9, 20_000), (3, 2), 450),
    ],
)
def test_products(set_threads, threads, shape, block, columns):
    set_threads(threads)
    layout = random_layout(shape, block, 0.6)
    dense.assert_matches(
        CPU,
        lambda values, x: ps.BlockSparseTensor(values, layout) @ x,
        lambda values, x: dense.to_matrices(values, layout) @ x,
        [torch.randn(layout.num_blocks, *layout.block), torch.randn(shape[1], columns)],
    )


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "queries, heads, key_heads, depth", [(700, 2, 1, 16), (300, 3, 3, 300), (3, 8, 1, 64)]
)
def test_attention(set_threads, threads, dtype, queries, heads, key_heads, depth):
    set_threads(threads)
    pattern, offset = P.longformer(500, [0, 699]) & ~P.strided(97), 700 - queries
    mask = ps.Layout.from_pattern(pattern, (queries, 700), 64, row_offset=offset).to_dense_mask()
    shapes = [(heads, queries), (key_heads, 700), (key_heads, 700)]
    dense.assert_matches(
        CPU,
        lambda *qkv: ps.attention(*qkv, pattern, q_offset=offset),
        lambda *qkv: dense.attention(*qkv, mask),
        [torch.randn(1, *shape, depth).to(dtype) for shape in shapes],
    )


def whole_step(layout, q, k, v):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = (
        ps.attention(*leaves, layout)
        + ps.masked_matmul(leaves[0], leaves[1].mT, layout).softmax() @ leaves[2]
    )
    return [out, *torch.autograd.grad(out, leaves, q)]


def test_the_same_bits_every_time_and_from_several_threads_at_once(set_threads):
    set_threads(2)
    pattern, inputs = P.bigbird(512, 16), [torch.randn(1, 1, 512, 32) for _ in range(3)]
    expected = whole_step(ps.Layout.from_pattern(pattern, (512, 512), 16), *inputs)
    fresh = ps.Layout.from_pattern(pattern, (512, 512), 16)
    with ThreadPoolExecutor(4, initializer=set_threads, initargs=(2,)) as pool:
        for results in pool.map(lambda _: whole_step(fresh, *inputs), range(12)):
            assert all(map(torch.equal, results, expected))


def assert_as_accurate(ours, torchs, inputs):
    """The RMS error against float64 is within twice torch's, for the result and each gradient."""

    def results(fn, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = fn(*leaves)
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return [out, *torch.autograd.grad(out, leaves, upstream.to(inputs[0].dtype).to(dtype))]

    dtype = inputs[0].dtype
    try:
        theirs = results(torchs, dtype)
    except RuntimeError as error:
        if "not implemented for" not in str(error):
            raise
        pytest.skip(f"this torch has no dense {dtype} to compare with")
    for mine, other, exact in zip(results(ours, dtype), theirs, results(torchs, torch.float64)):
        assert (mine - exact).norm() <= 2 * (other - exact).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape, block, columns",
    [
        ((32, 8192), 32, 32),
        ((16, 8192), 1, 64),
        ((32, 8192), 32, 1),
        ((32, 32), 16, 8192),
        ((32, 32), 1, 8192),
    ],
)
def test_long_sums_are_as_accurate_as_torch(dtype, shape, block, columns):
    layout = ps.Layout.from_pattern(P.full(), shape, block)
    assert_as_accurate(
        lambda w, x: ps.BlockSparseTensor.from_dense(w, layout) @ x,
        torch.matmul,
        [torch.randn(shape).to(dtype), torch.randn(shape[1], columns).to(dtype)],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries, keys", [(4, 8192), (64, 4096), (4096, 64)])
def test_attention_is_as_accurate_as_torch(dtype, queries, keys):
    assert_as_accurate(
        lambda *qkv: ps.attention(*qkv, P.full()),
        torch.nn.functional.scaled_dot_product_attention,
        [torch.randn(1, 1, length, 64).to(dtype) for length in (queries, keys, keys)],
    )


def test_decoding_against_a_long_cache_is_accurate():
    q, (k, v) = torch.randn(1, 1, 4, 32), torch.randn(2, 1, 1, 2**18, 32)
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
    assert (ps.attention(q, k, v, P.full()) - exact).norm() < 7e-7 * exact.norm()


def test_an_expanded_bias_is_converted_without_being_expanded():
    length = 2**20  # the whole bias would take terabytes
    q, bias = torch.randn(1, 1, length, 2), torch.randn(length, dtype=torch.float64)
    out = ps.attention(q, q, q, P.sliding_window(4), bias=bias.expand(length, length))
    assert torch.equal(out, ps.attention(q, q, q, P.sliding_window(4), bias=bias.float()))


def test_offsets_past_32_bits():
    # Only the pages that are touched are ever backed by memory.
    storage = torch.empty(2**31 + 2**12, dtype=torch.bfloat16)
    far = storage.as_strided((1, 1, 17, 16), (0, 0, 2**27, 1))
    near = torch.randn(1, 1, 17, 16).bfloat16()
    far.copy_(near)
    layout = ps.Layout.from_pattern(P.causal(), (17, 17), 8)
    assert all(
        map(torch.equal, whole_step(layout, far, far, far), whole_step(layout, near, near, near))
    )


def test_fused_attention_saves_no_scores():
    inputs = [torch.randn(1, 2, 1024, 8, requires_grad=True) for _ in range(3)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        ps.attention(*inputs, P.causal(), dropout_p=0.1)
    assert 0 < sum(saved) < 5 * inputs[0].numel()
