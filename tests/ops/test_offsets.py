"""`q_offset` and `k_offset`, and the cache of layouts that depend on them."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._ops.attention import layout_cache

from support import dense

PATTERN = P.causal() & (P.sliding_window(6) | P.global_tokens(2))
i, j = torch.arange(40)[:, None], torch.arange(40)
KEPT = (j <= i) & ((i - j < 6) | (j < 2))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize("queries", [1, 5])
def test_steps_on_one_preallocated_kv_cache_equal_the_rows_of_a_full_pass(backend, queries):
    q, k, v = torch.randn(3, 2, 2, 40, 8)
    expected = dense.attention(q.double(), k.double(), v.double(), KEPT)
    with ps.use_backend(backend):
        for t in (0, 7, 30, 7, 35):
            step = ps.attention(q[:, :, t : t + queries], k, v, PATTERN, q_offset=t)
            dense.assert_close(step, expected[:, :, t : t + queries])


def test_calls_that_differ_only_in_k_offset_or_in_per_sample_offsets():
    q, k, v = torch.randn(3, 2, 2, 40, 8, dtype=torch.float64)
    for start in (0, 10, 20):
        keys = slice(start, start + 20)
        operands = q[:, :, 22:23], k[:, :, keys], v[:, :, keys]
        step = ps.attention(*operands, PATTERN, q_offset=22, k_offset=start)
        dense.assert_close(step, dense.attention(*operands, KEPT[22:23, keys]))
    for steps in torch.tensor([[3, 30], [30, 3]]):
        step = ps.attention(q[:, :, :1], k, v, PATTERN, q_offset=steps)
        dense.assert_close(step, dense.attention(q[:, :, :1], k, v, KEPT[steps, None, None]))


@pytest.mark.parametrize("t", [37, 38, 39])
def test_a_selecting_step_near_the_end_of_a_kv_cache_attends_to_no_later_key(t):
    q, k, v = torch.randn(3, 1, 2, 40, 8, dtype=torch.float64)
    select = ps.Selection(torch.arange(5).view(1, 1, 1, 5), (1, 8))
    step = ps.attention(q[:, :, :1], k, v, P.causal(), q_offset=t, select=select)
    dense.assert_close(step, dense.attention(q[:, :, :1], k, v, j <= t))


def test_negative_offsets_start_a_left_padded_sequence_at_position_0():
    q, k, v = torch.randn(3, 2, 2, 40, 8, dtype=torch.float64)
    starts = torch.tensor([0, -9])
    key_mask = j >= -starts[:, None]
    out = ps.attention(q, k, v, PATTERN, key_mask=key_mask, q_offset=starts, k_offset=starts)
    alone = dense.attention(*(x[1:, :, 9:] for x in (q, k, v)), KEPT[:31, :31])
    dense.assert_close(out[1:, :, 9:], alone)


@pytest.mark.parametrize("max_bytes, entries", [(2**27, 64), (1, 1)])
def test_the_layout_cache_stays_bounded_while_decoding(max_bytes, entries, monkeypatch):
    monkeypatch.setattr(layout_cache, "_MAX_BYTES", max_bytes)
    k = torch.randn(1, 1, 70, 2)
    for t in range(70):
        ps.attention(k[:, :, :1], k, k, P.sliding_window(3 + entries), q_offset=t)
    assert len(layout_cache._entries) == entries
