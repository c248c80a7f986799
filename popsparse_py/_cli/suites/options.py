"""What attention's options cost beside the plain call, and attention on a graph."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ... import Layout, attention, masked_matmul, use_backend
from ... import patterns as P
from ..timing import Case, Contest, Peer, Run
from ..workloads import with_backward

_HEADS, _LENGTH, _DEPTH = 8, 4096, 64
_WINDOW = P.sliding_window(256)


def _on_portable(run: Run) -> Run:
    def reference() -> Any:
        with use_backend("portable"):
            return run()

    return reference


def _training(attend: Callable[..., Tensor], *learnt_shapes: tuple[int, ...]) -> Contest:
    """`attend` takes `q`, `k`, `v` and a tensor of each shape, which gets a gradient too."""
    *qkv, upstream = torch.randn(4, 1, _HEADS, _LENGTH, _DEPTH)
    ours = with_backward(attend, [*qkv, *map(torch.randn, learnt_shapes)], upstream)
    plain = with_backward(partial(attention, mask=_WINDOW), qkv, upstream)
    return Contest(ours, [Peer("the plain call", plain, False)], expected=_on_portable(ours))


def _with_lse() -> Contest:
    qkv = [torch.randn(1, _HEADS, _LENGTH, _DEPTH, requires_grad=True) for _ in range(3)]
    (q, k, v), upstream = qkv, torch.randn(1, _HEADS, _LENGTH, _DEPTH)

    def ours() -> tuple[Tensor, ...]:
        results = attention(q, k, v, _WINDOW, return_lse=True)
        return (*results, *torch.autograd.grad(results, qkv, [upstream, upstream[..., 0]]))

    plain = with_backward(partial(attention, mask=_WINDOW), qkv, upstream)
    return Contest(ours, [Peer("the plain call", plain, False)], expected=_on_portable(ours))


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    return attention(q, k, v, _WINDOW, sinks=sinks)


def _with_relative_bias(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    return attention(q, k, v, _WINDOW, relative_bias=table)


def _samples_apart() -> Contest:
    """Both contenders move on by a token at each call, so both lower the pattern anew."""
    q, (k, v) = torch.randn(32, _HEADS, 1, _DEPTH), torch.randn(2, 32, _HEADS, 2048, _DEPTH)
    starts = torch.randperm(1024)[:32] + 256

    def decoder(first: Any) -> Run:
        steps = itertools.cycle(range(512))
        return lambda: attention(q, k, v, _WINDOW, q_offset=first + next(steps))

    def one_by_one() -> Tensor:
        samples = zip(q[:, None], k[:, None], v[:, None], starts.tolist())
        return torch.cat([attention(q, k, v, _WINDOW, q_offset=t) for q, k, v, t in samples])

    return Contest(decoder(starts), [Peer("all at one", decoder(700), False)], expected=one_by_one)


def _graph(backward: bool) -> Contest:
    nodes, edges = 200_000, 2_000_000
    sources, targets = torch.randint(nodes, (2, edges))
    layout = Layout.from_indices(sources, targets, (nodes, nodes))
    *qkv, upstream = torch.randn(4, 1, 1, nodes, _DEPTH)

    def in_steps(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return masked_matmul(q * _DEPTH**-0.5, k.mT, layout).softmax() @ v

    def timed(forward: Callable[..., Tensor]) -> Run:
        return with_backward(forward, qkv, upstream) if backward else lambda: forward(*qkv)

    return Contest(
        timed(partial(attention, mask=layout)), [Peer("our three steps", timed(in_steps))]
    )


CASES = [
    Case("return_lse", _with_lse),
    Case("sinks", partial(_training, _with_sinks, (_HEADS,))),
    Case("softcap", partial(_training, partial(attention, mask=_WINDOW, softcap=30.0))),
    Case("relative_bias", partial(_training, _with_relative_bias, (_HEADS, 2 * _LENGTH - 1))),
    Case("decoding 32 samples at 32 positions", _samples_apart),
    Case("a graph of 2 million edges", partial(_graph, False)),
    Case("that graph, with backward", partial(_graph, True)),
]
