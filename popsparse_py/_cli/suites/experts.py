"""A mixture of 32 experts, 512 to 1024 to 512 features, against a loop over the chosen experts."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from ... import Layout, masked_matmul
from ..timing import Case, Contest, Peer
from ..workloads import kept_elements, with_backward

_EXPERTS, _FEATURES, _HIDDEN, _WIDTH = 32, 512, 1024, 128


def _mixture(tokens: int, chosen: int, height: int = 1, backward: bool = False) -> Contest:
    """Each run of `height` tokens goes to `chosen` experts."""
    scores = torch.rand(tokens // height, _EXPERTS)
    routes = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(chosen)[1], True)
    stored = routes.repeat_interleave(_HIDDEN // _WIDTH, 1)
    layout = Layout.from_block_mask(stored, (height, _WIDTH))
    members = {
        expert: taken.nonzero()[:, 0]
        for expert, taken in enumerate(routes.repeat_interleave(height, 0).T)
        if taken.any()
    }

    def ours(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return masked_matmul(x, up, layout) @ down

    def loop(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        if backward:  # each slice would get a gradient as large as all the weights
            ups, downs = up.split(_HIDDEN, 1), down.split(_HIDDEN)
        out = torch.zeros_like(x)
        for expert, rows in members.items():
            own = slice(expert * _HIDDEN, (expert + 1) * _HIDDEN)
            first, second = (ups[expert], downs[expert]) if backward else (up[:, own], down[own])
            out.index_add_(0, rows, x[rows] @ first @ second)
        return out

    inputs = [
        torch.randn(tokens, _FEATURES),
        torch.randn(_FEATURES, _EXPERTS * _HIDDEN),
        torch.randn(_EXPERTS * _HIDDEN, _FEATURES),
    ]
    upstream = torch.randn(tokens, _FEATURES)
    run, peer = (
        with_backward(step, inputs, upstream) if backward else partial(step, *inputs)
        for step in (ours, loop)
    )
    flops = (12 if backward else 4) * _FEATURES * kept_elements(layout)
    return Contest(run, [Peer("loop", peer)], flops)


CASES = [
    Case("1 token, top 1", partial(_mixture, 1, 1)),
    Case("1 token, top 2", partial(_mixture, 1, 2)),
    Case("64 tokens, top 2", partial(_mixture, 64, 2)),
    Case("512 tokens, top 2", partial(_mixture, 512, 2)),
    Case("512 tokens, top 2, forward and backward", partial(_mixture, 512, 2, backward=True)),
    Case("512 tokens, top 1, block 128", partial(_mixture, 512, 1, height=128)),
]
