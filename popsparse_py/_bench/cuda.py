"""The Triton kernels in bfloat16: attention, `TopK`, decoding and a sparse product."""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch
from torch import Tensor

from .. import BlockSparseTensor, TopK, attention, use_backend
from .. import patterns as P
from .runner import Baseline, Benchmark, Rows
from .timing import Run
from .workloads import bind, flex, last_queries, random_layout, sdpa, selected_reference

DEVICE = "cuda"
_WINDOW = 512
_DOCUMENTS = (1, 7, 2, 12, 3, 1, 5)  # relative lengths, so that boundaries fall inside blocks
_LONG = 131072
_SHARPNESS = 4  # scales the queries: a uniform mean of thousands of values would hide an error
_CAUSAL = P.causal()
_on_cuda = use_backend("cuda")  # as a decorator
_ours = _on_cuda(attention)


def _randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def _causal_by_cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        return sdpa(q, k, v, is_causal=True)


_CAUSAL_SDPA: list[Callable[..., Tensor]] = [partial(sdpa, is_causal=True), _causal_by_cudnn]


def _attention(
    name: str, head_dim: int, backward: bool, sizes: tuple[int, ...] = (4, 16, 16384)
) -> Benchmark:
    *qkv, grad_output = (_randn(*sizes, head_dim) for _ in range(4))
    timed = partial(bind, inputs=qkv, grad_output=grad_output if backward else None)
    ends = torch.tensor(_DOCUMENTS).cumsum(0) * sizes[2] // sum(_DOCUMENTS)
    ids = torch.bucketize(torch.arange(sizes[2]), ends, right=True).to(DEVICE)
    mask = P.sliding_window(_WINDOW) if name == "window" else _CAUSAL
    segment_ids = ids.expand(sizes[0], -1) if name == "packed documents" else None
    keeps = {
        "causal": lambda i, j: i >= j,
        "window": lambda i, j: (i >= j) & (i - j < _WINDOW),
        "packed documents": lambda i, j: (i >= j) & (ids[i] == ids[j]),
    }[name]
    settings = flex(keeps, sizes[2], DEVICE, [128], ["default", "max-autotune-no-cudagraphs"])
    peers = [
        Baseline("FlexAttention", [timed(x) for x in settings]),
        Baseline("causal SDPA", [timed(x) for x in _CAUSAL_SDPA], same_result=name == "causal"),
    ]
    return Benchmark(timed(partial(_ours, mask=mask, segment_ids=segment_ids)), peers)


def _top_k(
    select: TopK, heads: tuple[int, int], length: int = _LONG, head_dim: int = 128
) -> Benchmark:
    """Selection included. `heads` counts the query heads and the KV heads."""
    q = _randn(1, heads[0], length, head_dim) * _SHARPNESS
    k, v = (_randn(1, heads[1], length, head_dim) for _ in range(2))
    all_k, all_v = (x.repeat_interleave(heads[0] // heads[1], 1) for x in (k, v))
    return Benchmark(
        partial(_ours, q, k, v, _CAUSAL, select=select),
        [Baseline("causal SDPA", [partial(x, q, all_k, all_v) for x in _CAUSAL_SDPA], False)],
        expected=_on_cuda(lambda: selected_reference(q, k, v, select.choose(q, k, _CAUSAL))),
        comparable=last_queries,
    )


def _decoding(
    keys: int = _LONG, heads: tuple[int, int] = (32, 8), head_dim: int = 128
) -> Benchmark:
    """At a position whose layout is cached, as it is for all but a model's first layer."""
    q = _randn(1, heads[0], 1, head_dim) * _SHARPNESS
    k, v = (_randn(1, heads[1], keys, head_dim) for _ in range(2))
    by_kv_head = q.view(1, heads[1], -1, head_dim)  # each GQA group, passed as queries
    settings: list[Run] = [
        lambda: sdpa(by_kv_head, k, v).reshape(q.shape),
        lambda: sdpa(q, k, v, enable_gqa=True),
    ]
    return Benchmark(
        partial(_ours, q, k, v, _CAUSAL, q_offset=keys - 1), [Baseline("SDPA", settings)]
    )


def _product(side: int = 8192, columns: int = 4096) -> Benchmark:
    layout = random_layout((side, side), 64, 0.1)
    sparse, x = BlockSparseTensor.from_dense(_randn(side, side), layout), _randn(side, columns)
    matrix = sparse.to_dense()
    blocked = matrix.to_sparse_bsr(layout.block)
    peers = [Baseline("dense", lambda: matrix @ x), Baseline("torch BSR", lambda: blocked @ x)]
    return Benchmark(_on_cuda(lambda: sparse @ x), peers)


CUDA: Rows = {
    **{
        f"attention, {name}, D {head_dim}{suffix}": partial(_attention, name, head_dim, backward)
        for name in ("window", "causal", "packed documents")
        for head_dim in (64, 128)
        for suffix, backward in [("", False), (", with backward", True)]
    },
    "decoding, 131,072 keys": _decoding,
    "sparse x dense, block 64, 10% kept": _product,
    "TopK, block (128, 128)": partial(_top_k, TopK(4096, (128, 128)), (8, 8)),
    "TopK, block (1, 64), one list for 16 heads": (
        partial(_top_k, TopK(4096, (1, 64), shared=True), (16, 1))
    ),
    "TopK, block (1, 16)": partial(_top_k, TopK(4096), (8, 8)),
}
