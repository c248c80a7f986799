"""The Triton kernels in bfloat16: attention over 16,384 tokens, and an 8192 x 8192 product."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ... import BlockSparseTensor, attention, patterns, use_backend
from ..timing import Case, Contest, Peer, Run
from ..workloads import random_layout, sdpa, with_backward

DEVICE = "cuda"
_WINDOW = 512


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _flex(length: int) -> list[Callable[..., Tensor]]:
    """Compiled FlexAttention, as it comes and autotuned, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    mask = create_block_mask(
        lambda b, h, i, j: (i >= j) & (i - j < _WINDOW), None, None, length, length, DEVICE
    )
    compiled: list[Any] = [
        torch.compile(flex_attention, dynamic=False, mode=mode)
        for mode in ("default", "max-autotune-no-cudagraphs")
    ]
    return [partial(function, block_mask=mask) for function in compiled]


def _causal_by_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return sdpa(q, k, v, is_causal=True)


def _attention(depth: int, backward: bool, sizes: tuple[int, ...] = (4, 16, 16384)) -> Contest:
    *inputs, upstream = (_randn(*sizes, depth) for _ in range(4))
    pattern = patterns.sliding_window(_WINDOW)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with use_backend("cuda"):
            return attention(q, k, v, pattern)

    def timed(forward: Callable[..., Tensor]) -> Run:
        return with_backward(forward, inputs, upstream) if backward else partial(forward, *inputs)

    causal = [timed(partial(sdpa, is_causal=True)), timed(_causal_by_cudnn)]
    peers = [
        Peer("FlexAttention", [timed(flex) for flex in _flex(sizes[2])]),
        Peer("causal SDPA", causal, same_result=False),
    ]
    return Contest(timed(ours), peers)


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
        Case(
            f"attention, window {_WINDOW}, D {depth}{suffix}", partial(_attention, depth, backward)
        )
        for depth in (64, 128)
        for suffix, backward in [("", False), (", with backward", True)]
    ),
    Case("sparse x dense, block 64, 10% kept", _product),
]
