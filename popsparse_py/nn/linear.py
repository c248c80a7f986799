"""`BlockSparseLinear`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._compat.tracing import running_on_ipu
from .._ops.broadcast import spmm
from .._utils import checks
from ..layout import Layout
from ..tensor import BlockSparseTensor
from . import _checkpoint, _weights
from ._module import LayoutModule, from_parameters

__all__ = ["BlockSparseLinear"]


class BlockSparseLinear(LayoutModule):
    """`x @ W.T + bias`, where `W`, `[out_features, in_features]`, is zero outside `layout`.

    `weight` is an ordinary parameter that holds the stored blocks: `[num_blocks, height, width]`.
    The layout is a buffer, so it is part of every copy of the layer's state.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: Layout,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(in_features, out_features, layout)
        weight = torch.empty(layout.num_blocks, *layout.block, device=device, dtype=dtype)
        checks.floating("dtype", weight)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        )
        self._register_layout(layout)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear`, with each output's fan-in being the number of inputs that it keeps."""
        if self.weight.is_meta:
            return
        layout = self.layout
        self._state.copy_watch.unlink()  # the new values are no average
        ones = torch.ones(self.weight.shape, device="cpu", dtype=torch.float32)
        kept = (BlockSparseTensor(ones, layout) * 1).values  # zero outside the mask
        rows = layout.block_indices()[1]
        fan_in = kept.new_zeros(_weights.grid(layout.shape, layout.block)[0], layout.block[0])
        fan_in.index_add_(0, rows, kept.sum(-1))
        bound = fan_in.rsqrt().masked_fill(fan_in == 0, 0)
        self.weight.uniform_(-1, 1).mul_((kept * bound[rows, :, None]).to(self.weight))
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(bound.flatten()[: self.out_features].to(self.bias))

    def forward(self, input: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`."""
        # Spares two failed lookups and `__getattr__`, unless a mask or a parametrization is used.
        own: Any = self._parameters
        is_plain = "weight" in own and "bias" in own
        weight, bias = (own["weight"], own["bias"]) if is_plain else (self.weight, self.bias)
        layout = self._state.current(self._buffers["layout"], True)
        # Making a BlockSparseTensor would add a fifth to a tiny call.
        out = spmm(weight, input, layout, transpose=True, dense_first=True)
        if self._probe is not None and torch.is_grad_enabled() and not running_on_ipu():
            out = out + functional.linear(input.detach(), self._probe.to(input))
        if bias is None:
            return out
        if out.requires_grad:  # writing into a view would cost autograd a copy
            return out + bias.to(out.dtype)  # the dtypes differ under autocast
        return out.add_(bias)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Linear,
        block: checks.Block,
        density: float | None = None,
        exact: bool = False,
    ) -> BlockSparseLinear:
        """A copy of `linear` that keeps some of its blocks.

        With no `density` those are the blocks that hold a non-zero; otherwise the
        `ceil(density * blocks)` of largest Frobenius norm. With `exact`, zeros inside the kept
        blocks are masked too, and so stay zero in training.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        density = None if density is None else checks.share("density", density)
        matrix = _checkpoint.current_weight(linear)
        layout = _checkpoint.choose_layout("linear", matrix, checks.block(block), density, exact)
        weight = nn.Parameter(_weights.stored(matrix, layout), _checkpoint.trains(linear, "weight"))
        return from_parameters(cls, layout, weight, _checkpoint.copy_of(linear.bias)).train(
            linear.training
        )

    def to_dense(self) -> nn.Linear:
        """An `nn.Linear` that computes the same, with its own copy of the parameters."""
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        matrix = BlockSparseTensor(
            _checkpoint.current_weight(self).detach(), self.layout
        ).to_dense()
        linear.weight = nn.Parameter(matrix, _checkpoint.trains(self, "weight"))
        linear.register_parameter("bias", _checkpoint.copy_of(self.bias))
        return linear.train(self.training)
