"""Fused attention and the cost of its options: 8 heads and 4096 tokens by default."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .. import Layout, Pattern, attention, masked_matmul, use_backend
from .. import patterns as P
from .._compat import versions
from .baseline_selection import SAMPLE, Candidates, Variant
from .runner import Baseline, Benchmark, Rows
from .timing import Run
from .workloads import Keeps, bind, flex, kept_elements, sdpa

WINDOW = P.sliding_window(256)
_HEADS, _LENGTH, _HEAD_DIM = 8, 4096, 64
_DOCUMENTS = [700, 130, 1100, 333, 64, 900, 469, 400]
_causal_sdpa = partial(sdpa, is_causal=True)


def self_attention(
    pattern: Pattern,
    length: int = _LENGTH,
    head_dim: int = _HEAD_DIM,
    backward: bool = False,
    keeps: Keeps | None = None,
    arrange: Callable[[Tensor], Tensor] = lambda x: x,
) -> Benchmark:
    """Against causal SDPA and, given the pattern as a function, FlexAttention."""
    *qkv, grad_output = (torch.randn(1, _HEADS, length, head_dim) for _ in range(4))
    timed = partial(
        bind, inputs=[*map(arrange, qkv)], grad_output=grad_output if backward else None
    )
    layout = Layout.from_pattern(pattern, (length, length), 64)
    peers = [Baseline("causal SDPA", timed(_causal_sdpa), same_result=pattern == P.causal())]
    if keeps is not None and versions.HAS_FLEX:
        settings = flex(keeps, length, "cpu", [32, 64, 128, 256], ["default"])
        peers.insert(0, Baseline("FlexAttention", [timed(x) for x in settings]))
    return Benchmark(
        timed(partial(attention, mask=pattern)),
        peers,
        (14 if backward else 4) * _HEADS * head_dim * kept_elements(layout),
        expected=timed(lambda q, k, v: sdpa(q, k, v, attn_mask=layout.to_dense_mask())),
    )


def bfloat16_attention(pattern: Pattern, length: int = 4096, backward: bool = False) -> Benchmark:
    """Against our float32, and against causal SDPA in the faster of the two dtypes."""
    tensors = torch.randn(4, 1, _HEADS, length, _HEAD_DIM).bfloat16()
    layout = Layout.from_pattern(pattern, (length, length), 64)

    def timed(forward: Callable[..., Tensor], dtype: str, tokens: int = length) -> Run:
        *qkv, grad_output = tensors[..., :tokens, :].to(getattr(torch, dtype))
        return bind(forward, qkv, grad_output if backward else None)

    ours, variants = partial(attention, mask=pattern), []
    for dtype in ("float32", "bfloat16"):
        build = partial(timed, _causal_sdpa, dtype)
        sample = partial(build, int(length / SAMPLE**0.5))
        variants.append(Variant(f"causal SDPA {dtype}", build, sample))
    return Benchmark(
        timed(ours, "bfloat16"),
        [Baseline("our float32", timed(ours, "float32"))],
        (14 if backward else 4) * _HEADS * _HEAD_DIM * kept_elements(layout),
        expected=timed(partial(sdpa, attn_mask=layout.to_dense_mask()), "float32"),
        dense=Candidates(("causal SDPA", length, backward), variants, pattern == P.causal()),
    )


def decoding(pattern: Pattern, keys: int = 8192) -> Benchmark:
    """One query with GQA (32 heads, 8 KV heads), at a position whose layout is not cached."""
    q, k, v = torch.randn(1, 32, 1, 128), torch.randn(1, 8, keys, 128), torch.randn(1, 8, keys, 128)
    first = keys - 1
    positions = itertools.cycle(range(first, keys * 3 // 4, -1))
    mask = Layout.from_pattern(pattern, (1, keys), (1, 64), row_offset=first).to_dense_mask()
    by_kv_head = q.view(1, 8, 4, 128)  # each GQA group, passed as queries
    settings: list[Run] = [lambda: sdpa(by_kv_head, k, v)]
    if versions.HAS_GROUPED_SDPA:
        settings.append(lambda: sdpa(q, k, v, enable_gqa=True))
    return Benchmark(
        lambda: attention(q, k, v, pattern, q_offset=next(positions)),
        [Baseline("SDPA", settings, same_result=False)],
        4 * 32 * 128 * int(mask.sum()),
        expected=lambda: sdpa(by_kv_head, k, v, attn_mask=mask).view(q.shape),
    )


def _bigbird(head_dim: int) -> Benchmark:
    pattern = P.bigbird(_LENGTH)
    stored = Layout.from_pattern(pattern, (_LENGTH, _LENGTH), 64).to_block_mask()
    return self_attention(pattern, _LENGTH, head_dim, keeps=lambda i, j: stored[i // 64, j // 64])


def _with_globals(head_dim: int) -> Benchmark:
    pattern = P.causal() & (WINDOW | P.global_tokens(4))
    return self_attention(
        pattern, _LENGTH, head_dim, keeps=lambda i, j: (i >= j) & ((i - j < 256) | (j < 4))
    )


def _documents(head_dim: int) -> Benchmark:
    ids = torch.repeat_interleave(torch.tensor(_DOCUMENTS))
    pattern = P.causal() & P.documents(_DOCUMENTS)
    return self_attention(
        pattern, _LENGTH, head_dim, keeps=lambda i, j: (i >= j) & (ids[i] == ids[j])
    )


def _ten_times_longer() -> Benchmark:
    short = [torch.randn(1, _HEADS, _LENGTH, _HEAD_DIM) for _ in range(4)]
    long = [x.repeat(1, 1, 10, 1) for x in short]
    runs = [bind(partial(attention, mask=WINDOW), x[:3], x[3]) for x in (long, short)]
    peers = [Baseline("4096 tokens", runs[1])]
    return Benchmark(runs[0], peers, comparable=lambda result: result[0][:, :, :_LENGTH])


def _tiny() -> Benchmark:
    q, x, pattern = torch.randn(1, 1, 16, 16), torch.randn(16, 16), P.causal()
    return Benchmark(
        lambda: attention(q, q, q, pattern),
        [Baseline("F.linear", lambda: torch.nn.functional.linear(x, x), same_result=False)],
        expected=lambda: sdpa(q, q, q, is_causal=True),
    )


window, _bfloat16_window = partial(self_attention, WINDOW), partial(bfloat16_attention, WINDOW)

ATTENTION: Rows = {
    "window 256, D 64": partial(window, keeps=lambda i, j: (i >= j) & (i - j < 256)),
    "window 256, D 64, with backward": partial(window, backward=True),
    "40,960 tokens, with backward": _ten_times_longer,
    "causal, D 64": partial(self_attention, P.causal()),
    "causal, D 64, with backward": partial(self_attention, P.causal(), backward=True),
    **{f"BigBird, D {n}": partial(_bigbird, n) for n in (64, 128)},
    **{f"window and global tokens, D {n}": partial(_with_globals, n) for n in (64, 128)},
    **{f"packed documents, D {n}": partial(_documents, n) for n in (64, 128)},
    "bfloat16, window 256, D 64": _bfloat16_window,
    "bfloat16, window 256, D 64, with backward": partial(_bfloat16_window, backward=True),
    "bfloat16, causal, D 64": partial(bfloat16_attention, P.causal()),
    "decoding, window 512 of 8192 keys": partial(decoding, P.sliding_window(512)),
    "decoding, causal, 8192 keys": partial(decoding, P.causal()),
    "tiny inputs": _tiny,
}


def _option(name: str, value: Any) -> Benchmark:
    """A training step with one more argument. A tuple is the shape of a parameter to pass."""
    *qkv, grad = torch.randn(4, 1, _HEADS, _LENGTH, _HEAD_DIM)
    learned = [torch.randn(value, requires_grad=True)] if isinstance(value, tuple) else []
    plain = partial(attention, mask=WINDOW)
    attend = partial(plain, **{name: learned[0] if learned else value})
    ours = bind(attend, qkv, (grad, grad[..., 0]) if name == "return_lse" else grad, learned)
    peer = Baseline("the plain call", bind(plain, qkv, grad), same_result=False)
    return Benchmark(ours, [peer], expected=use_backend("portable")(ours))


def _decoding_at_different_positions() -> Benchmark:
    """Both sides advance by a token at each call, so both lower the pattern again."""
    q, (k, v) = torch.randn(32, _HEADS, 1, _HEAD_DIM), torch.randn(2, 32, _HEADS, 2048, _HEAD_DIM)
    starts = torch.randperm(1024)[:32] + 256

    def decoder(first: Any) -> Run:
        steps = itertools.cycle(range(512))
        return lambda: attention(q, k, v, WINDOW, q_offset=first + next(steps))

    def one_by_one() -> Tensor:
        batch = zip(q[:, None], k[:, None], v[:, None], starts.tolist())
        return torch.cat([attention(q, k, v, WINDOW, q_offset=t) for q, k, v, t in batch])

    peer = Baseline("all at one", decoder(700), same_result=False)
    return Benchmark(decoder(starts), [peer], expected=one_by_one)


def _graph(backward: bool) -> Benchmark:
    nodes, edges = 200_000, 2_000_000
    sources, targets = torch.randint(nodes, (2, edges))
    layout = Layout.from_indices(sources, targets, (nodes, nodes))
    *qkv, grad_output = torch.randn(4, 1, 1, nodes, _HEAD_DIM)

    def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return masked_matmul(q * _HEAD_DIM**-0.5, k.mT, layout).softmax() @ v

    timed = partial(bind, inputs=qkv, grad_output=grad_output if backward else None)
    peer = Baseline("our three steps", timed(unfused))
    return Benchmark(timed(partial(attention, mask=layout)), [peer])


OPTIONS: Rows = {
    "return_lse": partial(_option, "return_lse", True),
    "sinks": partial(_option, "sinks", (_HEADS,)),
    "softcap": partial(_option, "softcap", 30.0),
    "relative_bias": partial(_option, "relative_bias", (_HEADS, 2 * _LENGTH - 1)),
    "decoding 32 samples at 32 positions": _decoding_at_different_positions,
    "a graph of 2 million edges": partial(_graph, False),
    "that graph, with backward": partial(_graph, True),
}
