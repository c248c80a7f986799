"""Memory, reads and waits at the sizes of a GPU, on meta tensors."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py._ops.attention import offsets as positions

from support.watching import Watch

GIB, LONG = 2**30, 131072
CAUSAL, WINDOW = P.causal(), P.sliding_window(512)
# Before it, `torch.func` keeps the chunks, and a rule's check may not take meta tensors.
needs_2_4 = pytest.mark.skipif(versions.TORCH_VERSION < (2, 4), reason="needs torch 2.4 or later")


def meta(*shape, dtype=torch.bfloat16, requires_grad=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=requires_grad)


def test_the_benchmark_s_attention_stays_under_6_gib_with_its_operands():
    *operands, upstream = (meta(4, 16, 16384, 128, requires_grad=n < 3) for n in range(4))
    with Watch(*operands, upstream) as watch:
        out = ps.attention(*operands, WINDOW)
        assert watch.peak < 3 * GIB
        torch.autograd.grad(out, operands, upstream)
    assert 2 * GIB < watch.peak < 6 * GIB and not watch.waits


@needs_2_4
def test_func_grad_keeps_no_chunk():
    def total(x):
        return ps.attention(x, x, x, WINDOW).sum()

    def peak(length):
        x = meta(4, 16, length, 128)
        with Watch() as watch:
            torch.func.grad(total)(x)
        return watch.peak

    assert peak(2048) < 1.5 * peak(1024)


@pytest.mark.parametrize("block, queries", [((1, 16), 64), ((64, 64), 2048)])
def test_4096_selected_keys_train_in_bounded_memory(block, queries):
    q, k = meta(1, 8, queries, 128, requires_grad=True), meta(1, 2, LONG, 128, requires_grad=True)
    lists = meta(1, 8, queries // block[0], 4096 // block[1], dtype=torch.int64)
    with Watch(q, k, lists) as watch:
        select = ps.Selection(lists, block)
        out = ps.attention(q, k, k, CAUSAL, q_offset=LONG - queries, select=select)
        torch.autograd.grad(out, (q, k), out)
    assert watch.peak < min(2 * GIB, watch.written / 4) and not watch.waits


def step(length, mask, samples=4, key_samples=4, masked=False, requires_grad=False, offset=0):
    """On a slice of a longer cache."""
    cache = meta(key_samples, 2, length + 5, 128, requires_grad=requires_grad)
    q, k = meta(samples, 8, 1, 128), cache[:, :, :length]
    key_mask = meta(samples, length, dtype=torch.bool) if masked else None
    with Watch(q, cache, key_mask, cache=cache) as watch:
        ps.attention(q, k, k, mask, q_offset=length - 1 - offset, key_mask=key_mask)
    assert not watch.waits
    return watch


@pytest.mark.parametrize(
    "options", [{}, {"masked": True}, {"requires_grad": True}, {"offset": 1000 * torch.arange(4)}]
)
def test_a_step_under_a_window_touches_no_more_of_a_longer_cache(options):
    short, long = (step(length, WINDOW, **options) for length in (4096, LONG))
    assert (short.read, short.written) == (long.read, long.written)
    assert 512 <= long.read / (2 * 4 * 2 * 128) <= 512 + 64


@pytest.mark.parametrize("masked", [False, True])
def test_keys_of_one_sample_are_gathered_once_for_all(masked):
    one, many = (step(4096, CAUSAL, samples, 1, masked) for samples in (1, 8))
    assert one.read == many.read == 2 * 2 * 4096 * 128 and many.peak < 2 * one.peak


def test_a_step_that_sees_a_whole_cache_widens_a_part_at_a_time():
    watch = step(LONG, CAUSAL, 8, 8)
    assert watch.peak < 1.5 * GIB < 4 * watch.read  # of which the cache is 0.5


def choices(queries, keys):
    key_mask = meta(2, keys, dtype=torch.bool)
    segments = tuple(meta(2, n, dtype=torch.int64) for n in (queries, keys))
    offsets = keys - queries - torch.arange(2)
    return {
        "plain": (CAUSAL, {}),
        "key mask": (WINDOW, {"key_mask": key_mask}),
        "segments": (CAUSAL, {"segment_ids": segments, "key_mask": key_mask.long()}),
        "documents": (CAUSAL & P.documents([27, keys]), {}),
        "offsets on the host": (CAUSAL, {"q_offset": offsets}),
        "offsets on the device": (P.full(), {"q_offset": offsets.to("meta")}),
    }


@needs_2_4
@pytest.mark.parametrize("queries, score", [(1, "mean"), (5, "bound")])
@pytest.mark.parametrize("case", choices(1, 99))
def test_choosing_and_attending_never_wait(case, queries, score, monkeypatch):
    monkeypatch.setattr(positions, "_is_readable", lambda tensor: True)  # as on a GPU
    rule, q, k = ps.TopK(32, (1, 4), 2, 2, score), meta(2, 4, queries, 8), meta(2, 2, 99, 8)
    mask, options = choices(queries, 99)[case]
    options = {"q_offset": 99 - queries, **options}
    earlier = rule.summarise(k[:, :, :90])
    with Watch() as watch:
        summaries = rule.summarise(k, options.get("key_mask"), earlier)
        chosen = rule.choose(q, k, mask, summaries=summaries, **options)
        ps.attention(q, k, k, mask, select=chosen, **options)
    assert watch.waits == [] and chosen.indices.shape == (2, 4, queries, 8)


def test_the_watch_notices_a_wait():
    with Watch() as watch:
        torch.ones(2).to("meta")
    assert watch.waits


@needs_2_4
@pytest.mark.parametrize(
    "block, score, queries, case",
    [
        ((1, 16), "mean", 128, "key mask"),
        ((256, 64), "mean", 256, "plain"),
        ((1, 16), "bound", 2, "segments"),
    ],
)
def test_choosing_4096_of_131072_keys_takes_bounded_memory(block, score, queries, case):
    q, k = meta(2, 8, queries, 128), meta(2, 2, LONG, 128)
    mask, options = choices(queries, LONG)[case]
    with Watch() as watch:
        ps.TopK(4096, block, score=score).choose(q, k, mask, q_offset=LONG - queries, **options)
    assert watch.peak < 1.5 * GIB and not watch.waits


def test_summarising_widens_a_part_at_a_time():
    with Watch() as watch:
        ps.TopK(4096).summarise(meta(2, 8, LONG, 128))
    assert watch.peak < GIB  # of which the cache is half


@needs_2_4
def test_a_step_with_summaries_reads_a_fixed_sample_of_old_keys():
    rule, q, k = ps.TopK(4096), meta(1, 8, 1, 128), meta(1, 2, LONG + 3, 128)
    earlier = rule.summarise(k[:, :, :-1])
    with Watch(cache=k) as watch:
        rule.choose(q, k, CAUSAL, q_offset=LONG + 2, summaries=rule.summarise(k, previous=earlier))
    assert 0 < watch.read <= 2 * 128 * 32  # as many elements as 32 of its 131,075 keys have
