"""What the common operation tests do not reach: tilings, long strides and the fallback."""

import mmap
from unittest import mock

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense


def assert_attention_matches(target, layout, inputs, **options):
    dense.assert_matches(
        target,
        lambda *qkv, **rest: ps.attention(*qkv, layout, **rest),
        lambda *qkv, **rest: dense.attention(*qkv, layout.to_dense_mask(), **rest),
        inputs,
        **options,
    )


def assert_steps_match(target, layout, dtype, inner=20, columns=20):
    rows, cols = layout.shape
    shapes = [(rows, inner), (inner, cols), (cols, columns)]
    dense.assert_matches(
        target,
        lambda a, b, c: ps.masked_matmul(a, b, layout).softmax() @ c,
        lambda a, b, c: dense.softmax(a @ b, layout.to_dense_mask()) @ c,
        [(torch.randn(shape) / 2).to(dtype) for shape in shapes],
    )


def speckled(shape, block):
    """Its first block is full, and every row of the other tiles differs."""
    kept = torch.rand(shape) < 0.5
    kept[: block[0], : block[1]] = True
    return ps.Layout.from_dense_mask(kept, block)


@pytest.mark.parametrize(
    ("dtype", "block"), [(torch.bfloat16, (128, 128)), (torch.float16, (48, 96))], ids=str
)
def test_blocks_that_take_several_windows(triton_target, dtype, block):
    layout = speckled((block[0] + 10, block[1] + 20), block)
    inputs = [torch.randn(1, 1, layout.shape[side], 80).to(dtype) for side in (0, 1, 1)]
    assert_attention_matches(triton_target, layout, inputs)
    assert_steps_match(triton_target, layout, dtype)


def test_products_of_several_panels_and_inner_steps(triton_target):
    assert_steps_match(triton_target, speckled((20, 20), (16, 16)), torch.float16, 70, 300)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_argument_of_attention_together(triton_target, dtype):
    layout = ps.Layout.from_dense_mask(torch.rand(4, 20, 40) < 0.8, (16, 32))
    q, k, v = (torch.randn(2, *shape).to(dtype) for shape in [(4, 20, 24), (2, 40, 24), (2, 40, 8)])
    key_mask = torch.rand(2, 40) < 0.8
    for x in (k, v):
        x.masked_fill_(~key_mask[:, None, :, None], float("nan"))
    options = {
        "key_mask": key_mask,
        "segment_ids": tuple(torch.randint(2, (2, n), dtype=torch.uint8) for n in (20, 40)),
        "bias": torch.randn(4, 20, 40).half(),
        "scale": -0.2,
    }
    assert_attention_matches(triton_target, layout, [q, k, v], **options)


def test_the_largest_fused_head_dimension(triton_target):
    inputs = [torch.randn(1, 1, 20, 256).half() for _ in range(3)]
    assert_attention_matches(triton_target, speckled((20, 20), (16, 16)), inputs)


def test_dropout_is_independent_and_the_same_at_every_block_size(triton_target):
    q = torch.zeros(1, 1, 128, 16, dtype=torch.float16)
    v = torch.eye(128, dtype=torch.float16)[None, None]

    def survivors(block):
        torch.manual_seed(0)
        layout = ps.Layout.from_pattern(P.full(), (128, 128), block)
        out, _ = triton_target.run(lambda *x: ps.attention(*x, layout, dropout_p=0.25), [q, q, v])
        return (out[0, 0] != 0).double()

    kept = survivors(128)
    assert torch.equal(kept, survivors((64, 32)))
    assert abs(kept.mean() - 0.75) < 0.015
    for lines in (kept, kept.T):  # 128 draws give correlations a deviation of 0.088
        correlations = torch.corrcoef(lines).fill_diagonal_(0)
        assert correlations.abs().max() < 0.45 and 0.08 < correlations.std() < 0.1


def test_empty_lines_are_written_rather_than_left_as_allocated(triton_target):
    layout = ps.Layout.from_block_mask([[0, 0], [0, 1]], 16)
    allocate = torch.Tensor.new_empty

    def poisoned(x, *size, **options):
        return allocate(x, *size, **options).fill_(float("nan") if x.is_floating_point() else 0)

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        assert_attention_matches(triton_target, layout, list(torch.randn(3, 1, 1, 32, 16)))
        assert_steps_match(triton_target, layout, torch.float32)


@pytest.mark.parametrize("axis", range(4))
def test_offsets_past_32_bits(triton_target, axis):
    shape, strides = [1, 1, 3, 3], [9, 9, 3, 1]
    shape[axis], strides[axis] = 3, 2**30 + 16  # an int32, whose double is not
    size, device = 2**31 + 64, triton_target.device
    if device == "cpu":  # only the pages that are touched take memory
        memory = torch.frombuffer(mmap.mmap(-1, 2 * size), dtype=torch.float16)
    else:
        memory = torch.empty(size, dtype=torch.float16, device=device)
    compact = torch.randn(shape).half().to(device)
    spread = memory.as_strided(shape, strides).copy_(compact)
    with triton_target.active(), ps.use_backend("cuda"):
        actual, expected = (ps.attention(x, x, x, P.causal()) for x in (spread, compact))
    dense.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("dtype", "block", "head_dim"),
    [(torch.float64, 16, 8), (torch.float32, 8, 8), (torch.float32, (16, 24), 8)],
    ids=str,
)
def test_uncovered_calls_go_to_portable(triton_target, launches, dtype, block, head_dim):
    layout = ps.Layout.from_pattern(P.band(9, 3), (32, 32), block)
    assert_steps_match(triton_target, layout, dtype)
    inputs = list(torch.randn(3, 1, 2, 32, head_dim, dtype=dtype))
    assert_attention_matches(triton_target, layout, inputs)
    assert not launches.called


@pytest.mark.parametrize("head_dims", [(257, 257, 8), (8, 8, 257)])
def test_attention_with_a_large_head_dimension_runs_unfused(triton_target, head_dims):
    inputs = [torch.randn(1, 1, 20, head_dim) for head_dim in head_dims]
    assert_attention_matches(triton_target, speckled((20, 20), (16, 16)), inputs)


@pytest.mark.parametrize("block", [4, 16])
def test_results_may_be_changed_in_place(triton_target, block):
    layout = ps.Layout.from_pattern(P.causal(), (16, 16), block)

    def sparse(x):
        scores = ps.masked_matmul(x, x, layout)
        scores.values.mul_(0.5)
        return (scores @ x).relu_()

    reference = lambda x: ((x @ x).tril() / 2 @ x).relu()  # noqa: E731
    dense.assert_matches(triton_target, sparse, reference, [torch.randn(16, 16)])
    x = torch.randn(1, 1, 16, 16)
    doubled, _ = triton_target.run(lambda x: ps.attention(x, x, x, layout).mul_(2), [x])
    dense.assert_close(doubled, 2 * dense.attention(x, x, x, layout.to_dense_mask()))
