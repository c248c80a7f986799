"""`flex_attention` and `varlen_attn`: 8 heads, 4096 tokens and a window of 256 by default."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .. import attention
from .. import patterns as P
from .._compat import versions
from ..interop import flex_attention, varlen_attn
from .runner import Baseline, Benchmark, Rows
from .workloads import bind, flex, sdpa

_HEADS, _LENGTH, _HEAD_DIM, _WINDOW = 8, 4096, 64, 256
_SIDE = 64  # of the image, for the 2-D bias

Mod = Callable[..., Tensor]


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (i >= j) & (i - j < _WINDOW)


def _soft_cap() -> Mod:
    return lambda score, b, h, i, j: 30 * torch.tanh(score / 30)


def _alibi() -> Mod:
    slopes = torch.exp2(-torch.arange(1.0, _HEADS + 1))
    return lambda score, b, h, i, j: score + slopes[h] * (j - i)


def _decay() -> Mod:
    rates = torch.rand(_HEADS) / _WINDOW
    return lambda score, b, h, i, j: score * torch.exp(rates[h] * (j - i))


def _image_bias() -> Mod:
    table = torch.randn(_HEADS, 2 * _SIDE - 1, 2 * _SIDE - 1)

    def mod(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        down, across = i // _SIDE - j // _SIDE, i % _SIDE - j % _SIDE
        return score + table[h, down + _SIDE - 1, across + _SIDE - 1]

    return mod


def _gelu() -> Mod:
    """The kernel cannot interpret this one, so its forward pass runs in chunks too."""
    return lambda score, b, h, i, j: torch.nn.functional.gelu(score)


def _by_pieces(mod: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The reference: dense attention of each piece of the queries to the keys near it."""
    pieces, heads = [], torch.arange(_HEADS)[:, None, None]
    for i in torch.arange(_LENGTH).split(_WINDOW):
        j = torch.arange(max(0, int(i[0]) - _WINDOW), int(i[-1]) + 1)
        scores = q[:, :, i] @ k[:, :, j].mT * _HEAD_DIM**-0.5
        scores = scores if mod is None else mod(scores, 0, heads, i[:, None], j)
        weights = scores.masked_fill(~_in_window(i[:, None], j), -torch.inf).softmax(3)
        pieces.append(weights @ v[:, :, j])
    return torch.cat(pieces, 2)


def modified(make: Callable[[], Any], backward: bool = False, compiled: bool = False) -> Benchmark:
    """Forward against compiled FlexAttention, and with backward against causal SDPA."""
    from torch.nn.attention.flex_attention import create_block_mask

    *qkv, grad_output = torch.randn(4, 1, _HEADS, _LENGTH, _HEAD_DIM)
    timed, mod = partial(bind, inputs=qkv, grad_output=grad_output if backward else None), make()
    if backward:
        peer = Baseline("causal SDPA", timed(partial(sdpa, is_causal=True)), same_result=False)
    else:
        settings = flex(_in_window, _LENGTH, "cpu", [32, 64, 128, 256], ["default"])
        peer = Baseline("FlexAttention", [timed(partial(x, score_mod=mod)) for x in settings])
    mask = create_block_mask(lambda b, h, i, j: _in_window(i, j), 1, 1, _LENGTH, _LENGTH, "cpu")
    ours = torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    kept = _WINDOW * _LENGTH - _WINDOW * (_WINDOW - 1) // 2
    return Benchmark(
        timed(partial(ours, score_mod=mod, block_mask=mask)),
        [peer],
        (14 if backward else 4) * _HEADS * _HEAD_DIM * kept,
        expected=timed(partial(_by_pieces, mod)),
    )


def packed(backward: bool = False) -> Benchmark:
    """64 causal sequences of 16 to 512 tokens, against the same as a pattern."""
    lengths = torch.randint(16, 513, (64,))
    offsets, longest = torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).int(), int(lengths.max())
    *qkv, grad_output = torch.randn(4, int(offsets[-1]), _HEADS, _HEAD_DIM)
    pattern = P.causal() & P.documents(lengths.tolist())

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(-1, 0))

    def documents(*operands: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in operands)
        return attention(q, k, v, pattern)[0].transpose(0, 1)

    def timed(forward: Callable[..., Tensor], by_head: bool = False) -> Any:
        inputs = [x.transpose(0, 1).contiguous().transpose(0, 1) if by_head else x for x in qkv]
        return bind(forward, inputs, grad_output if backward else None)

    peers = [
        Baseline("our documents pattern", timed(documents)),
        Baseline("that on copies ordered by head", timed(documents, True)),
    ]
    kept = int((lengths * (lengths + 1)).sum()) // 2
    return Benchmark(timed(ours), peers, (14 if backward else 4) * _HEADS * _HEAD_DIM * kept)


def paged(page_size: int, sequences: int = 32, keys: int = 4096) -> Benchmark:
    """One query for each sequence, whose pages are shuffled, against its keys in one piece."""
    q, pages = torch.randn(sequences, _HEADS, _HEAD_DIM), sequences * keys // page_size
    pools = torch.randn(2, pages, page_size, _HEADS, _HEAD_DIM)
    table = torch.randperm(pages).view(sequences, -1)
    k, v = pools[:, table].flatten(1, 3)
    by_head = [x.unflatten(0, (sequences, keys)).transpose(1, 2).contiguous() for x in (k, v)]
    offsets = torch.arange(sequences + 1)
    in_pages: Any = {"block_table": table.int(), "seqused_k": torch.full((sequences,), keys)}
    peers = [
        Baseline("in one piece", partial(varlen_attn, q, k, v, offsets, offsets * keys, 1, keys)),
        Baseline(
            "attention on copies ordered by head",
            lambda: attention(q[:, :, None], by_head[0], by_head[1], P.full())[:, :, 0],
        ),
    ]
    return Benchmark(
        lambda: varlen_attn(q, pools[0], pools[1], offsets, None, 1, keys, **in_pages),
        peers,
        4 * _HEADS * _HEAD_DIM * sequences * keys,
    )


_NOT_FUSED = {"decay": _decay, "2-D bias": _image_bias, "GELU": _gelu}
_FLEX: Rows = {
    "no score_mod": partial(modified, lambda: None),
    "soft cap": partial(modified, _soft_cap),
    "ALiBi": partial(modified, _alibi),
    **{
        f"{name}{suffix}": partial(modified, make, backward, compiled)
        for name, make in _NOT_FUSED.items()
        for suffix, backward, compiled in (
            ("", False, False),
            (", compiled", False, True),
            (", with backward", True, False),
        )
    },
}
FLEX: Rows = _FLEX if versions.HAS_FLEX else {}
VARLEN: Rows = {
    "64 sequences": packed,
    "64 sequences, with backward": partial(packed, True),
    "decoding 32 sequences in pages of 16": partial(paged, 16),
    "decoding 32 sequences in pages of 256": partial(paged, 256),
}
