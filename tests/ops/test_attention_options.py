"""The options that today's models need. Random mixes of them are in `support/properties.py`."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

INF = float("inf")
EVERYTHING = torch.tensor(True)
few_and_many = pytest.mark.parametrize("queries", [3, 20])  # the cpu has a kernel for each


def operands(queries, keys, batch=2, depth=16):
    return [torch.randn(batch, 2, length, depth) for length in (queries, keys, keys)]


def slack(target):
    return 4 if target.rounds_steps else 1


@few_and_many
def test_lse_is_minus_infinity_for_an_empty_row_and_float32_for_half(target, queries):
    inputs, key_mask = [x.half() for x in operands(queries, 24)], torch.rand(2, 24) < 0.5
    key_mask[1] = False

    def lse(*qkv, **options):
        return ps.attention(*qkv, P.full(), **options, return_lse=True)[1]

    found, _ = target.run(lse, inputs, key_mask=key_mask)
    wide = [x.double() for x in inputs]
    _, expected = dense.attention(*wide, EVERYTHING, key_mask, return_lse=True)
    assert found.dtype == torch.float32 and (found[1] == -INF).all()
    torch.testing.assert_close(found[0].double(), expected[0], rtol=0, atol=4e-3)


@few_and_many
def test_lse_ignores_dropout_and_sinks(target, queries):
    inputs = operands(queries, 24)

    def lse(*qkv, sinks):
        out, lse = ps.attention(*qkv, P.full(), dropout_p=0.5, sinks=sinks, return_lse=True)
        return lse + 0 * out[..., 0]

    def reference(*qkv, sinks):
        out, lse = dense.attention(*qkv, EVERYTHING, return_lse=True)
        return lse + 0 * out[..., 0]

    dense.assert_matches(target, lse, reference, inputs, slack(target), sinks=torch.randn(2))


def test_options_on_a_layout_with_no_blocks(target):
    kept = torch.zeros(20, 20, dtype=torch.bool)

    def with_mask(attend, mask):
        def call(q, k, v, scale, table, sinks):
            options = {"scale": scale, "relative_bias": table, "sinks": sinks, "softcap": 2}
            return dense.joined(attend(q, k, v, mask, **options, return_lse=True))

        return call

    dense.assert_matches(
        target,
        with_mask(ps.attention, ps.Layout.from_dense_mask(kept, 16)),
        with_mask(dense.attention, kept),
        [*operands(20, 20), torch.tensor(0.3), torch.randn(2, 5), torch.randn(2)],
    )


@few_and_many
def test_a_sink_of_minus_infinity_is_none_even_for_an_empty_row(target, queries):
    key_mask = torch.arange(24) < torch.tensor([[24], [0]])
    dense.assert_matches(
        target,
        lambda q, k, v, sinks, **rest: ps.attention(q, k, v, P.full(), sinks=sinks, **rest),
        lambda q, k, v, sinks, **rest: dense.attention(q, k, v, EVERYTHING, sinks=sinks, **rest),
        [*operands(queries, 24), torch.tensor([-INF, 200.0])],
        slack(target),
        key_mask=key_mask,
    )


@few_and_many
@pytest.mark.parametrize("softcap", [1e-3, 1, 1e6, 1e300])
def test_a_cap_of_any_size_keeps_its_accuracy(target, queries, softcap):
    dense.assert_matches(
        target,
        lambda *qkv: ps.attention(*qkv, P.full(), softcap=softcap),
        lambda *qkv: dense.attention(*qkv, EVERYTHING, softcap=softcap),
        operands(queries, 24),
        slack=2,
    )


def test_alibi_as_a_relative_bias(target):
    slopes, distances = torch.tensor([0.5, 0.0625]), torch.arange(-39, 40)
    behind = torch.arange(40)[:, None] - torch.arange(40)
    dense.assert_matches(
        target,
        lambda *qkv, table: ps.attention(*qkv, P.causal(), relative_bias=table),
        lambda *qkv, table: dense.attention(
            *qkv, behind >= 0, bias=-slopes[:, None, None] * behind
        ),
        operands(40, 40),
        table=slopes[:, None] * distances,
    )


def test_only_the_distance_between_far_offsets_counts(target):
    def attend(q, k, v, table):
        offsets = {"q_offset": 2**60, "k_offset": 2**60 - 4}
        return ps.attention(q, k, v, P.full(), relative_bias=table, **offsets)

    dense.assert_matches(
        target,
        attend,
        lambda q, k, v, table: dense.attention(
            q, k, v, EVERYTHING, relative_bias=table, q_offset=4
        ),
        [*operands(12, 16), torch.randn(2, 9)],
    )


def test_each_sample_at_its_position_equals_its_own_run(target):
    (q, k, v), steps = operands(1, 40, batch=4), torch.tensor([0, 39, 17, 17], dtype=torch.int32)
    pattern = P.sliding_window(5) | P.global_tokens(1) & P.causal()

    def attend(*qkv, q_offset):
        return ps.attention(*qkv, pattern, q_offset=q_offset)

    if not target.takes_tensor_offsets:
        with pytest.raises(ValueError, match="q_offset must be a number under PopTorch"):
            target.run(attend, [q, k, v], q_offset=steps)
        return
    out, _ = target.run(attend, [q, k, v], q_offset=steps)
    for sample, step in enumerate(steps.tolist()):
        seen = sorted({0, *range(max(0, step - 4), step + 1)})
        alone = q[[sample]], k[[sample]][:, :, seen], v[[sample]][:, :, seen]
        dense.assert_close(out[[sample]], dense.attention(*[x.double() for x in alone], EVERYTHING))


def test_parts_merge_into_the_whole(target):
    key_mask = torch.rand(3, 30) < 0.8
    key_mask[1, :12] = key_mask[2] = False  # a sample that is empty in one part, and one in all

    def in_parts(q, k, v, key_mask):
        results = [
            ps.attention(
                q, k[:, :, s], v[:, :, s], P.full(), key_mask=key_mask[:, s], return_lse=True
            )
            for s in (slice(0, 12), slice(12, 13), slice(13, 30))
        ]
        return dense.joined(ps.merge_attention(*zip(*results)))

    dense.assert_matches(
        target,
        in_parts,
        lambda *qkv, key_mask: dense.joined(
            dense.attention(*qkv, EVERYTHING, key_mask, return_lse=True)
        ),
        operands(10, 30, batch=3),
        slack(target),
        key_mask=key_mask,
    )


@pytest.mark.parametrize("queries", [1, 8, 9])
@pytest.mark.parametrize("factor", [1e3, 1e4])
@pytest.mark.parametrize("softcap", [None, 1e7])
def test_backward_has_the_weights_of_forward_at_huge_scores(target, queries, factor, softcap):
    q, k, _ = (x * factor for x in operands(queries, 100, batch=1, depth=64))
    v, upstream = torch.randn(1, 2, 100, queries), torch.eye(queries).repeat(1, 2, 1, 1)
    _, (_, _, grad_v) = target.run(
        lambda *qkv: ps.attention(*qkv, P.full(), scale=0.11, softcap=softcap), [q, k, v], upstream
    )
    dense.assert_close(grad_v.sum(2), torch.ones(1, 2, queries))
