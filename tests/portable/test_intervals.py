"""Choosing by intervals, against choosing with an element for each key."""

import random

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._backends.interface import AttentionOptions
from popsparse_py._backends.portable import topk, topk_contiguous
from popsparse_py._compat import versions

from support.watching import Watch

needs_2_4 = pytest.mark.skipif(versions.TORCH_VERSION < (2, 4), reason="needs torch 2.4 or later")


@pytest.fixture(autouse=True)
def _portable():
    with ps.use_backend("portable"):
        yield


def any_intervals(chance, groups, queries, keys):
    first, end = torch.randint(-3, keys + 4, (2, *groups, queries, 1))
    kept = (first <= torch.arange(keys)) & (torch.arange(keys) < end)
    return ps.Layout.from_dense_mask(kept, chance.choice([1, 4, (3, 8), 32]))


def problem(seed):
    """Every mean is a whole number, so sums are exact in any order, and many tie."""
    chance = random.Random(seed)
    pick = chance.choice
    torch.manual_seed(seed)
    batch, key_heads, depth = (chance.randint(1, 2) for _ in range(3))
    heads = key_heads * pick([1, 2])
    queries, keys = pick([1, 7, 33, 40]), pick([1, 9, 64, 150, 150])
    q = torch.randint(-2, 3, (batch, heads, queries, depth)).float()
    k = 12 * torch.randint(-2, 3, (pick([1, batch]), key_heads, keys, depth)).float()
    if chance.random() < 0.3:
        q[0, 0, chance.randrange(queries)] = k[0, 0, chance.randrange(keys)] = torch.nan
    options = {"q_offset": chance.randint(-9, keys), "k_offset": chance.randint(0, 5)}
    if chance.random() < 0.3:
        options["q_offset"] = torch.randint(-9, keys, (batch,))
    if chance.random() < 0.5:
        options["key_mask"] = torch.rand(batch, keys) < pick([0.1, 0.5, 0.9])
    if queries == 1 and chance.random() < 0.5:
        options["segment_ids"] = torch.randint(2, (batch, 1)), torch.randint(2, (batch, keys))
    patterns = [P.causal(), P.full(), P.sliding_window(pick([3, 50])), P.band(20, 9), ~P.causal()]
    layout = any_intervals(chance, pick([(), (heads,)]), queries, keys)
    mask = pick([*patterns, [pick(patterns) for _ in range(heads)], layout])
    height, width = pick([1, 1, 3, 16, 24]), pick([1, 2, 3, 4])
    local, first, score = pick([1, 2, 7]), pick([0, 1, 5]), pick(["mean", "bound"])
    budget = height + local + first + pick([2, 10, 40]) * width
    rule = ps.TopK(budget, (height, width), local, first, score, pick([False, True]))
    return lambda: rule.choose(q, k, mask, **options).indices.tolist()


def outcome(call):
    try:
        return call()
    except ValueError as error:
        assert "raise keys" in str(error)
        return "too many forced"


def test_it_equals_the_general_path(monkeypatch):
    for seed in range(120):
        call = problem(seed)
        with monkeypatch.context() as patch:
            patch.setattr(topk_contiguous, "applies", lambda *_: False)
            expected = outcome(call)
        with monkeypatch.context() as patch:
            patch.setattr(topk, "_forced", None)  # the general path would call it
            patch.setattr(topk, "_ELEMENTS_AT_ONCE", [2**25, 2**12, 2**9, 1][seed % 4])
            assert outcome(call) == expected, seed


@pytest.mark.parametrize("block", [1, 2, 4, 16])
@pytest.mark.parametrize("gap", [slice(0), slice(5, 6), slice(4, 8)])
def test_one_gap_is_noticed(block, gap):
    kept = torch.ones(2, 7, 13, dtype=torch.bool)
    kept[1, 5, gap] = False
    index, config = ps.Layout.from_dense_mask(kept, block)._index, ps.TopK(256)._config()
    assert topk_contiguous.applies(index, AttentionOptions(), config) == kept.all()


@needs_2_4
@pytest.mark.filterwarnings("ignore:torch.searchsorted")  # of the copies that vmap itself expands
@pytest.mark.parametrize("height", [1, 16])
@pytest.mark.parametrize("mapped", range(4))
def test_vmap_over_any_one_argument(height, mapped):
    def call(x):
        q, k, key_mask, offset = (x if n == mapped else y[0] for n, y in enumerate(arguments))
        return rule.choose(q, k, P.full(), key_mask=key_mask, q_offset=offset).indices

    rule, (q, k) = ps.TopK(64, (height, 2), 3, 1), torch.randint(-2, 3, (2, 2, 2, 2, 96, 2)).float()
    arguments = q, k, torch.rand(2, 2, 96) < 0.8, torch.tensor([[0, 5], [40, -3]])
    expected = torch.stack([call(x) for x in arguments[mapped]])
    assert torch.equal(torch.vmap(call)(arguments[mapped]), expected)


@needs_2_4
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "height, width, heads, most", [(1, 64, 1, 48), (1, 64, 16, 48), (128, 16, 1, 128)]
)
def test_the_bytes_written_follow_rows_and_blocks(height, width, heads, most, masked):
    def written(queries):
        q, k = (torch.empty(1, *x, 8, device="meta") for x in [(heads, queries), (1, keys)])
        key_mask = torch.empty(1, keys, dtype=torch.bool, device="meta") if masked else None
        rule = ps.TopK(1024, (height, width), shared=True)
        with Watch() as watch:
            rule.choose(q, k, P.causal(), key_mask=key_mask, q_offset=keys - queries)
        assert not watch.waits
        return watch.written

    keys = 131072
    pairs = 256 // height * keys // width
    assert pairs < written(512) - written(256) < most * pairs
