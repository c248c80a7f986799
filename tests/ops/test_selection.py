"""Blocks chosen from the data. Random problems are in `support/properties.py`."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

# On the cpu, these take each of its schedules.
BLOCKS = pytest.mark.parametrize("block", [(1, 1), (1, 8), (32, 16)])


def operands(length=70, heads=2, key_heads=1):
    return [torch.randn(2, n, length, 16) for n in (heads, key_heads, key_heads)]


def attend(block, mask=None):
    def call(*qkv, indices, **options):
        return ps.attention(
            *qkv, mask or P.causal(), select=ps.Selection(indices, block), **options
        )

    return call


def reference(block):
    def call(q, k, v, indices, **options):
        causal = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril()
        return dense.attention(q, k, v, causal, select=ps.Selection(indices, block), **options)

    return call


@BLOCKS
def test_any_number_is_safe_and_a_row_with_none_gives_zeros(target, block):
    limits = torch.iinfo(torch.int32 if hasattr(target, "poptorch") else torch.int64)
    wild = torch.tensor(
        [limits.min, limits.max, -1, 70, 2**31 - 1, limits.max // 2 + 1, 0, 1, 1, 2]
    )
    indices = wild[torch.randint(len(wild), (2, 2, -(-70 // block[0]), 9))]
    indices[:, :, 1] = wild[:3].repeat(3)
    out, (grad_q, _, _) = dense.assert_matches(
        target, attend(block), reference(block), operands(), indices=indices
    )
    assert not out[:, :, block[0]].any() and not grad_q[:, :, block[0]].any()


@BLOCKS
def test_empty_lists(target, block):
    indices = torch.zeros(2, 1, -(-70 // block[0]), 0, dtype=torch.int64)
    out, grads = target.run(attend(block), operands(), torch.randn(2, 2, 70, 16), indices=indices)
    assert not any(x.any() for x in [out, *grads])


@BLOCKS
def test_hidden_keys_may_be_nan(target, block):
    (q, k, v), key_mask = operands(), torch.rand(2, 70) < 0.7
    key_mask[:, 0] = False
    k, v = (x.masked_fill(~key_mask[:, None, :, None], float("nan")) for x in (k, v))
    indices = torch.randint(-1, 70 // block[1] + 1, (2, 2, -(-70 // block[0]), 5))
    dense.assert_matches(
        target, attend(block), reference(block), [q, k, v], indices=indices, key_mask=key_mask
    )


@BLOCKS
def test_dropout_drops_the_same_weights_in_both_passes(target, block):
    (q, k, _), v = operands(48), torch.eye(48).repeat(2, 1, 1, 1)
    indices = torch.randint(48 // block[1], (2, 2, -(-48 // block[0]), 12))
    upstream = torch.randn(2, 2, 48, 48)
    out, grads = target.run(attend(block), [q, k, v], upstream, indices=indices, dropout_p=0.5)
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    weights = reference(block)(*exact[:2], v.double(), indices)
    assert 0.4 < (out != 0).sum() / (weights != 0).sum() < 0.6
    expected = (2 * (out != 0) * weights) @ exact[2]
    for ours, wanted in zip(
        [out, *grads], [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    ):
        dense.assert_close(ours, wanted.detach())


@BLOCKS
def test_backward_has_the_weights_of_forward_at_huge_scores(target, block):
    q, k, _ = (x * 1e4 for x in operands(40, heads=1))
    indices = torch.arange(40).expand(2, 1, -(-40 // block[0]), 40)
    _, (_, _, grad_v) = target.run(
        attend(block),
        [q, k, torch.randn(2, 1, 40, 40)],
        torch.eye(40).repeat(2, 1, 1, 1),
        indices=indices,
    )
    dense.assert_close(grad_v.sum(2), torch.ones(2, 1, 40))


@pytest.mark.parametrize("settings", [{}, {"score": "bound", "shared": True}, {"block": (4, 4)}])
def test_a_rule_equals_its_own_choice(target, settings):
    rule = ps.TopK(28, **{"block": (1, 4), "local": 3, "first": 2, **settings})
    inputs, key_mask = operands(), torch.arange(70) >= torch.tensor([[0], [9]])

    def choose(q, k, key_mask):
        return rule.choose(q, k, P.causal(), key_mask=key_mask).indices

    indices, _ = target.run(choose, inputs[:2], key_mask=key_mask)
    dense.assert_matches(
        target,
        lambda *qkv, **options: ps.attention(*qkv, P.causal(), select=rule, **options),
        lambda *qkv, **options: reference(rule.block)(*qkv, indices, **options),
        inputs,
        key_mask=key_mask,
    )


def test_a_rule_takes_a_pattern_of_documents_as_segments(target):
    rule, window = ps.TopK(12, (1, 4), 2, 0), P.sliding_window(22)
    inputs, ids = operands(), (torch.arange(70) >= 57).int().expand(2, -1)

    def choose(q, k, segment_ids):
        return rule.choose(q, k, window, segment_ids=segment_ids).indices

    def choose_by_pattern(q, k, segment_ids):
        return rule.choose(q, k, window & P.documents([27, 43]), segment_ids=segment_ids).indices

    found, _ = target.run(choose_by_pattern, inputs[:2], segment_ids=ids)
    expected, _ = target.run(choose, inputs[:2], segment_ids=ids + (torch.arange(70) >= 27))
    assert torch.equal(found, expected)


def test_a_rule_chooses_the_same_from_summaries(target):
    rule, (q, k, _) = ps.TopK(16, (1, 4), 2, 0), operands()
    key_mask = torch.arange(70) >= torch.tensor([[0], [9]])

    def step(q, k, key_mask):
        summaries = rule.summarise(k, key_mask, rule.summarise(k[:, :, :50], key_mask[:, :50]))
        return rule.choose(q, k, P.causal(), key_mask=key_mask, summaries=summaries).indices

    found, _ = target.run(step, [q, k], key_mask=key_mask)
    expected = rule.choose(q, k, P.causal(), key_mask=key_mask).indices
    assert torch.equal(found.long().sort().values, expected.sort().values)
