"""The kernels against themselves: in half precision, and on one thread."""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch

from ... import BlockSparseTensor, Layout, Pattern, attention
from ... import patterns as P
from ..timing import Case, Contest, Peer, Run
from ..workloads import on_one_thread, random_layout

Work = Callable[[torch.dtype], Run]


def _attention(pattern: Pattern, heads: int) -> Work:
    q, k, v = torch.randn(3, 1, heads, 4096, 64)
    return lambda dtype: partial(attention, q.to(dtype), k.to(dtype), v.to(dtype), pattern)


def _product(layout: Layout) -> Work:
    sparse = BlockSparseTensor.from_dense(torch.randn(layout.shape), layout)
    x = torch.randn(layout.shape[1], 512)
    return lambda dtype: partial(sparse.to(dtype).__matmul__, x.to(dtype))


def _long_rows() -> Layout:
    stored = torch.rand(128, 128) < 0.02
    stored[-3:] = True
    return Layout.from_block_mask(stored, 32)


_WORK: dict[str, Callable[[], Work]] = {
    "window attention": lambda: _attention(P.sliding_window(256), heads=8),
    "block-32 product": lambda: _product(random_layout((4096, 4096), 32, 0.1)),
    "attention with long rows": lambda: _attention(P.longformer(256, range(3968, 4096)), heads=1),
    "product with long rows": lambda: _product(_long_rows()),
}


def _half(name: str, dtype: torch.dtype) -> Contest:
    work = _WORK[name]()
    return Contest(work(dtype), [Peer("float32", work(torch.float32))])


def _threads(name: str) -> Contest:
    run = _WORK[name]()(torch.float32)
    return Contest(run, [Peer("1 thread", on_one_thread(run))])


CASES = [
    *(
        Case(f"{name}, {dtype}", partial(_half, name, getattr(torch, dtype)))
        for name in list(_WORK)[:2]
        for dtype in ("bfloat16", "float16")
    ),
    *(Case(f"{name}, threads", partial(_threads, name)) for name in _WORK),
]
