"""Fused attention and the cost of its options: 8 heads and 4096 tokens by default."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .. import Layout, Pattern, attention, masked_matmul, use_backend
from .. import patterns as P
from .._compat import versions
from . import baseline_selection
from .runner import Baseline, Benchmark, Case
from .timing import Run
from .workloads import kept_elements, sdpa, with_backward

WINDOW = P.sliding_window(256)
_DOCUMENTS = [700, 130, 1100, 333, 64, 900, 469, 400]


def _flex(inputs: Sequence[Tensor], keeps: Callable[[Tensor, Tensor], Tensor]) -> list[Run]:
    """Compiled FlexAttention at each block size, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    compiled, length = torch.compile(flex_attention, dynamic=False), inputs[0].shape[2]
    masks = [
        create_block_mask(lambda b, h, i, j: keeps(i, j), None, None, length, length, "cpu", size)
        for size in (32, 64, 128, 256)
    ]
    q, k, v = inputs
    return [partial(compiled, q, k, v, block_mask=mask) for mask in masks]


def self_attention(
    pattern: Pattern,
    length: int = 4096,
    head_dim: int = 64,
    backward: bool = False,
    flex: Callable[[Tensor, Tensor], Tensor] | None = None,
    arrange: Callable[[Tensor], Tensor] = lambda x: x,
) -> Benchmark:
    """Eight heads against causal SDPA and, given the pattern as a function, FlexAttention."""
    heads = 8
    inputs = [arrange(torch.randn(1, heads, length, head_dim)) for _ in range(3)]
    grad_output = torch.randn(1, heads, length, head_dim)
    layout = Layout.from_pattern(pattern, (length, length), 64)

    def timed(forward: Callable[..., Tensor]) -> Run:
        return with_backward(forward, inputs, grad_output) if backward else lambda: forward(*inputs)

    peers = []
    if flex is not None and versions.HAS_FLEX:
        peers.append(Baseline("FlexAttention", _flex(inputs, flex)))
    causal = timed(partial(sdpa, is_causal=True))
    peers.append(Baseline("causal SDPA", causal, same_result=pattern == P.causal()))
    return Benchmark(
        timed(lambda q, k, v: attention(q, k, v, pattern)),
        peers,
        (14 if backward else 4) * heads * head_dim * kept_elements(layout),
        expected=timed(lambda q, k, v: sdpa(q, k, v, attn_mask=layout.to_dense_mask())),
    )


def bfloat16_attention(pattern: Pattern, length: int = 4096, backward: bool = False) -> Benchmark:
    """Eight heads against our float32, and against causal SDPA in the faster of the two dtypes."""
    heads, head_dim = 8, 64
    tensors = torch.randn(4, 1, heads, length, head_dim).bfloat16()
    layout = Layout.from_pattern(pattern, (length, length), 64)

    def timed(forward: Callable[..., Tensor], dtype: str, tokens: int = length) -> Run:
        *inputs, grad_output = tensors[..., :tokens, :].to(getattr(torch, dtype))
        if backward:
            return with_backward(forward, inputs, grad_output)
        return partial(forward, *inputs)

    ours, causal = (
        partial(attention, mask=pattern),
        partial(sdpa, is_causal=True),
    )
    variants = [
        baseline_selection.Variant(
            f"causal SDPA {dtype}",
            partial(timed, causal, dtype),
            partial(timed, causal, dtype, int(length / baseline_selection.SAMPLE**0.5)),
        )
        for dtype in ("float32", "bfloat16")
    ]
    return Benchmark(
        timed(ours, "bfloat16"),
        [Baseline("our float32", timed(ours, "float32"))],
        (14 if backward else 4) * heads * head_dim * kept_elements(layout),
        expected=timed(partial(sdpa, attn_mask=layout.to_dense_mask()), "float32"),
        dense=baseline_selection.Candidates(
            ("causal SDPA", length, backward), variants, pattern == P.causal()
        ),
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


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & (i - j < 256)


def _bigbird(head_dim: int) -> Benchmark:
    pattern = P.bigbird(4096)
    stored = Layout.from_pattern(pattern, (4096, 4096), 64).to_block_mask()
    return self_attention(pattern, head_dim=head_dim, flex=lambda i, j: stored[i // 64, j // 64])


def _with_globals(head_dim: int) -> Benchmark:
    pattern = P.causal() & (WINDOW | P.global_tokens(4))
    return self_attention(
        pattern, head_dim=head_dim, flex=lambda i, j: (i >= j) & ((i - j < 256) | (j < 4))
    )


def _documents(head_dim: int) -> Benchmark:
    ids = torch.repeat_interleave(torch.tensor(_DOCUMENTS))
    pattern = P.causal() & P.documents(_DOCUMENTS)
    return self_attention(
        pattern, head_dim=head_dim, flex=lambda i, j: (i >= j) & (ids[i] == ids[j])
    )


def _ten_times_longer() -> Benchmark:
    short = [torch.randn(1, 8, 4096, 64) for _ in range(4)]
    long = [x.repeat(1, 1, 10, 1) for x in short]
    runs = [with_backward(partial(attention, mask=WINDOW), x[:3], x[3]) for x in (long, short)]
    peers = [Baseline("4096 tokens", runs[1])]
    return Benchmark(runs[0], peers, comparable=lambda result: result[0][:, :, :4096])


def _tiny() -> Benchmark:
    q, x, pattern = torch.randn(1, 1, 16, 16), torch.randn(16, 16), P.causal()
    return Benchmark(
        lambda: attention(q, q, q, pattern),
        [Baseline("F.linear", lambda: torch.nn.functional.linear(x, x), same_result=False)],
        expected=lambda: sdpa(q, q, q, is_causal=True),
    )


ATTENTION = [
    Case("window 256, D 64", partial(self_attention, WINDOW, flex=_in_window)),
    Case("window 256, D 64, with backward", partial(self_attention, WINDOW, backward=True)),
    Case("40,960 tokens, with backward", _ten_times_longer),
    Case("causal, D 64", partial(self_attention, P.causal())),
    Case("causal, D 64, with backward", partial(self_attention, P.causal(), backward=True)),
    *(
        Case(f"{name}, D {head_dim}", partial(prepare, head_dim))
        for name, prepare in [
            ("BigBird", _bigbird),
            ("window and global tokens", _with_globals),
            ("packed documents", _documents),
        ]
        for head_dim in (64, 128)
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


_HEADS, _LENGTH, _HEAD_DIM = 8, 4096, 64


def _on_portable(run: Run) -> Run:
    def reference() -> Any:
        with use_backend("portable"):
            return run()

    return reference


def _training(attend: Callable[..., Tensor], *parameter_shapes: tuple[int, ...]) -> Benchmark:
    """`attend` takes `q`, `k`, `v` and a tensor of each shape, which gets a gradient too."""
    *qkv, grad_output = torch.randn(4, 1, _HEADS, _LENGTH, _HEAD_DIM)
    ours = with_backward(attend, [*qkv, *map(torch.randn, parameter_shapes)], grad_output)
    plain = with_backward(partial(attention, mask=WINDOW), qkv, grad_output)
    return Benchmark(ours, [Baseline("the plain call", plain, False)], expected=_on_portable(ours))


def _with_lse() -> Benchmark:
    qkv = [torch.randn(1, _HEADS, _LENGTH, _HEAD_DIM, requires_grad=True) for _ in range(3)]
    (q, k, v), grad_output = qkv, torch.randn(1, _HEADS, _LENGTH, _HEAD_DIM)

    def ours() -> tuple[Tensor, ...]:
        results = attention(q, k, v, WINDOW, return_lse=True)
        return (*results, *torch.autograd.grad(results, qkv, [grad_output, grad_output[..., 0]]))

    plain = with_backward(partial(attention, mask=WINDOW), qkv, grad_output)
    return Benchmark(ours, [Baseline("the plain call", plain, False)], expected=_on_portable(ours))


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor:
    return attention(q, k, v, WINDOW, sinks=sinks)


def _with_relative_bias(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    return attention(q, k, v, WINDOW, relative_bias=table)


def _decoding_at_different_positions() -> Benchmark:
    """Both sides advance by a token at each call, so both lower the pattern again."""
    q, (k, v) = torch.randn(32, _HEADS, 1, _HEAD_DIM), torch.randn(2, 32, _HEADS, 2048, _HEAD_DIM)
    starts = torch.randperm(1024)[:32] + 256

    def decoder(first: Any) -> Run:
        steps = itertools.cycle(range(512))
        return lambda: attention(q, k, v, WINDOW, q_offset=first + next(steps))

    def one_by_one() -> Tensor:
        samples = zip(q[:, None], k[:, None], v[:, None], starts.tolist())
        return torch.cat([attention(q, k, v, WINDOW, q_offset=t) for q, k, v, t in samples])

    return Benchmark(
        decoder(starts), [Baseline("all at one", decoder(700), False)], expected=one_by_one
    )


def _graph(backward: bool) -> Benchmark:
    nodes, edges = 200_000, 2_000_000
    sources, targets = torch.randint(nodes, (2, edges))
    layout = Layout.from_indices(sources, targets, (nodes, nodes))
    *qkv, grad_output = torch.randn(4, 1, 1, nodes, _HEAD_DIM)

    def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return masked_matmul(q * _HEAD_DIM**-0.5, k.mT, layout).softmax() @ v

    def timed(forward: Callable[..., Tensor]) -> Run:
        return with_backward(forward, qkv, grad_output) if backward else lambda: forward(*qkv)

    return Benchmark(
        timed(partial(attention, mask=layout)), [Baseline("our three steps", timed(unfused))]
    )


OPTIONS = [
    Case("return_lse", _with_lse),
    Case("sinks", partial(_training, _with_sinks, (_HEADS,))),
    Case("softcap", partial(_training, partial(attention, mask=WINDOW, softcap=30.0))),
    Case("relative_bias", partial(_training, _with_relative_bias, (_HEADS, 2 * _LENGTH - 1))),
    Case("decoding 32 samples at 32 positions", _decoding_at_different_positions),
    Case("a graph of 2 million edges", partial(_graph, False)),
    Case("that graph, with backward", partial(_graph, True)),
]
