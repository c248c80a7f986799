import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense


def operands(queries, keys=None, batch=1, heads=2, depth=16, value_depth=16):
    keys = queries if keys is None else keys
    shapes = [(queries, depth), (keys, depth), (keys, value_depth)]
    return [torch.randn(batch, heads, *shape) for shape in shapes]


def assert_attends(target, mask, kept, inputs, **options):
    return dense.assert_matches(
        target,
        lambda *qkv, **rest: ps.attention(*qkv, mask, **rest),
        lambda *qkv, q_offset=0, k_offset=0, **rest: dense.attention(*qkv, kept, **rest),
        inputs,
        **options,
    )


def attend(target, mask, inputs, **options):
    return target.run(lambda *qkv, **rest: ps.attention(*qkv, mask, **rest), inputs, **options)[0]


def triangle(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def test_a_fully_masked_row_gives_zeros(target):
    kept = triangle(32)
    kept[5] = False
    layout = ps.Layout.from_dense_mask(kept, 16)
    out, (grad_q, _, _) = assert_attends(target, layout, kept, operands(32))
    assert not out[:, :, 5].any() and not grad_q[:, :, 5].any()


def test_a_layout_with_no_blocks(target):
    kept = torch.zeros(20, 20, dtype=torch.bool)
    out, grads = assert_attends(target, ps.Layout.from_dense_mask(kept, 16), kept, operands(20))
    assert not any(x.any() for x in [out, *grads])


@pytest.mark.parametrize("length", [1, 15, 17, 33])
def test_lengths_that_are_no_multiple_of_the_block(target, length):
    layout = ps.Layout.from_pattern(P.causal(), (length, length), 16)
    assert_attends(target, layout, triangle(length), operands(length))


def test_each_padded_sample_equals_its_own_run(target):
    lengths, inputs = [32, 7, 0], operands(32, batch=3)
    key_mask = torch.arange(32) < torch.tensor(lengths)[:, None]
    out = attend(target, P.full(), inputs, key_mask=key_mask)
    for sample, length in enumerate(lengths[:2]):
        alone = [x[sample : sample + 1, :, :length].double() for x in inputs]
        dense.assert_close(out[sample, :, :length], dense.attention(*alone, torch.tensor(True))[0])
    assert not out[2].any()


def test_integer_masks_keep_their_ones(target):
    kept, inputs = torch.rand(20, 20) < 0.5, operands(20)
    key_mask = torch.rand(1, 20) < 0.7
    out = attend(
        target, ps.Layout.from_dense_mask(kept.int(), 16), inputs, key_mask=key_mask.long()
    )
    dense.assert_close(out, dense.attention(*[x.double() for x in inputs], kept, key_mask))


def test_cross_attention(target):
    assert_attends(target, P.full(), torch.tensor(True), operands(24, 40, value_depth=10))


def test_one_pattern_for_each_head(target):
    kept = torch.stack([triangle(40), triangle(40).triu(-3)])
    assert_attends(target, [P.causal(), P.sliding_window(4)], kept, operands(40))


def test_one_tensor_of_segments_serves_both_sides(target):
    ids = torch.tensor([[0] * 9 + [7] * 14 + [0] * 2], dtype=torch.int32)
    assert_attends(target, P.causal(), triangle(25), operands(25), segment_ids=ids)


@pytest.mark.parametrize("evict", [False, True])
def test_decoding_equals_the_rows_of_one_pass(target, evict):
    q, k, v = operands(40, heads=1)
    expected = dense.attention(q.double(), k.double(), v.double(), triangle(40).triu(-7))
    for step in range(40):
        first = max(0, step - 9) if evict else 0
        inputs = [q[:, :, step : step + 1], k[:, :, first : step + 1], v[:, :, first : step + 1]]
        out = attend(target, P.sliding_window(8), inputs, q_offset=step, k_offset=first)
        dense.assert_close(out, expected[:, :, step : step + 1])


def test_queries_start_at_the_first_key_by_default(target):
    kept = (torch.arange(10, 30)[:, None] // 8) == (torch.arange(10, 30) // 8)
    assert_attends(target, P.block_diagonal(8), kept, operands(20), k_offset=10)


def test_changing_a_token_leaves_earlier_outputs_their_bits(target):
    inputs = operands(50)
    changed = [x.clone() for x in inputs]
    for x in changed:
        x[:, :, 21] += 100
    before, after = (attend(target, P.causal(), qkv) for qkv in (inputs, changed))
    assert torch.equal(before[:, :, :21], after[:, :, :21])
    assert not torch.equal(before[:, :, 21], after[:, :, 21])


def test_layouts_with_equal_block_counts_are_kept_apart(target):
    first, second = (ps.Layout.from_block_mask(m, 16) for m in ([[1, 0], [0, 1]], [[0, 1], [1, 0]]))
    masks = first.to_dense_mask(), second.to_dense_mask()
    dense.assert_matches(
        target,
        lambda q, k, v: ps.attention(ps.attention(q, k, v, first), k, v, second),
        lambda q, k, v: dense.attention(dense.attention(q, k, v, masks[0]), k, v, masks[1]),
        operands(32),
    )


def test_the_lowest_finite_bias_is_not_a_mask(target):
    bias = torch.zeros(20, 20)
    bias[3] = bias[4, 1:] = torch.finfo(torch.float32).min
    assert_attends(target, P.causal(), triangle(20), operands(20), bias=bias)


@pytest.mark.parametrize("queries", [4, 48])
def test_dropout_zeroes_or_doubles_and_backward_agrees(target, queries):
    q, k, _ = operands(queries, 48, batch=2)
    v, upstream = torch.eye(48).repeat(2, 2, 1, 1), torch.randn(2, 2, queries, 48)

    def run(seed):
        torch.manual_seed(seed)
        return target.run(lambda *x: ps.attention(*x, P.full(), dropout_p=0.5), [q, k, v], upstream)

    out, grads = run(1)
    survivors = out != 0
    assert 0.42 < survivors.float().mean() < 0.58
    assert not torch.equal(survivors[0], survivors[1])
    assert not torch.equal(survivors[:, 0], survivors[:, 1])
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    expected = (2 * survivors * (exact[0] @ exact[1].mT / 4).softmax(-1)) @ exact[2]
    dense.assert_close(out, expected.detach())
    for grad, wanted in zip(grads, torch.autograd.grad(expected, exact, upstream.double())):
        dense.assert_close(grad, wanted)
    assert torch.equal(run(1)[0] != 0, survivors)
    assert not torch.equal(run(2)[0] != 0, survivors)


def test_dropping_everything_gives_zeros(target):
    assert not attend(target, P.causal(), operands(20), dropout_p=1.0).any()
