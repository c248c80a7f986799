"""The Triton kernels in bfloat16: attention, `TopK`, decoding and a sparse product."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from .. import BlockSparseTensor, TopK, attention, patterns, use_backend
from .runner import Baseline, Benchmark, Case
from .timing import Run
from .workloads import random_layout, sdpa, with_backward

DEVICE = "cuda"
_WINDOW = 512
_DOCUMENTS = (1, 7, 2, 12, 3, 1, 5)  # relative lengths, so that boundaries fall inside blocks
_LONG = 131072
_CHECKED = 64  # of the last queries, whose results are compared with a dense computation
_SHARPNESS = 4  # scales the queries: a uniform mean of thousands of values would hide an error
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
    """Our arguments for the named mask, and the same mask as a function of positions."""
    if name == "causal":
        return {"mask": _CAUSAL}, lambda i, j: i >= j
    if name == "window":
        return {"mask": patterns.sliding_window(_WINDOW)}, lambda i, j: (i >= j) & (i - j < _WINDOW)
    ends = torch.tensor(_DOCUMENTS).cumsum(0) * length // sum(_DOCUMENTS)
    ids = torch.bucketize(torch.arange(length), ends, right=True).to(DEVICE)
    arguments = {"mask": _CAUSAL, "segment_ids": ids.expand(batch, -1)}
    return arguments, lambda i, j: (i >= j) & (ids[i] == ids[j])


def _attention(
    name: str, head_dim: int, backward: bool, sizes: tuple[int, ...] = (4, 16, 16384)
) -> Benchmark:
    *inputs, grad_output = (_randn(*sizes, head_dim) for _ in range(4))
    arguments, keeps = _mask(name, sizes[0], sizes[2])

    def timed(forward: Callable[..., Tensor]) -> Run:
        return (
            with_backward(forward, inputs, grad_output) if backward else partial(forward, *inputs)
        )

    causal = [timed(partial(sdpa, is_causal=True)), timed(_causal_by_cudnn)]
    peers = [
        Baseline("FlexAttention", [timed(flex) for flex in _flex(keeps, sizes[2])]),
        Baseline("causal SDPA", causal, same_result=name == "causal"),
    ]
    return Benchmark(timed(partial(_ours, **arguments)), peers)


def _top_k(
    rule: TopK, heads: tuple[int, int], length: int = _LONG, head_dim: int = 128
) -> Benchmark:
    """Selection included. `heads` counts the query heads and the KV heads."""
    q = _randn(1, heads[0], length, head_dim) * _SHARPNESS
    k, v = (_randn(1, heads[1], length, head_dim) for _ in range(2))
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
    return Benchmark(
        partial(_ours, q, k, v, _CAUSAL, select=rule),
        [Baseline("causal SDPA", causal, same_result=False)],
        expected=expected,
        comparable=lambda out: out[:, :, -_CHECKED:],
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
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that its support is in beta
        blocked = matrix.to_sparse_bsr(layout.block)

    def ours() -> Tensor:
        with use_backend("cuda"):
            return sparse @ x

    return Benchmark(
        ours, [Baseline("dense", lambda: matrix @ x), Baseline("torch BSR", lambda: blocked @ x)]
    )


CUDA = [
    *(
        Case(
            f"attention, {name}, D {head_dim}{suffix}",
            partial(_attention, name, head_dim, backward),
        )
        for name in ("window", "causal", "packed documents")
        for head_dim in (64, 128)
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
