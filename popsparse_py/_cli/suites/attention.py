"""Fused attention: 8 heads and 4096 tokens."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ... import Layout, attention
from ... import patterns as P
from ..timing import Case, Contest, Peer
from ..workloads import bfloat16_attention, decoding, sdpa, self_attention, with_backward

WINDOW = P.sliding_window(256)
_DOCUMENTS = [700, 130, 1100, 333, 64, 900, 469, 400]


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & (i - j < 256)


def _bigbird(depth: int) -> Contest:
    pattern = P.bigbird(4096)
    stored = Layout.from_pattern(pattern, (4096, 4096), 64).to_block_mask()
    return self_attention(pattern, depth=depth, flex=lambda i, j: stored[i // 64, j // 64])


def _with_globals(depth: int) -> Contest:
    pattern = P.causal() & (WINDOW | P.global_tokens(4))
    return self_attention(
        pattern, depth=depth, flex=lambda i, j: (i >= j) & ((i - j < 256) | (j < 4))
    )


def _documents(depth: int) -> Contest:
    ids = torch.repeat_interleave(torch.tensor(_DOCUMENTS))
    pattern = P.causal() & P.documents(_DOCUMENTS)
    return self_attention(pattern, depth=depth, flex=lambda i, j: (i >= j) & (ids[i] == ids[j]))


def _ten_times_the_length() -> Contest:
    short = [torch.randn(1, 8, 4096, 64) for _ in range(4)]
    long = [x.repeat(1, 1, 10, 1) for x in short]
    runs = [with_backward(partial(attention, mask=WINDOW), x[:3], x[3]) for x in (long, short)]
    peers = [Peer("4096 tokens", runs[1])]
    return Contest(runs[0], peers, comparable=lambda result: result[0][:, :, :4096])


def _tiny() -> Contest:
    q, x, pattern = torch.randn(1, 1, 16, 16), torch.randn(16, 16), P.causal()
    return Contest(
        lambda: attention(q, q, q, pattern),
        [Peer("F.linear", lambda: torch.nn.functional.linear(x, x), same_result=False)],
        expected=lambda: sdpa(q, q, q, is_causal=True),
    )


CASES = [
    Case("window 256, D 64", partial(self_attention, WINDOW, flex=_in_window)),
    Case("window 256, D 64, with backward", partial(self_attention, WINDOW, backward=True)),
    Case("40,960 tokens, with backward", _ten_times_the_length),
    Case("causal, D 64", partial(self_attention, P.causal())),
    Case("causal, D 64, with backward", partial(self_attention, P.causal(), backward=True)),
    *(
        Case(f"{name}, D {depth}", partial(prepare, depth))
        for name, prepare in [
            ("BigBird", _bigbird),
            ("window and global tokens", _with_globals),
            ("packed documents", _documents),
        ]
        for depth in (64, 128)
    ),
    Case("bfloat16, window 256, D 64", partial(bfloat16_attention, WINDOW)),
    Case(
        "bfloat16, window 256, D 64, with backward",
        partial(bfloat16_attention, WINDOW, backward=True),
    ),
    Case("bfloat16, causal, D 64", partial(bfloat16_attention, P.causal())),
    Case("decoding, window 512 of 8192 keys", partial(decoding, P.sliding_window(512))),
    Case("decoding, causal, 8192 keys", partial(decoding, P.causal())),
    Case("tiny inputs", _tiny),
]
