"""`q_offset` and `k_offset` across calls that differ in nothing else."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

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
