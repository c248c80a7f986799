"""`BlockSparseLinear` against dense layers: 4096 x 4096, a tenth kept, 512 rows, with a bias."""

from __future__ import annotations

from functools import partial

import torch
from torch.nn import functional

from ...nn import BlockSparseLinear
from ..layers import linear
from ..timing import Case, Contest, Peer
from ..workloads import random_layout

_bfloat16, _int8 = partial(linear, precision="bfloat16"), partial(linear, precision="int8")


def _tiny() -> Contest:
    sparse = BlockSparseLinear(16, 16, random_layout((16, 16), 16, 1)).requires_grad_(False)
    dense, x = sparse.to_dense(), torch.randn(16, 16)
    plain = partial(functional.linear, x, dense.weight, dense.bias)
    return Contest(
        partial(sparse, x), [Peer("F.linear", plain), Peer("nn.Linear", partial(dense, x))]
    )


CASES = [
    *(Case(f"block {block}", partial(linear, block)) for block in (64, 32, 16, 8, 4, (1, 4))),
    Case("block 32, 50% kept", partial(linear, density=0.5)),
    Case("block 32, 100% kept", partial(linear, density=1)),
    Case("block 32, forward and backward", partial(linear, backward=True)),
    Case("block 32, 1 row", partial(linear, rows=1)),
    Case("768 to 3072, block 32, 1 row", partial(linear, rows=1, inputs=768, outputs=3072)),
    Case("768 to 3072, block 32, 512 rows", partial(linear, inputs=768, outputs=3072)),
    *(
        Case(f"bfloat16, block {block}{suffix}", partial(_bfloat16, block, backward=backward))
        for suffix, backward in [("", False), (", forward and backward", True)]
        for block in (32, 16)
    ),
    *(Case(f"int8, block {block}", partial(_int8, block)) for block in (32, 16, 4)),
    Case("int8, block 16, 1 row", partial(_int8, 16, rows=1)),
    Case("int8, block 16, 16 rows", partial(_int8, 16, rows=16)),
    Case("tiny inputs", _tiny),
]
