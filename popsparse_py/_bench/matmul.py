"""SpMM and SDDMM: in blocks, on single elements, and as a mixture of experts."""

from __future__ import annotations

from functools import partial
from typing import Callable, Sequence

import torch
from torch import Tensor

from .. import BlockSparseTensor, Layout, interop, masked_matmul
from .._ops.band_part import band_part
from .._utils import checks
from . import baselines
from .runner import Baseline, Benchmark, Rows
from .workloads import bind, kept_elements, random_layout


def against_dense(sparse: BlockSparseTensor, x: Tensor, others: list[Baseline]) -> Benchmark:
    """`sparse @ x` in float32, against torch's dense product and the best dense variant."""
    matrix, layout = sparse.to_dense(), sparse.layout
    return Benchmark(
        lambda: sparse @ x,
        [
            Baseline("dense", lambda: matrix @ x, is_dense=True, weight_bytes=4 * matrix.numel()),
            *others,
        ],
        2 * kept_elements(layout) * x.shape[1],
        dense=baselines.sparse_times_dense(matrix, x),
        weight_bytes=4 * sparse.values.numel() + layout._index.nbytes,
    )


def product(
    shape: Sequence[int] = (4096, 4096),
    block: checks.Block = 32,
    density: float = 0.1,
    columns: int = 512,
    bsr: bool = False,
    arrange: Callable[[Tensor], Tensor] = lambda x: x,
) -> Benchmark:
    layout = random_layout(shape, block, density)
    sparse = BlockSparseTensor.from_dense(torch.randn(*shape), layout)
    x, peers = arrange(torch.randn(shape[1], columns)), []
    if bsr:
        blocked = sparse.to_dense().to_sparse_bsr(layout.block)
        peers.append(Baseline("torch BSR", lambda: blocked @ x))
    return against_dense(sparse, x, peers)


def sddmm(side: int = 4096, block: int = 32, inner: int = 512) -> Benchmark:
    layout = random_layout((side, side), block, 0.1)
    a, b = torch.randn(side, inner), torch.randn(inner, side)

    def values(result: Tensor | BlockSparseTensor) -> Tensor:
        if isinstance(result, Tensor):
            result = BlockSparseTensor.from_dense(result, layout)
        return result.values

    return Benchmark(
        lambda: masked_matmul(a, b, layout),
        [Baseline("dense", lambda: a @ b, is_dense=True)],
        2 * kept_elements(layout) * inner,
        comparable=values,
        dense=baselines.product_of_inputs(a, b),
    )


def _tiny_product() -> Benchmark:
    x = torch.randn(16, 16)
    sparse = BlockSparseTensor.from_dense(x, random_layout((16, 16), 16, 1))
    return Benchmark(
        lambda: x @ sparse.mT, [Baseline("F.linear", lambda: torch.nn.functional.linear(x, x))]
    )


PRODUCT: Rows = {
    **{f"block {n}": partial(product, block=n, bsr=True) for n in (64, 32, 16, 8, 4)},
    "block (1, 4)": partial(product, block=(1, 4)),
    "block 32, 50% kept": partial(product, density=0.5),
    "block 32, 100% kept": partial(product, density=1),
    "masked_matmul, block 32, inner 512": sddmm,
    "tiny inputs": _tiny_product,
}


_SIDE, _DENSITY = 4096, 0.1


def _matrix() -> BlockSparseTensor:
    layout = Layout.from_dense_mask(torch.rand(_SIDE, _SIDE) < _DENSITY, 1)
    return BlockSparseTensor(torch.randn(layout.num_blocks, 1, 1), layout)


def _csr(sparse: BlockSparseTensor) -> list[Tensor]:
    """As torch's CSR, with int32 and with int64 indices."""
    csr = interop.to_torch(sparse, "csr")
    indices = csr.crow_indices().int(), csr.col_indices().int()
    return [torch.sparse_csr_tensor(*indices, csr.values(), csr.shape, check_invariants=True), csr]


def _stored_values(result: BlockSparseTensor | Tensor) -> Tensor:
    if isinstance(result, BlockSparseTensor):
        return result.values.flatten()
    return (result.coalesce() if result.is_sparse else result).values()


def _csr_product() -> Benchmark:
    sparse, x = _matrix(), torch.randn(_SIDE, 512)
    peer = Baseline("torch CSR", [partial(torch.matmul, csr, x) for csr in _csr(sparse)])
    return against_dense(sparse, x, [peer])


def _csr_sddmm() -> Benchmark:
    sparse, a, b = _matrix(), torch.randn(_SIDE, 64), torch.randn(_SIDE, 64).mT
    settings = [partial(torch.sparse.sampled_addmm, csr, a, b, beta=0) for csr in _csr(sparse)]
    return Benchmark(
        lambda: masked_matmul(a, b, sparse.layout),
        [Baseline("sampled_addmm", settings)],
        2 * sparse.layout.num_blocks * 64,
        comparable=_stored_values,
    )


def _softmax() -> Benchmark:
    sparse = _matrix()
    coo = interop.to_torch(sparse, "coo")
    peer = Baseline("torch COO", lambda: torch.sparse.softmax(coo, 1))
    return Benchmark(sparse.softmax, [peer], comparable=_stored_values)


def _band() -> Benchmark:
    x = torch.randn(64, 512, 512)
    peer = Baseline("triu and tril", lambda: x.triu(-64).tril(32))
    return Benchmark(lambda: band_part(x, 64, 32), [peer])


ELEMENTS: Rows = {
    "4096x4096, 10% kept, times 512 columns": _csr_product,
    "sampled product on it, inner size 64": _csr_sddmm,
    "softmax on it": _softmax,
    "band_part on [64, 512, 512]": _band,
}


_EXPERTS, _FEATURES, _HIDDEN, _WIDTH = 32, 512, 1024, 128


def _mixture(tokens: int, chosen: int, height: int = 1, backward: bool = False) -> Benchmark:
    """Routes each run of `height` tokens to `chosen` experts. The baseline loops over experts."""
    scores = torch.rand(tokens // height, _EXPERTS)
    routes = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(chosen)[1], True)
    stored = routes.repeat_interleave(_HIDDEN // _WIDTH, 1)
    layout = Layout.from_block_mask(stored, (height, _WIDTH))
    members = {
        expert: taken.nonzero()[:, 0]
        for expert, taken in enumerate(routes.repeat_interleave(height, 0).T)
        if taken.any()
    }

    def ours(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return masked_matmul(x, up, layout) @ down

    def loop(x: Tensor, up: Tensor, down: Tensor) -> Tensor:
        if backward:  # each slice would get a gradient as large as all the weights
            ups, downs = up.split(_HIDDEN, 1), down.split(_HIDDEN)
        out = torch.zeros_like(x)
        for expert, rows in members.items():
            own = slice(expert * _HIDDEN, (expert + 1) * _HIDDEN)
            first, second = (ups[expert], downs[expert]) if backward else (up[:, own], down[own])
            out.index_add_(0, rows, x[rows] @ first @ second)
        return out

    x, hidden = torch.randn(tokens, _FEATURES), _EXPERTS * _HIDDEN
    inputs = x, torch.randn(_FEATURES, hidden), torch.randn(hidden, _FEATURES)
    timed = partial(bind, inputs=inputs, grad_output=torch.randn_like(x) if backward else None)
    flops = (12 if backward else 4) * _FEATURES * kept_elements(layout)
    return Benchmark(timed(ours), [Baseline("loop", timed(loop))], flops)


EXPERTS: Rows = {
    "1 token, top 1": partial(_mixture, 1, 1),
    "1 token, top 2": partial(_mixture, 1, 2),
    "64 tokens, top 2": partial(_mixture, 64, 2),
    "512 tokens, top 2": partial(_mixture, 512, 2),
    "512 tokens, top 2, forward and backward": partial(_mixture, 512, 2, backward=True),
    "512 tokens, top 1, block 128": partial(_mixture, 512, 1, height=128),
}
