"""What `TopK` promises beyond one choice: decoding, pooled keys, independence and errors."""

import copy
import pickle

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import selection

CAUSAL = P.causal()
RULE = ps.TopK(24, block=(1, 4), local=5, first=2)
each_score = pytest.mark.parametrize("score", ["mean", "bound"])


@pytest.fixture(params=["cpu", "portable"], autouse=True)
def backend(request):
    with ps.use_backend(request.param):
        yield request.param


def operands(length=90):
    return torch.randn(2, 4, length, 8), torch.randn(2, 2, length, 8)


@each_score
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("passes_whole_cache", [True, False])
def test_decoding_with_summaries_equals_a_full_pass(score, masked, passes_whole_cache):
    rule, (q, k) = ps.TopK(32, (1, 4), 5, 2, score), operands()
    key_mask = torch.arange(90) >= torch.tensor([[0], [7]]) if masked else None
    whole = rule.choose(q, k, CAUSAL, key_mask=key_mask).indices
    summaries, done = None, 0
    for end in [30, 31, 32, 33, 34, 45, *range(46, 60), 90]:
        new = slice(0 if passes_whole_cache else done, end)
        summaries = rule.summarise(k[:, :, new], key_mask[:, new] if masked else None, summaries)
        options = {"key_mask": key_mask[:, :end] if masked else None, "q_offset": done}
        step = rule.choose(q[:, :, done:end], k[:, :, :end], CAUSAL, summaries=summaries, **options)
        assert summaries.length == end and torch.equal(step.indices, whole[:, :, done:end])
        done = end


def test_a_step_neither_pools_the_old_keys_again_nor_changes_the_old_summaries():
    q, k = operands()
    expected = RULE.choose(q[:, :, -1:], k, CAUSAL, q_offset=89).indices
    earlier = RULE.summarise(k[:, :, :86])
    k[:, :, :86] = float("nan")
    for _ in range(2):
        later = RULE.summarise(k, previous=earlier)
        step = RULE.choose(q[:, :, -1:], k, CAUSAL, q_offset=89, summaries=later)
        assert torch.equal(step.indices, expected) and earlier.length == 86


def test_summaries_of_another_key_mask_are_not_trusted():
    (q, k), early, late = operands(), torch.arange(90) < 40, torch.arange(90) < 80
    stale = RULE.summarise(k, early.expand(2, -1))
    for key_mask in (late.expand(2, -1), None):
        expected = RULE.choose(q, k, CAUSAL, key_mask=key_mask).indices
        found = RULE.choose(q, k, CAUSAL, key_mask=key_mask, summaries=stale).indices
        assert torch.equal(found, expected)


@each_score
@pytest.mark.parametrize("samples", [1, 2])
@pytest.mark.parametrize("made_in_steps", [False, True])
def test_summaries_of_a_mask_that_hid_as_many_keys_are_not_trusted(score, samples, made_in_steps):
    rule, (q, k) = ps.TopK(16, (1, 4), 1, 0, score), operands()
    k, before = k[:1], (torch.arange(90) != 16).expand(samples, -1)
    now = torch.arange(90) != torch.tensor([[16], [17]])
    k[:, :, 17] = 1e3
    stale = rule.summarise(k[:, :, :18], before[:, :18]) if made_in_steps else None
    stale = rule.summarise(k, before, stale)
    found = rule.choose(q, k, CAUSAL, key_mask=now, summaries=stale).indices
    assert torch.equal(found, rule.choose(q, k, CAUSAL, key_mask=now).indices)


def test_summaries_keep_their_own_copy_of_the_mask():
    (q, k), key_mask = operands(), (torch.arange(90) != 16).repeat(2, 1)
    k[:, :, 17] = 1e3
    stale = RULE.summarise(k, key_mask)
    key_mask[:, 16], key_mask[:, 17] = True, False
    found = RULE.choose(q, k, CAUSAL, key_mask=key_mask, summaries=stale).indices
    assert torch.equal(found, RULE.choose(q, k, CAUSAL, key_mask=key_mask).indices)


@each_score
@pytest.mark.parametrize("how", ["padding", "new padding", "segments", "documents"])
def test_a_masked_step_reads_only_the_blocks_that_its_summaries_lack(score, how):
    rule, (q, k), late = ps.TopK(24, (1, 4), 2, 0, score), operands(), torch.arange(90) >= 7
    mask, options = CAUSAL, {"key_mask": late.expand(2, -1)}
    if how == "segments":
        options = {"segment_ids": (torch.ones(2, 1).int(), late.int().expand(2, -1))}
    elif how == "documents":
        mask, options = CAUSAL & P.documents([7, 83]), {}
    expected = rule.choose(q, k, CAUSAL, key_mask=late.expand(2, -1)).indices[:, :, -1:]
    summaries = rule.summarise(k, options["key_mask"] if how == "padding" else None)
    k[:, :, 0 if how == "padding" else 8 : 88] = float("nan")
    step = rule.choose(q[:, :, -1:], k, mask, q_offset=89, summaries=summaries, **options)
    assert torch.equal(step.indices, expected)


@pytest.mark.parametrize("samples", [1, 2])
def test_a_step_does_not_copy_a_slice_of_a_cache(samples):
    q, cache = torch.randn(2, 4, 1, 64), torch.randn(samples, 2, 5000, 64)
    k, select = cache[:, :, :4000], ps.Selection(torch.randint(1000, (2, 4, 1, 3)), (1, 4))
    with torch.profiler.profile(profile_memory=True) as profile:
        out = ps.attention(q, k, k, CAUSAL, q_offset=3999, select=select)
    assert max(event.cpu_memory_usage for event in profile.events()) < k.numel()
    k = k.contiguous()
    assert torch.equal(out, ps.attention(q, k, k, CAUSAL, q_offset=3999, select=select))


@each_score
@pytest.mark.parametrize("rest", [CAUSAL, P.sliding_window(30), P.band(20, 9) & P.strided(2)])
@pytest.mark.parametrize("start", [0, 6, torch.tensor([3, 50])])
@pytest.mark.parametrize("with_segments", [False, True])
def test_a_pattern_of_documents_chooses_as_segments_do(score, rest, start, with_segments):
    rule, (q, k) = ps.TopK(16, (1, 4), 2, 0, score), operands()
    positions = (torch.arange(90) + torch.as_tensor(start).reshape(-1, 1)).expand(2, -1)
    given = (torch.arange(90) >= 22).long().expand(2, -1) * with_segments
    of_lengths = (positions >= 41).long() + (positions >= 68).long()
    options = {"k_offset": start, "segment_ids": given * -(2**63) if with_segments else None}
    for documents, ids in [
        (P.documents([200]), 0 * positions),
        (P.documents([41, 0, 27, 200]), of_lengths),
        (P.block_diagonal(37), positions // 37),
        (P.block_diagonal(37) & P.documents([41, 27, 200]), positions // 37 + of_lengths),
    ]:
        expected = rule.choose(q, k, rest, k_offset=start, segment_ids=2 * ids + given).indices
        for mask in (rest & documents, [documents & rest] * 4):
            assert torch.equal(rule.choose(q, k, mask, **options).indices, expected)


def test_segment_ids_of_queries_and_keys_may_differ_in_dtype():
    (q, k), ids = operands(), (torch.arange(90) >= 45).long().expand(2, -1)
    expected = RULE.choose(q, k, CAUSAL, segment_ids=(ids, 257 * ids)).indices
    for narrow in (torch.uint8, torch.int32):
        found = RULE.choose(q, k, CAUSAL, segment_ids=(ids.to(narrow), 257 * ids)).indices
        assert torch.equal(found, expected) and (found[:, :, 45:] == -1).all()


@pytest.mark.parametrize("how", ["nested", "by head"])
def test_documents_that_are_no_segments_still_do_not_sway_each_other(how):
    rule, (q, k), mask = ps.TopK(16, (1, 4), 2, 0), operands(), CAUSAL & P.documents([45, 45])
    mask = mask | P.sliding_window(1) if how == "nested" else [CAUSAL, mask, mask, mask]
    changed = torch.cat([100 * torch.randn(2, 2, 45, 8), k[:, :, 45:]], 2)
    before, after = (rule.choose(q, x, mask).indices[:, 1:, 45:] for x in (k, changed))
    assert torch.equal(before, after)


def edited(k, how):
    """Another cache, of 40 more keys, that does not start with `k`."""
    k, length = torch.cat([k, torch.randn_like(k[:, :, :40])], 2), k.shape[2]
    if how == "beams":
        return k.flip(0)
    if how == "evicted":
        return k.roll(-1, 2)
    where = {
        "8 taken back": (..., slice(length - 8, None), slice(None)),
        "1 taken back": (1, slice(None), length - 1),
        "same last keys": (..., slice(length - 3), slice(None)),
    }[how]
    k[where] = torch.randn_like(k[where])
    return k


@each_score
@pytest.mark.parametrize("width, length", [(16, 96), (16, 99), (1, 300), (32, 3002), (32, 3008)])
@pytest.mark.parametrize(
    "how", ["8 taken back", "1 taken back", "same last keys", "beams", "evicted"]
)
def test_stale_pooled_keys_are_refused(score, width, length, how):
    rule, (q, k) = ps.TopK(128, (1, width), 2, 0, score), operands(length)
    pooled, other = rule.summarise(k, previous=rule.summarise(k[:, :, :50])), edited(k, how)
    with pytest.raises(ValueError, match="pooled keys are stale"):
        rule.summarise(other, previous=pooled)
    k.copy_(other[:, :, :length])
    with pytest.raises(ValueError, match="pooled keys are stale"):
        rule.choose(q[:, :, -1:], k, CAUSAL, q_offset=length - 1, summaries=pooled)


@pytest.mark.parametrize("position", [0, 333, 1000, 1999])
def test_any_edit_of_a_short_cache_is_found_at_once(position):
    k = operands(2001)[1]
    pooled = RULE.summarise(k[:, :, :2000])
    k[1, 0, position] += 1
    with pytest.raises(ValueError, match="pooled keys are stale"):
        RULE.summarise(k, previous=pooled)


@pytest.mark.parametrize("length", range(3008, 3014))
@pytest.mark.parametrize("changed", [1, 8])
def test_a_step_on_a_long_cache_finds_that_its_last_keys_changed(length, changed):
    rule, k = ps.TopK(128, (1, 32), 2, 0), operands(length + 1)[1]
    pooled = rule.summarise(k[:, :, :length], previous=rule.summarise(k[:, :, :3000]))
    assert rule.summarise(k, previous=pooled).length == length + 1
    k[:, :, length - changed :] += 1
    with pytest.raises(ValueError, match="pooled keys are stale"):
        rule.summarise(k, previous=pooled)


def test_pooled_keys_follow_a_cache_that_was_cast():
    q, k = operands()
    pooled = RULE.summarise(k.double(), previous=RULE.summarise(k[:, :, :89]))
    found = RULE.choose(q.double(), k.double(), CAUSAL, summaries=pooled).indices
    assert torch.equal(found, RULE.choose(q, k, CAUSAL).indices)


def test_an_edit_deep_in_a_long_cache_is_found_as_decoding_goes_on():
    k = operands(3000)[1]
    pooled = RULE.summarise(k[:, :, :2500])
    k[:, :, 1234] += 1
    with pytest.raises(ValueError, match="pooled keys are stale"):
        for end in range(2501, 3000):
            pooled = RULE.summarise(k[:, :, :end], previous=pooled)


@pytest.mark.parametrize("position", [1001, torch.tensor([1001, 1001]), torch.tensor([5, 1001])])
def test_a_write_into_a_preallocated_cache_is_refused(position):
    q, cache = operands(3002)
    pooled = RULE.summarise(cache)
    cache[1, :, 1001] += 1
    with pytest.raises(ValueError, match="pooled keys are stale"):
        RULE.choose(q[:, :, :1], cache, CAUSAL, q_offset=position, summaries=pooled)


def test_a_preallocated_cache_may_fill_its_masked_slots_but_not_take_keys_back():
    (q, k), ends = operands(3002), torch.tensor([[701], [1502]])
    cache = k.masked_fill((torch.arange(3002) >= ends)[:, None, :, None], float("nan"))
    pooled = RULE.summarise(cache, torch.arange(3002) < ends)
    options = {"key_mask": torch.arange(3002) < ends + 40, "q_offset": ends[:, 0] + 39}
    pooled = RULE.summarise(k, options["key_mask"], pooled)
    found = RULE.choose(q[:, :, :1], k, CAUSAL, summaries=pooled, **options).indices
    assert torch.equal(found, RULE.choose(q[:, :, :1], k, CAUSAL, **options).indices)
    k[0, :, 693:701] += 1
    with pytest.raises(ValueError, match="pooled keys are stale"):
        RULE.summarise(k, options["key_mask"], pooled)


@each_score
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_stale_pooled_keys_are_refused_in_16_bits(score, dtype):
    rule, k = ps.TopK(24, (1, 4), 2, 0, score), operands()[1].to(dtype)
    key_mask = torch.rand(2, 90) < 0.9
    pooled = rule.summarise(k, key_mask, rule.summarise(k[:, :, :51], key_mask[:, :51]))
    with pytest.raises(ValueError, match="pooled keys are stale"):
        rule.summarise(k.flip(0), key_mask, pooled)


@each_score
def test_rounding_and_infinities_do_not_make_pooled_keys_stale(score):
    rule, (q, k) = ps.TopK(24, (1, 4), 2, 0, score), operands()
    k[0, 0, 3, 0], k[0, 0, 85, 0], k[1, 1, 88, 2] = float("inf"), float("nan"), -float("inf")
    pooled = rule.summarise(k)
    for q_now, k_now in [(q, k * (1 + 1e-6)), (q.bfloat16(), k.bfloat16())]:
        assert rule.summarise(k_now, previous=pooled).length == 90
        assert rule.choose(q_now, k_now, CAUSAL, summaries=pooled).indices.shape == (2, 4, 90, 6)


@each_score
@pytest.mark.parametrize("block", [(1, 4), (8, 4)])
@pytest.mark.parametrize("pools", [False, True])
def test_nan_in_unused_slots_changes_no_selection(score, block, pools):
    rule, (q, k) = ps.TopK(32, block, 2, 0, score), operands()
    q, cache = q[:, :, :50], k.index_fill(2, torch.arange(50, 90), float("nan"))
    pooled = rule.summarise(cache) if pools else None
    found = rule.choose(q, cache, CAUSAL, q_offset=0, summaries=pooled).indices
    assert torch.equal(found, rule.choose(q, k, CAUSAL, q_offset=0).indices)


def test_summaries_follow_a_reordered_cache():
    (q, k), beams = operands(), torch.tensor([1, 1, 0])
    summaries = RULE.summarise(k[beams], previous=RULE.summarise(k[:, :, :50]).reorder(beams))
    found = RULE.choose(q[beams], k[beams], CAUSAL, summaries=summaries).indices
    assert torch.equal(found, RULE.choose(q, k, CAUSAL).indices[beams])


@each_score
@pytest.mark.parametrize("how", ["later", "hidden", "segments", "documents", "block_diagonal"])
def test_no_choice_depends_on_a_key_that_must_not_count(score, how):
    rule, (q, k), second = ps.TopK(16, (1, 4), 2, 0, score), operands(), torch.arange(90) >= 45
    mask, options, others, own = CAUSAL, {}, ~second, second
    if how == "later":
        others, own = second, ~second
    elif how == "hidden":
        options = {"key_mask": second.expand(2, -1)}
    elif how == "segments":
        options = {"segment_ids": second.int().expand(2, -1)}
    else:
        mask = CAUSAL & (P.documents([45, 45]) if how == "documents" else P.block_diagonal(45))
    changed = torch.where(others[:, None], 100 * torch.randn_like(k), k)
    before, after = (rule.choose(q, x, mask, **options).indices[:, :, own] for x in (k, changed))
    assert torch.equal(before, after)


@each_score
def test_ties_go_to_the_lower_index_and_nan_shows(score):
    rule, q, k = ps.TopK(5, 1, 1, 0, score), torch.ones(1, 1, 1, 4), torch.zeros(1, 1, 300, 4)
    k[0, 0, ::2] = -0.0
    assert rule.choose(q, k, CAUSAL, q_offset=299).indices.flatten().tolist() == [0, 1, 2, 3, 299]
    k[0, 0, 200, 1] = float("nan")
    assert ps.attention(q, k, k, CAUSAL, q_offset=299, select=rule).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scores_of_every_magnitude_are_ranked(dtype):
    k = (torch.randn(1, 1, 2000, 1) * 10 ** (60 * torch.rand(2000, 1) - 30)).to(dtype)
    for count in (3, 1000, 1999):
        rule = ps.TopK(count, 1, 1, 0)
        found = rule.choose(k.new_ones(1, 1, 1, 1), k, CAUSAL, q_offset=1999).indices
        assert set(found.flatten().tolist()) == {
            1999,
            *k.flatten()[:-1].topk(count - 1)[1].tolist(),
        }


def test_forced_blocks_that_only_the_mask_makes_too_many():
    with pytest.raises(ValueError, match="raise keys"):
        RULE.choose(*operands(), CAUSAL & P.strided(8))


@pytest.mark.parametrize(
    "keys, block, enough, mask, options",
    [
        (96, (1, 16), 112, CAUSAL, {"key_mask": torch.arange(400)[None] >= 5}),
        (96, (1, 16), 112, P.sliding_window(200), {}),
        (192, 64, 384, CAUSAL, {"q_offset": 5}),
        (192, 64, 384, P.sliding_window(250), {"q_offset": 5}),
    ],
)
def test_forced_keys_that_straddle_more_blocks_name_a_budget(keys, block, enough, mask, options):
    q, k = torch.randn(2, 1, 1, 400, 4)
    with pytest.raises(ValueError, match=f"straddle more blocks: keys={enough} allows"):
        ps.TopK(keys, block).choose(q, k, mask, **options)
    ps.TopK(enough, block).choose(q, k, mask, **options)


@pytest.mark.parametrize("block", [(1, 1), (1, 16), (4, 6), (64, 64), (24, 16), (3, 7)])
@pytest.mark.parametrize("local, first", [(1, 0), (16, 16), (18, 1)])
def test_the_least_budget_is_what_a_long_sequence_forces(block, local, first):
    least = selection.least_blocks(block, local, first) * block[1]
    ps.TopK(least, block, local, first)
    with pytest.raises(ValueError, match="keys must be at least"):
        ps.TopK(least - 1, block, local, first)


def test_a_selector_is_a_value():
    twin = ps.TopK(24, block=[1, 4], local=5, first=2)
    assert len({RULE, twin, pickle.loads(pickle.dumps(RULE)), copy.deepcopy(RULE)}) == 1
    assert ps.TopK(28, block=(1, 4), local=5, first=2) != RULE


@pytest.mark.parametrize("sizes", [(0, 5, 5, 4), (2, 0, 5, 4), (2, 5, 0, 4), (2, 5, 5, 0)])
def test_sizes_of_zero(sizes):
    batch, queries, keys, depth = sizes
    q, k = (torch.randn(batch, 2, n, depth, requires_grad=True) for n in (queries, keys))
    out = ps.attention(q, k, k, P.full(), q_offset=0, select=RULE)
    assert out.shape == q.shape and not any(x.any() for x in torch.autograd.grad(out.sum(), (q, k)))


def test_a_layer_takes_a_selector():
    layer = ps.nn.BlockSparseAttention(16, 2, CAUSAL, select=RULE)
    x = torch.randn(2, 60, 16)
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    heads = [project(x).view(2, 60, 2, 8).transpose(1, 2) for project in projections]
    expected = layer.out_proj(ps.attention(*heads, CAUSAL, select=RULE).transpose(1, 2).flatten(2))
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), expected)
    layer.select = None
    assert not torch.allclose(layer(x), expected, atol=1e-3)


Q, K = operands(12)
LISTS = torch.zeros(2, 4, 12, 1, dtype=torch.int64)
KEPT = torch.ones(3, 12, dtype=torch.bool)


def reordered(samples):
    return RULE.summarise(K).reorder(samples)


def given(indices, block=(1, 4)):
    return ps.attention(Q, K, K, CAUSAL, select=ps.Selection(indices, block))


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: given(LISTS.float()), TypeError, "indices must hold integers"),
        (lambda: given(LISTS.bool()), TypeError, "indices must hold integers"),
        (lambda: given(LISTS.tolist()), TypeError, "indices must be a torch.Tensor"),
        (lambda: given(LISTS[0]), ValueError, r"indices must be \[batch, groups"),
        (lambda: given(LISTS[:, :3]), ValueError, "G one of 1, 2 and 4"),
        (lambda: given(LISTS, (5, 4)), ValueError, r"indices must be \[2, G, 3, K\]"),
        (lambda: given(LISTS[[0, 0, 0]]), ValueError, r"indices must be \[2, G, 12, K\]"),
        (lambda: given(LISTS.to("meta")), ValueError, "indices is on meta"),
        (lambda: given(LISTS, (1, 0)), ValueError, "block must be at least 1"),
        (lambda: given(LISTS, (1, 2**40)), ValueError, "a side of block"),
        (lambda: ps.attention(Q, K, K, CAUSAL, select=LISTS), TypeError, "select must be a Sel"),
        (lambda: ps.attention(Q[:, :, :1], K, K, P.full(), select=RULE), ValueError, "q_offset=11"),
        (lambda: RULE.choose(Q[:, :, :1], K, P.full()), ValueError, "q_offset=11"),
        (lambda: ps.TopK(1024, local=0), ValueError, "local must be at least 1"),
        (lambda: ps.TopK(1024.0), TypeError, "keys must be an integer"),
        (lambda: ps.TopK(1024, score="max"), ValueError, "score must be"),
        (lambda: ps.TopK(1024, shared=1), TypeError, "shared must be True or False"),
        (lambda: RULE.summarise(K[0]), ValueError, r"k must be \[batch"),
        (lambda: RULE.summarise(K, torch.ones(2, 5) > 0), ValueError, "key_mask must have shape"),
        (lambda: RULE.summarise(K, previous=K), TypeError, "previous must come from summarise"),
        (lambda: RULE.summarise(Q, previous=RULE.summarise(K)), ValueError, "previous is for keys"),
        (
            lambda: RULE.choose(Q, K, CAUSAL, summaries=RULE.summarise(K[:, :, :8])),
            ValueError,
            "summaries cover 8 keys, but k has 12",
        ),
        (
            lambda: RULE.choose(Q, K, CAUSAL, summaries=ps.TopK(1024).summarise(K)),
            ValueError,
            "summaries must come from a TopK with this one's width",
        ),
        (
            lambda: RULE.choose(Q, K[:1], CAUSAL, summaries=RULE.summarise(K[:1], KEPT)),
            ValueError,
            "summaries were made with a key_mask for a batch of 3, but q has 2",
        ),
        (
            lambda: RULE.summarise(K[:1], KEPT[:2], RULE.summarise(K[:1], KEPT)),
            ValueError,
            "previous was made with a key_mask for a batch of 3, but this one has 2",
        ),
        (
            lambda: RULE.choose(
                Q, K, CAUSAL, summaries=RULE.summarise(K, previous=RULE.summarise(K.tile(2, 1)))
            ),
            ValueError,
            "cover 36 keys, but k has 12: after rolling the cache back",
        ),
        (lambda: reordered([1, 0]), TypeError, "samples must be a torch.Tensor"),
        (lambda: reordered(torch.ones(2)), TypeError, "samples must be int64 or int32"),
        (lambda: reordered(torch.tensor([[1, 0]])), ValueError, "samples must have one dim"),
        (lambda: reordered(torch.tensor([2, 0])), ValueError, r"samples must lie in \[0, 2\)"),
        (lambda: reordered(torch.tensor([-1, 0])), ValueError, r"samples must lie in \[0, 2\)"),
        (
            lambda: RULE.choose(Q, K[0], CAUSAL),
            ValueError,
            r"^q and k must be .* and k \(2, 12, 8\)$",
        ),
        (lambda: RULE.choose(Q, K[..., :3], CAUSAL), ValueError, r" and k \(2, 2, 12, 3\)$"),
        (lambda: ps.nn.BlockSparseAttention(4, 1, CAUSAL, select=3), TypeError, "select must be"),
    ],
)
def test_bad_input(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.skipif(not hasattr(torch, "uint16"), reason="needs torch 2.3 or later")
@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_wide_unsigned_integers_are_told_how_to_convert(dtype):
    ones = torch.ones(2, 12, dtype=getattr(torch, dtype))
    with pytest.raises(TypeError, match=f"indices is torch.{dtype}, .* with .long"):
        given(LISTS.to(ones.dtype))
    for name, value in {"key_mask": ones, "segment_ids": ones, "q_offset": ones[:, 0]}.items():
        with pytest.raises(TypeError, match=f"{name} is torch.{dtype}, .* with .long"):
            RULE.choose(Q, K, CAUSAL, **{name: value})
