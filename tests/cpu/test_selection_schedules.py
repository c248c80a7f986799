"""Selections that are large enough for several tiles, batches, chunks and threads."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense, selection

LENGTH = 700
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


def problem(block, groups, among=None):
    shapes = [(1, 4, LENGTH, 24), (1, 1, LENGTH, 24), (1, 1, LENGTH, 40)]
    shape = 1, groups, -(-LENGTH // block[0]), max(3, 240 // block[1])
    indices = torch.randint(among or LENGTH // block[1] + 1, shape)
    return [torch.randn(shape) for shape in shapes], ps.Selection(indices, block)


@pytest.mark.parametrize(
    "block, groups, among",
    [((1, 32), 4, None), ((3, 70), 1, 2), ((1, 5), 1, None), ((1, 1), 1, None), ((48, 9), 4, None)],
)
def test_equals_dense_with_a_learnt_bias(kernels, set_threads, block, groups, among):
    set_threads(3)
    inputs, select = problem(block, groups, among)
    dense.assert_matches(
        kernels,
        lambda q, k, v: ps.attention(q, k, v, P.causal(), select=select),
        lambda q, k, v: dense.attention(q, k, v, CAUSAL, select=select),
        inputs,
    )
    dense.assert_matches(
        kernels,
        lambda q, k, v, bias: ps.attention(q, k, v, P.causal(), select=select, bias=bias),
        lambda q, k, v, bias: dense.attention(q, k, v, CAUSAL, select=select, bias=bias),
        [*inputs, torch.randn(LENGTH)],
    )


@pytest.mark.parametrize("width, depth", [(8, 33), (13, 7), (16, 64)])
def test_keys_that_a_whole_tile_sees_beside_those_that_it_does_not(kernels, width, depth):
    inputs, key_mask = list(torch.randn(3, 1, 1, LENGTH, depth)), torch.rand(1, LENGTH) < 0.9
    select = problem((1, width), 1)[1]
    options, kept = {"select": select, "key_mask": key_mask}, CAUSAL.triu(-529)
    dense.assert_matches(
        kernels,
        lambda *x: ps.attention(*x, P.sliding_window(530), **options),
        lambda *x: dense.attention(*x, kept, **options),
        inputs,
    )


@pytest.mark.parametrize("block", [(1, 32), (1, 1), (64, 64)])
def test_bits_repeat_whatever_the_order_of_a_list(kernels, set_threads, block):
    set_threads(3)
    (inputs, select), upstream = problem(block, 1), torch.randn(1, 4, LENGTH, 40)

    def run(indices):
        given = ps.Selection(indices, block)
        return kernels.run(lambda *x: ps.attention(*x, P.causal(), select=given), inputs, upstream)

    lists = select.indices
    for other in (lists, lists.sort().values.int(), lists.flip(3)):
        torch.testing.assert_close(run(other), run(lists), rtol=0, atol=0)


@pytest.mark.parametrize("width, depth, values", [(16, 64, 64), (16, 33, 96), (21, 8, 5)])
def test_plain_bfloat16_scores_that_keep_moving_the_peak(kernels, width, depth, values):
    q, k = torch.randn(2, 1, 1, LENGTH, depth)
    q[..., 0], k[..., 0] = depth**0.5, torch.arange(LENGTH) / 8
    inputs = [x.bfloat16() for x in (q, k, torch.randn(1, 1, LENGTH, values))]
    options = {"select": problem((1, width), 1)[1], "key_mask": torch.rand(1, LENGTH) < 0.9}
    expected = dense.attention(*(x.double() for x in inputs), CAUSAL, **options)
    dense.assert_close(ps.attention(*inputs, P.causal(), **options), expected)


def test_scores_that_rise_along_the_keys_keep_moving_the_peak(kernels):
    (q, k, v), select = problem((1, 8), 4)
    bias = torch.arange(LENGTH) / 4.0
    dense.assert_matches(
        kernels,
        lambda *qkv: ps.attention(*qkv, P.causal(), select=select, bias=bias),
        lambda *qkv: dense.attention(*qkv, CAUSAL, select=select, bias=bias),
        [q, k, v],
        slack=4,  # float32 holds scores of 175 only so well
    )


@pytest.mark.parametrize(
    "rule", [ps.TopK(96, (1, 8), 9, 3, "bound"), ps.TopK(200, (20, 5), shared=True)]
)
def test_choosing_on_several_threads(kernels, set_threads, rule):
    set_threads(3)
    q, k = torch.randint(-2, 3, (2, 1, 1, LENGTH, 8)).float()
    indices = rule.choose(q[:, :, -300:], k, P.causal(), q_offset=400).indices
    selection.assert_best(
        indices, selection.scores(q[:, :, -300:], k, P.causal(), rule, q_offset=400), rule
    )


@pytest.mark.parametrize("width", [4, 8, 16])
def test_an_odd_depth_reads_nothing_that_an_earlier_call_left(kernels, set_threads, width):
    set_threads(1)
    select = problem((1, width), 1)[1]
    ps.attention(*torch.full((3, 1, 1, LENGTH, 8), float("nan")), P.full(), select=select)
    out = ps.attention(*torch.randn(3, 1, 1, LENGTH, 7), P.full(), select=select)
    assert out.isfinite().all()
