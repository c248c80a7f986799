"""The Triton kernels in bfloat16: attention, `TopK`, decoding and a sparse product."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ... import BlockSparseTensor, TopK, attention, patterns, use_backend
from ..timing import Case, Contest, Peer, Run
from ..workloads import random_layout, sdpa, with_backward

DEVICE = "cuda"
_WINDOW = 512
_DOCUMENTS = (1, 7, 2, 12, 3, 1, 5)  # their shares of a sample, whose borders lie inside blocks
_LONG = 131072
_CHECKED = 64  # of the last queries, whose results are compared with a dense computation
_SHARPNESS = 4  # of queries, as a flat mean of thousands of values is too small to show an error
_CAUSAL = patterns.causal()


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _ours(*arguments: Any, **options: Any) -> Tensor:
    with use_backend("cuda"):
        return attention(*arguments, **options)


def _flex(keeps: Callable[..., Tensor], length: int) -> list[Callable[..., Tensor]]:
    """Compiled FlexAttention, as it comes and autotuned, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    mask = create_block_mask(lambda b, h, i, j: keeps(i, j), None, None, length, length, DEVICE)
    compiled: list[Any] = [
        torch.compile(flex_attention, dynamic=False, mode=mode)
        for mode in ("default", "max-autotune-no-cudagraphs")
    ]
    return [partial(function, block_mask=mask) for function in compiled]


def _causal_by_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return sdpa(q, k, v, is_causal=True)


def _mask(name: str, batch: int, length: int) -> tuple[dict[str, Any], Callable[..., Tensor]]:
    """Our arguments for it, and its function of a query's and a key's position."""
    if name == "causal":
        return {"mask": _CAUSAL}, lambda i, j: i >= j
    if name == "window":
        return {"mask": patterns.sliding_window(_WINDOW)}, lambda i, j: (i >= j) & (i - j < _WINDOW)
    ends = torch.tensor(_DOCUMENTS).cumsum(0) * length // sum(_DOCUMENTS)
    ids = torch.bucketize(torch.arange(length), ends, right=True).to(DEVICE)
    arguments = {"mask": _CAUSAL, "segment_ids": ids.expand(batch, -1)}
    return arguments, lambda i, j: (i >= j) & (ids[i] == ids[j])


def _attention(
    name: str, depth: int, backward: bool, sizes: tuple[int, ...] = (4, 16, 16384)
) -> Contest:
    *inputs, upstream = (_randn(*sizes, depth) for _ in range(4))
    arguments, keeps = _mask(name, sizes[0], sizes[2])

    def timed(forward: Callable[..., Tensor]) -> Run:
        return with_backward(forward, inputs, upstream) if backward else partial(forward, *inputs)

    causal = [timed(partial(sdpa, is_causal=True)), timed(_causal_by_cudnn)]
    peers = [
        Peer("FlexAttention", [timed(flex) for flex in _flex(keeps, sizes[2])]),
        Peer("causal SDPA", causal, same_result=name == "causal"),
    ]
    return Contest(timed(partial(_ours, **arguments)), peers)


def _top_k(rule: TopK, heads: tuple[int, int], length: int = _LONG, depth: int = 128) -> Contest:
    """With the choice. `heads` are those of the queries and of the keys."""
    q = _randn(1, heads[0], length, depth) * _SHARPNESS
    k, v = (_randn(1, heads[1], length, depth) for _ in range(2))
    all_k, all_v = (x.repeat_interleave(heads[0] // heads[1], 1) for x in (k, v))

    def expected() -> Tensor:
        with use_backend("cuda"):
            indices = rule.choose(q, k, _CAUSAL).indices
        (height, width), keys = rule.block, torch.arange(length, device=DEVICE)
        queries = keys[-_CHECKED:]
        lists = indices[:, :, queries // height].repeat_interleave(heads[0] // len(indices[0]), 1)
        listed = lists.new_zeros((*lists.shape[:3], length // width + 2), dtype=torch.bool)
        kept = listed.scatter_(3, lists + 1, True)[..., keys // width + 1]
        return sdpa(q[:, :, queries], all_k, all_v, attn_mask=kept & (keys <= queries[:, None]))

    causal: list[Run] = [
        partial(sdpa, q, all_k, all_v, is_causal=True),
        partial(_causal_by_cudnn, q, all_k, all_v),
    ]
    return Contest(
        partial(_ours, q, k, v, _CAUSAL, select=rule),
        [Peer("causal SDPA", causal, same_result=False)],
        expected=expected,
        comparable=lambda out: out[:, :, -_CHECKED:],
    )


def _decoding(keys: int = _LONG, heads: tuple[int, int] = (32, 8), depth: int = 128) -> Contest:
    """At a position whose layout is cached, as it is for all but a model's first layer."""
    q = _randn(1, heads[0], 1, depth) * _SHARPNESS
    k, v = (_randn(1, heads[1], keys, depth) for _ in range(2))
    by_key_head = q.view(1, heads[1], -1, depth)  # the heads that share keys, passed as queries
    settings: list[Run] = [
        lambda: sdpa(by_key_head, k, v).reshape(q.shape),
        lambda: sdpa(q, k, v, enable_gqa=True),
    ]
    return Contest(partial(_ours, q, k, v, _CAUSAL, q_offset=keys - 1), [Peer("SDPA", settings)])


def _product(side: int = 8192, columns: int = 4096) -> Contest:
    layout = random_layout((side, side), 64, 0.1)
    sparse, x = BlockSparseTensor.from_dense(_randn(side, side), layout), _randn(side, columns)
    matrix = sparse.to_dense()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its support is in beta
        blocked = matrix.to_sparse_bsr(layout.block)

    def ours() -> Tensor:
        with use_backend("cuda"):
            return sparse @ x

    return Contest(
        ours, [Peer("dense", lambda: matrix @ x), Peer("torch BSR", lambda: blocked @ x)]
    )


CASES = [
    *(
        Case(f"attention, {name}, D {depth}{suffix}", partial(_attention, name, depth, backward))
        for name in ("window", "causal", "packed documents")
        for depth in (64, 128)
        for suffix, backward in [("", False), (", with backward", True)]
    ),
    Case("decoding, 131,072 keys", _decoding),
    Case("sparse x dense, block 64, 10% kept", _product),
    Case("TopK, block (128, 128)", partial(_top_k, TopK(4096, (128, 128)), (8, 8))),
    Case(
        "TopK, block (1, 64), one list for 16 heads",
        partial(_top_k, TopK(4096, (1, 64), shared=True), (16, 1)),
    ),
    Case("TopK, block (1, 16)", partial(_top_k, TopK(4096), (8, 8))),
]
