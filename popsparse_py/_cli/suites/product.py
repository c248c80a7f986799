"""Sparse x dense and the sampled product: 4096 x 4096, a tenth kept, 512 columns."""

from __future__ import annotations

from functools import partial

import torch

from ... import BlockSparseTensor
from ..timing import Case, Contest, Peer
from ..workloads import product, random_layout, sampled_product


def _tiny() -> Contest:
    x = torch.randn(16, 16)
    sparse = BlockSparseTensor.from_dense(x, random_layout((16, 16), 16, 1))
    return Contest(
        lambda: x @ sparse.mT, [Peer("F.linear", lambda: torch.nn.functional.linear(x, x))]
    )


CASES = [
    *(
        Case(f"block {block}", partial(product, block=block, bsr=True))
        for block in (64, 32, 16, 8, 4)
    ),
    Case("block (1, 4)", partial(product, block=(1, 4))),
    Case("block 32, 50% kept", partial(product, density=0.5)),
    Case("block 32, 100% kept", partial(product, density=1)),
    Case("masked_matmul, block 32, inner 512", sampled_product),
    Case("tiny inputs", _tiny),
]
