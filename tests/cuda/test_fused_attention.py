"""Attention's options, decoding and selections, each through the kernels that are meant for it."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

PASSES = {"forward", "backward_queries", "backward_keys"}
NAN = float("nan")


def kernels_of(launches):
    return {call.args[0].fn.__name__ for call in launches.call_args_list}


def launches_of(launches, name):
    return [call.args for call in launches.call_args_list if call.args[0].fn.__name__ == name]


def assert_matches(target, mask, kept, learnt, block=None, **options):
    """With `block`, `options` has the `indices` of a selection."""

    def with_mask(attend, mask):
        def call(*inputs, indices=None, **rest):
            select = None if block is None else ps.Selection(indices, block)
            named = dict(zip(learnt, inputs))
            return dense.joined(attend(mask=mask, **named, **rest, select=select, return_lse=True))

        return call

    ours, reference = with_mask(ps.attention, mask), with_mask(dense.attention, kept)
    dense.assert_matches(target, ours, reference, list(learnt.values()), 2, **options)


def operands(q_shape, k_shape, head_dim=8):
    shapes = q_shape, k_shape, k_shape
    return {name: torch.randn(*shape, head_dim) for name, shape in zip("qkv", shapes)}


@pytest.mark.parametrize("queries", [3, 18])
def test_every_option_is_fused(triton_target, launches, queries):
    learnt = operands((2, 2, queries), (1, 1, 24))
    learnt.update(scale=torch.tensor(0.4), relative_bias=torch.randn(2, 9), sinks=torch.randn(2))
    starts, key_mask = torch.tensor([2, 9]), torch.rand(2, 24) < 0.8
    key_mask[:, 5] = False
    learnt["k"][:, :, 5] = learnt["v"][:, :, 5] = NAN
    kept = dense.positions(learnt["q"], starts)[:, None, :, None] >= torch.arange(24)
    options = {"softcap": 2.0, "q_offset": starts, "key_mask": key_mask}
    assert_matches(triton_target, P.causal(), kept, learnt, **options)
    merged = {"merge"} if queries == 3 else set()
    assert kernels_of(launches) == PASSES | {"narrow", "backward_diagonals"} | merged


@pytest.mark.parametrize(("block", "reach"), [((16, 48), 70), ((32, 16), 0)])
def test_the_gradient_of_a_relative_bias_across_windows(triton_target, block, reach):
    kept = torch.rand(34, 50) < 0.7
    kept[:16, 32:] = kept[32:, :16] = False
    learnt = {**operands((1, 1, 34), (1, 1, 50)), "relative_bias": torch.randn(1, 2 * reach + 1)}
    assert_matches(triton_target, ps.Layout.from_dense_mask(kept, block), kept, learnt, q_offset=30)


def test_decoding_splits_the_keys_and_shares_them_among_heads(triton_target, launches, monkeypatch):
    from popsparse_py._backends.cuda import tuning

    monkeypatch.setattr(tuning, "_LEAST_PART", 16)
    q, k, v = operands((1, 4, 2), (1, 1, 280)).values()
    key_mask, sinks = (torch.arange(280)[None] - 145).abs() > 105, torch.randn(4)
    k[:, :, 270] *= 4  # the largest scores, in the second round of the merge
    layout = ps.Layout.from_pattern(P.full(), (2, 280), 16)

    def attend(*qkv, **options):
        return dense.joined(ps.attention(*qkv, layout, **options, return_lse=True))

    out, _ = triton_target.run(attend, [q, k, v], key_mask=key_mask, sinks=sinks)
    wide = [x.double() for x in (q, k, v)]
    expected = dense.attention(*wide, torch.tensor(True), key_mask, sinks=sinks, return_lse=True)
    dense.assert_close(out, dense.joined(expected))
    ((_, config, _, programs, *_, source),) = launches_of(launches, "forward")
    assert programs(config.tiling) == source.parts == 18  # one for each block, for all four heads


def test_blocks_that_masks_hide_wholly_are_skipped(triton_target, launches):
    layout = ps.Layout.from_pattern(P.causal(), (48, 48), 16)
    ids = torch.tensor([[-(2**40)] * 16 + [2**40] * 32, [0] * 48])
    key_mask = torch.ones(2, 48, dtype=torch.bool)
    key_mask[1, 10:32] = False
    learnt, options = operands((2, 1, 48), (2, 1, 48)), {"segment_ids": ids, "key_mask": key_mask}
    assert_matches(triton_target, layout, layout.to_dense_mask(), learnt, **options)
    for name, expected in [
        ("forward", [1, 1, 2, 1, 1, 2]),
        ("backward_queries", [1, 1, 2, 1, 1, 2]),
        ("backward_keys", [1, 2, 1, 3, 0, 1]),
    ]:
        ((*_, source),) = launches_of(launches, name)
        assert source.narrowed.counts.tolist() == expected


def test_full_blocks_are_masked_only_if_a_border_or_a_hidden_key_is_in_them(
    triton_target, launches
):
    layout, places = ps.Layout.from_pattern(P.full(), (32, 48), 16), torch.arange(48)[None]
    ids = (places[:, :32] >= 20).int(), (places >= 40).int()
    learnt, options = operands((1, 1, 32), (1, 1, 48)), {"key_mask": places != 17}
    assert_matches(triton_target, layout, torch.tensor(True), learnt, segment_ids=ids, **options)
    for name in PASSES:
        ((*_, source),) = launches_of(launches, name)
        assert (source.narrowed.tile_ids == -1).tolist() == [True] + [False] * 5


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_another_document_s_blocks_are_not_read(triton_target):
    layout, ids = ps.Layout.from_pattern(P.full(), (32, 32), 16), torch.arange(32)[None] // 16
    x = torch.randn(1, 1, 32, 8)
    x[:, :, 16:] = NAN
    out, (grad,) = triton_target.run(
        lambda x, ids: ps.attention(x, x, x, layout, segment_ids=ids), [x], x.clone(), ids=ids
    )
    assert out[:, :, :16].isfinite().all() and grad[:, :, :16].isfinite().all()


@pytest.mark.parametrize(
    ("block", "queries", "keys", "groups"),
    [((1, 1), 3, 6, 1), ((1, 8), 4, 30, 2), ((5, 45), 17, 60, 1), ((40, 32), 44, 70, 1)],
    ids=str,
)
def test_a_selection_is_fused(triton_target, launches, block, queries, keys, groups):
    kept = torch.rand(queries, keys) < 0.8
    kept[:3, :20], kept[6:9, 20:] = True, False
    learnt = {**operands((1, 2, queries), (1, 1, keys)), "sinks": torch.randn(2)}
    rows, blocks = -(-queries // block[0]), -(-keys // block[1])
    indices = torch.randint(-1, blocks + 1, (1, groups, rows, 5))
    indices[..., 0], indices[..., 1] = indices[..., 4], 2**32  # a repeat, and 0 in 32 bits
    options = {"indices": indices, "relative_bias": torch.randn(2, 7), "q_offset": 3}
    options["key_mask"] = torch.rand(1, keys) < 0.9
    mask = ps.Layout.from_dense_mask(kept, (3, 20))
    assert_matches(triton_target, mask, kept, learnt, block, **options)
    assert kernels_of(launches) - {"merge"} == PASSES


def test_decoding_splits_a_list(triton_target, launches, monkeypatch):
    from popsparse_py._backends.cuda import tuning

    monkeypatch.setattr(tuning, "_LEAST_PART", 32)
    learnt, indices = operands((2, 2, 1), (1, 1, 160)), torch.tensor([[4, 0, 4, 2], [3, -1, 9, 1]])
    options = {"indices": indices[:, None, None], "q_offset": 150}
    assert_matches(triton_target, P.causal(), torch.arange(160) <= 150, learnt, (1, 32), **options)
    assert launches_of(launches, "forward")[0][-1].parts == 4


def test_a_selection_with_a_learnt_table_goes_to_portable(triton_target, launches):
    learnt = {**operands((1, 1, 4), (1, 1, 4)), "relative_bias": torch.randn(1, 5)}
    indices = torch.randint(2, (1, 1, 4, 2))
    assert_matches(triton_target, P.full(), torch.tensor(True), learnt, (1, 2), indices=indices)
    assert not launches.called
