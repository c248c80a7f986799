"""The contests that the benchmark suites hold at various sizes."""

from __future__ import annotations

import functools
import itertools
import warnings
from typing import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .. import BlockSparseTensor, Layout, Pattern, attention, masked_matmul, patterns
from .._compat import versions
from .._utils import checks
from . import dense, heats, memory
from .timing import Contest, Peer, Run

sdpa = functional.scaled_dot_product_attention


def random_layout(shape: Sequence[int], block: checks.Block, density: float) -> Layout:
    """Exactly that share of the blocks, chosen at random."""
    height, width = checks.block(block)
    grid = -(-shape[0] // height), -(-shape[1] // width)
    stored = torch.randperm(grid[0] * grid[1]).view(grid) < density * grid[0] * grid[1]
    kept = stored.repeat_interleave(height, 0).repeat_interleave(width, 1)
    return Layout.from_dense_mask(kept[: shape[0], : shape[1]], block)


def kept_elements(layout: Layout) -> float:
    return layout.density * layout.shape[0] * layout.shape[1]


def with_backward(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor
) -> Run:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def run() -> tuple[Tensor, ...]:
        out = forward(*leaves)
        return (out, *torch.autograd.grad(out, leaves, upstream))

    return run


def on_one_thread(run: Run) -> Run:
    def alone() -> object:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return run()
        finally:
            torch.set_num_threads(threads)

    return alone


def against_dense(sparse: BlockSparseTensor, x: Tensor, others: Sequence[Peer] = ()) -> Contest:
    """`sparse @ x` against torch's dense product and the best dense form."""
    matrix, layout = sparse.to_dense(), sparse.layout
    size = matrix.numel() * matrix.element_size()
    return Contest(
        lambda: sparse @ x,
        [Peer("dense", lambda: matrix @ x, is_dense=True, weight_bytes=size), *others],
        2 * kept_elements(layout) * x.shape[1],
        dense=dense.sparse_times_dense(matrix, x),
        weight_bytes=memory.sparse_bytes(sparse),
    )


def product(
    shape: Sequence[int] = (4096, 4096),
    block: checks.Block = 32,
    density: float = 0.1,
    columns: int = 512,
    bsr: bool = False,
    arrange: Callable[[Tensor], Tensor] = lambda x: x,
) -> Contest:
    layout = random_layout(shape, block, density)
    sparse = BlockSparseTensor.from_dense(torch.randn(*shape), layout)
    x, peers = arrange(torch.randn(shape[1], columns)), []
    if bsr:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that its support is in beta
            blocked = sparse.to_dense().to_sparse_bsr(layout.block)
        peers.append(Peer("torch BSR", lambda: blocked @ x))
    return against_dense(sparse, x, peers)


def sampled_product(side: int = 4096, block: int = 32, inner: int = 512) -> Contest:
    layout = random_layout((side, side), block, 0.1)
    a, b = torch.randn(side, inner), torch.randn(inner, side)

    def values(result: Tensor | BlockSparseTensor) -> Tensor:
        if isinstance(result, Tensor):
            result = BlockSparseTensor.from_dense(result, layout)
        return result.values

    return Contest(
        lambda: masked_matmul(a, b, layout),
        [Peer("dense", lambda: a @ b, is_dense=True)],
        2 * kept_elements(layout) * inner,
        comparable=values,
        dense=dense.product_of_inputs(a, b),
    )


def _flex(inputs: Sequence[Tensor], keeps: Callable[[Tensor, Tensor], Tensor]) -> list[Run]:
    """Compiled FlexAttention at each block size, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    compiled, length = torch.compile(flex_attention, dynamic=False), inputs[0].shape[2]
    masks = [
        create_block_mask(lambda b, h, i, j: keeps(i, j), None, None, length, length, "cpu", size)
        for size in (32, 64, 128, 256)
    ]
    q, k, v = inputs
    return [functools.partial(compiled, q, k, v, block_mask=mask) for mask in masks]


def self_attention(
    pattern: Pattern,
    length: int = 4096,
    depth: int = 64,
    backward: bool = False,
    flex: Callable[[Tensor, Tensor], Tensor] | None = None,
    arrange: Callable[[Tensor], Tensor] = lambda x: x,
) -> Contest:
    """Eight heads against causal SDPA and, given the pattern as a function, FlexAttention."""
    heads = 8
    inputs = [arrange(torch.randn(1, heads, length, depth)) for _ in range(3)]
    upstream = torch.randn(1, heads, length, depth)
    layout = Layout.from_pattern(pattern, (length, length), 64)

    def timed(forward: Callable[..., Tensor]) -> Run:
        return with_backward(forward, inputs, upstream) if backward else lambda: forward(*inputs)

    peers = []
    if flex is not None and versions.HAS_FLEX:
        peers.append(Peer("FlexAttention", _flex(inputs, flex)))
    causal = timed(functools.partial(sdpa, is_causal=True))
    peers.append(Peer("causal SDPA", causal, same_result=pattern == patterns.causal()))
    return Contest(
        timed(lambda q, k, v: attention(q, k, v, pattern)),
        peers,
        (14 if backward else 4) * heads * depth * kept_elements(layout),
        expected=timed(lambda q, k, v: sdpa(q, k, v, attn_mask=layout.to_dense_mask())),
    )


def bfloat16_attention(pattern: Pattern, length: int = 4096, backward: bool = False) -> Contest:
    """Eight heads against our float32, and against causal SDPA in the faster of the two dtypes."""
    heads, depth = 8, 64
    tensors = torch.randn(4, 1, heads, length, depth).bfloat16()
    layout = Layout.from_pattern(pattern, (length, length), 64)

    def timed(forward: Callable[..., Tensor], dtype: str, tokens: int = length) -> Run:
        *inputs, upstream = tensors[..., :tokens, :].to(getattr(torch, dtype))
        if backward:
            return with_backward(forward, inputs, upstream)
        return functools.partial(forward, *inputs)

    ours, causal = (
        functools.partial(attention, mask=pattern),
        functools.partial(sdpa, is_causal=True),
    )
    forms = [
        heats.Form(
            f"causal SDPA {dtype}",
            functools.partial(timed, causal, dtype),
            functools.partial(timed, causal, dtype, int(length / heats.SAMPLE**0.5)),
        )
        for dtype in ("float32", "bfloat16")
    ]
    return Contest(
        timed(ours, "bfloat16"),
        [Peer("our float32", timed(ours, "float32"))],
        (14 if backward else 4) * heads * depth * kept_elements(layout),
        expected=timed(functools.partial(sdpa, attn_mask=layout.to_dense_mask()), "float32"),
        dense=heats.Field(("causal SDPA", length, backward), forms, pattern == patterns.causal()),
    )


def decoding(pattern: Pattern, keys: int = 8192) -> Contest:
    """One query of 32 heads on 8 key heads, at a position that no cache of layouts has seen."""
    q, k, v = torch.randn(1, 32, 1, 128), torch.randn(1, 8, keys, 128), torch.randn(1, 8, keys, 128)
    first = keys - 1
    positions = itertools.cycle(range(first, keys * 3 // 4, -1))
    mask = Layout.from_pattern(pattern, (1, keys), (1, 64), row_offset=first).to_dense_mask()
    by_key_head = q.view(1, 8, 4, 128)  # the heads that share keys, passed as queries
    settings: list[Run] = [lambda: sdpa(by_key_head, k, v)]
    if versions.HAS_GROUPED_SDPA:
        settings.append(lambda: sdpa(q, k, v, enable_gqa=True))
    return Contest(
        lambda: attention(q, k, v, pattern, q_offset=next(positions)),
        [Peer("SDPA", settings, same_result=False)],
        4 * 32 * 128 * int(mask.sum()),
        expected=lambda: sdpa(by_key_head, k, v, attn_mask=mask).view(q.shape),
    )
