"""Sizes and strides next to the headline ones, where a kernel could fall off a cliff."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ... import patterns as P
from ..timing import Case
from ..workloads import product, sampled_product, self_attention

OPTIONAL = True

_window = partial(self_attention, P.sliding_window(256))


def _swapped(x: Tensor, first: int, second: int) -> Tensor:
    """The same numbers, with two dimensions exchanged in memory."""
    return x.transpose(first, second).contiguous().transpose(first, second)


_heads_last = partial(_swapped, first=1, second=2)
_transposed = partial(_swapped, first=-1, second=-2)

CASES = [
    Case("attention, 4000 tokens", partial(_window, length=4000)),
    *(Case(f"attention, D {depth}", partial(_window, depth=depth)) for depth in (32, 50, 80, 128)),
    Case("attention, D 80, with backward", partial(_window, depth=80, backward=True)),
    Case("attention, stored as [B, L, H, D]", partial(_window, arrange=_heads_last)),
    Case(
        "attention, stored as [B, L, H, D], with backward",
        partial(_window, arrange=_heads_last, backward=True),
    ),
    Case("attention, stored as [B, H, D, L]", partial(_window, arrange=_transposed)),
    *(
        Case(f"attention, causal, {n} tokens", partial(self_attention, P.causal(), n))
        for n in (128, 512)
    ),
    *(
        Case(f"product, {n} columns", partial(product, columns=n))
        for n in (1, 4, 5, 8, 16, 32, 64, 500, 2048)
    ),
    *(
        Case(f"product, {m}x{n}", partial(product, (m, n)))
        for m, n in [(3072, 768), (768, 3072), (4000, 4000)]
    ),
    *(
        Case(f"product, block {block}", partial(product, block=block))
        for block in (2, (4, 1), 12, 128)
    ),
    Case("product, transposed dense side", partial(product, arrange=_transposed)),
    *(
        Case(f"masked_matmul, block {block}", partial(sampled_product, block=block))
        for block in (4, 8, 12, 16, 64)
    ),
    *(Case(f"masked_matmul, inner {n}", partial(sampled_product, inner=n)) for n in (64, 500)),
]
