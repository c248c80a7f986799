"""Top-k block selection: 1024 of 32,768 keys for each query, against plain `causal()`."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .. import Selection, TopK, attention
from .. import patterns as P
from .._compat import versions
from .._layout.arithmetic import Pair
from ..interop._flex import kv_blocks
from .runner import Baseline, Benchmark, Rows
from .timing import Run
from .workloads import bind, last_queries, selected_reference

_LENGTH, _KEYS, _HEAD_DIM = 32768, 1024, 64
_CAUSAL = P.causal()
_TOP_K = TopK(_KEYS, block=(1, 32))
_attend = partial(attention, mask=_CAUSAL)


def random_selection(groups: int, length: int, block: Pair, among: int | None = None) -> Selection:
    """Distinct unmasked blocks for each row, unordered; with `among`, from the first so many."""
    (height, width), count = block, _KEYS // block[1]
    visible = (torch.arange(height, length + height, height).clamp(max=length) - 1) // width + 1
    visible = visible.clamp(min=count, max=among)[:, None]
    # One from each of `count` equal ranges, all then rotated by a random amount.
    edges = visible * torch.arange(count + 1) // count
    chosen = (torch.rand(1, groups, len(visible), count) * edges.diff()).int() + edges[:, :-1].int()
    chosen += torch.randint(length, (1, groups, len(visible), 1), dtype=torch.int32)
    return Selection((chosen % visible.int())[..., torch.randperm(count)], block)


def _flex(q: Tensor, k: Tensor, v: Tensor, selection: Selection) -> Run:
    """Compiled FlexAttention on the same blocks, which needs its mask only on the diagonal."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    indices, side = selection.indices[0].long(), selection.block[0]
    count = indices.shape[1]
    listed = torch.zeros(len(indices), count, count, dtype=torch.bool).scatter_(2, indices, True)
    diagonal, below = kv_blocks(listed.tril().triu()), kv_blocks(listed.tril(-1))
    mask = BlockMask.from_kv_blocks(*diagonal, *below, side, lambda b, h, i, j: i >= j)
    torch.compiler.reset()
    return partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=mask)


def _benchmark(
    select: Callable[[], Selection | TopK],
    backward: bool = False,
    heads: Pair = (4, 4),
    flex: bool = False,
) -> Benchmark:
    """`heads` counts the query heads and the KV heads."""
    q, grad_output = torch.randn(2, 1, heads[0], _LENGTH, _HEAD_DIM)
    k, v = torch.randn(2, 1, heads[1], _LENGTH, _HEAD_DIM)
    given = select()
    selection = given.choose(q, k, _CAUSAL) if isinstance(given, TopK) else given
    timed = partial(bind, inputs=(q, k, v), grad_output=grad_output if backward else None)
    peers = [Baseline("plain causal", timed(_attend), same_result=False)]
    if flex and versions.HAS_FLEX:
        peers.append(Baseline("FlexAttention", _flex(q, k, v, selection)))
    flops = (14 if backward else 4) * heads[0] * _LENGTH * _KEYS * _HEAD_DIM
    expected = partial(selected_reference, q, k, v, selection)
    return Benchmark(timed(partial(_attend, select=given)), peers, flops, expected, last_queries)


def _given(block: Pair, among: int | None = None, **settings: Any) -> Callable[[], Benchmark]:
    groups = settings.get("heads", (4, 4))[1]
    return partial(_benchmark, partial(random_selection, groups, _LENGTH, block, among), **settings)


def _bfloat16(block: Pair, length: int = _LENGTH) -> Benchmark:
    bf16 = torch.randn(3, 1, 4, length, _HEAD_DIM).bfloat16()
    q, k, v = bf16.float()
    selection = random_selection(4, length, block)
    attend = partial(_attend, select=selection)
    peers = [Baseline("our float32", partial(attend, q, k, v))]
    flops = 4 * 4 * length * _KEYS * _HEAD_DIM
    expected = partial(selected_reference, q, k, v, selection)
    return Benchmark(partial(attend, *bf16), peers, flops, expected, last_queries)


def _ten_times_the_length() -> Benchmark:
    def prepare(length: int) -> tuple[Run, Run]:
        q, k, v = torch.randn(3, 1, 4, length, _HEAD_DIM)
        selection = random_selection(4, length, (1, 32))
        ours = partial(attention, q, k, v, _CAUSAL, select=selection)
        return ours, partial(selected_reference, q, k, v, selection)

    (ours, expected), (short, _) = prepare(10 * _LENGTH), prepare(_LENGTH)
    return Benchmark(ours, [Baseline("32,768 tokens", short, False)], 0, expected, last_queries)


def _decoding() -> Benchmark:
    """Each call is the next step, so one in 32 completes a block and extends the pooled keys."""
    q, (k, v) = torch.randn(1, 4, 1, _HEAD_DIM), torch.randn(2, 1, 4, _LENGTH, _HEAD_DIM)
    first = _LENGTH - 1024
    at_first = latest = _TOP_K.summarise(k[:, :, : first - 1])
    our_ends, plain_ends = (itertools.cycle(range(first, _LENGTH)) for _ in range(2))

    def step() -> Tensor:
        nonlocal latest
        end = next(our_ends)
        keys, values = k[:, :, :end], v[:, :, :end]
        latest = _TOP_K.summarise(keys, previous=at_first if end == first else latest)
        selection = _TOP_K.choose(q, keys, _CAUSAL, q_offset=end - 1, summaries=latest)
        return attention(q, keys, values, _CAUSAL, q_offset=end - 1, select=selection)

    def plain() -> Tensor:
        end = next(plain_ends)
        return attention(q, k[:, :, :end], v[:, :, :end], _CAUSAL, q_offset=end - 1)

    selection = _TOP_K.choose(q, k[:, :, :first], _CAUSAL, q_offset=first - 1)
    expected = partial(selected_reference, q, k[:, :, :first], v[:, :, :first], selection)
    return Benchmark(step, [Baseline("the whole cache", plain, False)], expected=expected)


SELECTION: Rows = {
    "given, block (64, 64)": _given((64, 64), flex=True),
    "given, block (1, 32)": _given((1, 32)),
    "given, block (1, 32), with backward": _given((1, 32), backward=True),
    "given, block (1, 32), all among the first 40": _given((1, 32), among=40),
    "given, block (1, 16)": _given((1, 16)),
    "given, block (1, 8)": _given((1, 8)),
    "given, block (1, 1), 16 heads on one key head": _given((1, 1), heads=(16, 1)),
    "given, block (1, 32), 327,680 tokens": _ten_times_the_length,
    "bfloat16, given, block (64, 64)": partial(_bfloat16, (64, 64)),
    "bfloat16, given, block (1, 32)": partial(_bfloat16, (1, 32)),
    "TopK, block (1, 32)": partial(_benchmark, lambda: _TOP_K),
    "TopK, block (1, 32), with backward": partial(_benchmark, lambda: _TOP_K, True),
    "TopK, one decoding step": _decoding,
}
