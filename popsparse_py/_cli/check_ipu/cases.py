"""The models that are compared with the CPU. Each tries as few ops as it can."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ... import BlockSparseTensor, Layout, SubBlockMask, TopK, attention, masked_matmul, use_backend
from ... import patterns as P
from ...ipu import limit_temporary_memory
from ...nn import BlockSparseAttention, BlockSparseLinear

_STORED = [[1, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0], [1, 0, 1, 1]]
_WINDOW = P.causal() & (P.sliding_window(48) | P.global_tokens(2))
_LENGTH = 200  # the last block is partly outside


class Problem(NamedTuple):
    model: nn.Module
    inputs: Sequence[Tensor]
    steps: int = 1  # of SGD; none means inference
    rate: float = 1.0
    # For a random model: its equal on the CPU, given the device's output.
    reference: Callable[[Tensor], nn.Module] | None = None


class Case(NamedTuple):
    make: Callable[[], Problem]
    dtype: torch.dtype = torch.float32
    needs_ops: bool = True


class _Operation(nn.Module):
    """PopTorch shows no gradients. So each operand has a zero parameter added to it, which after
    one step of SGD at rate 1 is minus that operand's gradient."""

    def __init__(self, function: Callable[..., Tensor], operands: dict[str, Tensor]) -> None:
        super().__init__()
        self.function, self.names = function, list(operands)
        for name, operand in operands.items():
            self.register_parameter(name, nn.Parameter(torch.zeros_like(operand)))

    def forward(self, *inputs: Tensor) -> Tensor:
        operands = [x + getattr(self, name) for name, x in zip(self.names, inputs)]
        return self.function(*operands, *inputs[len(operands) :])


def _operation(function: Callable[..., Tensor], *others: Tensor, **operands: Tensor) -> Problem:
    """`function(*operands, *others)`, with the gradients of `operands`."""
    return Problem(_Operation(function, operands), [*operands.values(), *others])


def _layout(mask: SubBlockMask = SubBlockMask.NONE) -> Layout:
    return Layout.from_block_mask(_STORED, 16, mask)


def _values(layout: Layout, *batch: int) -> Tensor:
    return torch.randn(*batch, layout.num_blocks, *layout.block)


def _qkv(kv_heads: int = 2) -> dict[str, Tensor]:
    k, v = torch.randn(2, 2, kv_heads, _LENGTH, 16)
    return {"q": torch.randn(2, 2, _LENGTH, 16), "k": k, "v": v}


def feed_forward_layout() -> Layout:
    """BERT-base's first feed-forward layer, with 15% of its blocks."""
    return BlockSparseLinear.from_dense(nn.Linear(768, 3072), 16, 0.15).layout


def _sub_block_mask() -> Problem:
    layout = _layout(SubBlockMask.ZERO_UPPER_TRIANGLE)
    return _operation(lambda x: BlockSparseTensor(x, layout).to_dense(), blocks=_values(layout, 2))


def _sampled_product() -> Problem:
    layout, a, b = _layout(), torch.randn(2, 64, 24), torch.randn(2, 24, 64)
    return _operation(lambda a, b: masked_matmul(a, b, layout).values, a=a, b=b)


def _sparse_product() -> Problem:
    layout = _layout()
    operands = {"blocks": _values(layout, 2), "dense": torch.randn(2, 64, 24)}
    return _operation(lambda blocks, x: BlockSparseTensor(blocks, layout) @ x, **operands)


def _linear(layout: Layout, tokens: int) -> Problem:
    operands = {"weight": _values(layout) / 8, "input": torch.randn(tokens, layout.shape[1])}
    return _operation(lambda weight, x: x @ BlockSparseTensor(weight, layout).mT, **operands)


def _softmax() -> Problem:
    layout = _layout(SubBlockMask.ZERO_UPPER_TRIANGLE)
    scores = _values(layout, 2)
    return _operation(lambda x: BlockSparseTensor(x, layout).softmax().values, scores=scores)


def _attention(**options: Any) -> Problem:
    return _operation(lambda q, k, v: attention(q, k, v, _WINDOW, **options), **_qkv())


def _attention_with_masks() -> Problem:
    def attend(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, segments: Tensor) -> Tensor:
        return attention(q, k, v, _WINDOW, key_mask=kept, segment_ids=segments, softcap=5.0)

    positions = torch.arange(_LENGTH).repeat(2, 1)
    kept, segments = positions < torch.tensor([[_LENGTH], [130]]), (positions >= 70).int()
    return _operation(attend, kept, segments, **_qkv(kv_heads=1))


def _attention_with_bias() -> Problem:
    bias = torch.randn(_LENGTH, _LENGTH)
    bias[bias < -1] = -float("inf")
    return _operation(lambda q, k, v, x: attention(q, k, v, _WINDOW, bias=x), bias, **_qkv())


def _attention_with_dropout() -> Problem:
    """`v` is the identity, so the output shows which weights were dropped."""
    size, share = 96, 0.25
    q, k = torch.randn(2, 1, 2, size, 16)
    operands = {"q": q, "k": k, "v": torch.eye(size).repeat(1, 2, 1, 1)}

    def reference(out: Tensor) -> nn.Module:
        visible = attention(q, k, operands["v"], _WINDOW) != 0
        dropped = (out[visible] == 0).float().mean()
        if abs(dropped - share) > 0.03:  # over five standard deviations
            raise ValueError(f"dropout took {dropped:.1%} of the weights, and not {share:.0%}")

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            weights = attention(q, k, operands["v"], _WINDOW)
            return (weights * (out != 0) / (1 - share)) @ v

        return _Operation(attend, operands)

    problem = _operation(lambda q, k, v: attention(q, k, v, _WINDOW, dropout_p=share), **operands)
    return problem._replace(reference=reference)


def _attention_inside(context: Callable[[], Any]) -> Problem:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with context():
            return attention(q, k, v, _WINDOW)

    return _operation(attend, **_qkv())


def _layers(steps: int) -> Problem:
    model = nn.Sequential(
        BlockSparseAttention(64, 4, _WINDOW, bias=False),  # a key's bias has no gradient to compare
        nn.Tanh(),
        BlockSparseLinear(64, 64, _layout()),
    )
    return Problem(model, [torch.randn(2, 96, 64)], steps, rate=0.01)


CASES = {
    "sub-block-mask": Case(_sub_block_mask),
    "sampled-product": Case(_sampled_product),
    "sparse-product": Case(_sparse_product),
    "transposed-product": Case(lambda: _linear(_layout(), 40), torch.float16),
    "softmax": Case(_softmax),
    "attention": Case(_attention),
    "attention-masks": Case(_attention_with_masks, torch.float16),
    "attention-bias": Case(_attention_with_bias, torch.float16),
    "attention-dropout": Case(_attention_with_dropout),
    "attention-passes": Case(lambda: _attention_inside(lambda: limit_temporary_memory(1))),
    "attention-top-k": Case(lambda: _attention(select=TopK(32, block=(1, 8), local=8, first=2))),
    "portable": Case(lambda: _attention_inside(lambda: use_backend("portable")), needs_ops=False),
    "inference": Case(lambda: _layers(steps=0), torch.float16),
    "training": Case(lambda: _layers(steps=3)),
    "bert-layer": Case(lambda: _linear(feed_forward_layout(), 256), torch.float16),
}
