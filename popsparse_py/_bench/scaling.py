"""How the kernels scale: with the dtype, the thread count, and sizes and strides."""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch
from torch import Tensor

from .. import BlockSparseTensor, Layout, Pattern, attention
from .. import patterns as P
from .attention import self_attention, window
from .matmul import product, sddmm
from .runner import Baseline, Benchmark, Rows
from .timing import Run
from .workloads import random_layout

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


def _half(name: str, dtype: torch.dtype) -> Benchmark:
    work = _WORK[name]()
    return Benchmark(work(dtype), [Baseline("float32", work(torch.float32))])


def _on_one_thread(run: Run) -> Run:
    def alone() -> object:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return run()
        finally:
            torch.set_num_threads(threads)

    return alone


def _threads(name: str) -> Benchmark:
    run = _WORK[name]()(torch.float32)
    return Benchmark(run, [Baseline("1 thread", _on_one_thread(run))])


SCALING: Rows = {
    **{
        f"{name}, {dtype}": partial(_half, name, getattr(torch, dtype))
        for name in list(_WORK)[:2]
        for dtype in ("bfloat16", "float16")
    },
    **{f"{name}, threads": partial(_threads, name) for name in _WORK},
}


def _swapped(x: Tensor, first: int, second: int) -> Tensor:
    """The same numbers, with two dimensions exchanged in memory."""
    return x.transpose(first, second).contiguous().transpose(first, second)


_heads_last = partial(window, arrange=partial(_swapped, first=1, second=2))
_transposed = partial(_swapped, first=-1, second=-2)

# Sizes and strides next to the headline ones, where a kernel could be much slower.
SWEEP: Rows = {
    "attention, 4000 tokens": partial(window, length=4000),
    **{f"attention, D {n}": partial(window, head_dim=n) for n in (32, 50, 80, 128)},
    "attention, D 80, with backward": partial(window, head_dim=80, backward=True),
    "attention, stored as [B, L, H, D]": _heads_last,
    "attention, stored as [B, L, H, D], with backward": partial(_heads_last, backward=True),
    "attention, stored as [B, H, D, L]": partial(window, arrange=_transposed),
    **{
        f"attention, causal, {n} tokens": partial(self_attention, P.causal(), n) for n in (128, 512)
    },
    **{
        f"product, {n} columns": partial(product, columns=n)
        for n in (1, 4, 5, 8, 16, 32, 64, 500, 2048)
    },
    **{
        f"product, {m}x{n}": partial(product, (m, n))
        for m, n in [(3072, 768), (768, 3072), (4000, 4000)]
    },
    **{f"product, block {n}": partial(product, block=n) for n in (2, (4, 1), 12, 128)},
    "product, transposed dense side": partial(product, arrange=_transposed),
    **{f"masked_matmul, block {n}": partial(sddmm, block=n) for n in (4, 8, 12, 16, 64)},
    **{f"masked_matmul, inner {n}": partial(sddmm, inner=n) for n in (64, 500)},
}
