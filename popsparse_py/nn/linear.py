"""A linear layer that stores only some blocks of its weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parameter import is_lazy

from .._compat.tracing import is_exporting_onnx, running_on_ipu
from .._ops.broadcast import spmm
from .._ops.export import onnx_linear
from .._utils import checks
from ..layout import Layout
from ..tensor import BlockSparseTensor
from . import _copying, _weights
from ._module import LayoutModule, from_parameters

__all__ = ["BlockSparseLinear"]


class BlockSparseLinear(LayoutModule):
    """A linear layer, `x @ W.T + bias`, whose matrix `W` is zero outside a layout.

    It works with `deepcopy`, pickle, `to()`, the `meta` device, autocast, activation checkpointing
    and, from torch 2.4, `torch.compile(fullgraph=True)`. The layout is a buffer, so it is part of
    every copy of the layer's state. Loading and pruning replace it.

    Initializers such as `nn.init.xavier_uniform_` take the fan-in from the shape of `weight`, which
    is not that of `W`. Use `reset_parameters()`, or initialize a dense layer and convert it.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        layout: One matrix of shape `(out_features, in_features)`.
        bias: Whether to add a bias.
        device: The device of the parameters.
        dtype: The floating-point type of the parameters.

    Attributes:
        weight: The stored blocks, `[num_blocks, height, width]`, as an ordinary parameter. Slots
            outside the mask are ignored, and get no gradient.
        bias: `[out_features]`, or `None`.
        layout: The read-only `Layout`.

    Examples:
        >>> layout = ps.Layout.from_block_mask([[1, 0, 1], [0, 1, 0]], block=16)
        >>> layer = ps.nn.BlockSparseLinear(48, 32, layout)
        >>> layer.weight.shape, layer(torch.randn(5, 48)).shape
        (torch.Size([3, 16, 16]), torch.Size([5, 32]))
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
        """Draws the parameters uniformly from ±1/√fan-in, as `nn.Linear` does.

        An output's fan-in is the number of inputs that it keeps. With none, its bias is zero.
        """
        if self.weight.is_meta:
            return
        layout = self.layout
        self._state.unlink()  # the new values are no average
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
        """Maps `[..., in_features]` to `[..., out_features]`."""
        own: Any = self._parameters  # faster than attributes, which go through `__getattr__`
        is_plain = "weight" in own and "bias" in own
        weight, bias = (own["weight"], own["bias"]) if is_plain else (self.weight, self.bias)
        layout = self._state.current(self._buffers["layout"], True)
        if is_exporting_onnx() and onnx_linear.covers(layout, input):
            return onnx_linear.linear(weight, None, bias, input, layout)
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
        """Copies an `nn.Linear`, with its mode and hooks, and keeps only some of its blocks.

        Args:
            linear: The layer to copy. A mask or a parametrization is applied, and not copied.
            block: The size of a block, or its `(height, width)`.
            density: Keeps `ceil(density * blocks)` blocks: the best of each block row, and then
                those of largest Frobenius norm. `None` keeps the blocks that hold a non-zero, so
                the copy computes what `linear` does.
            exact: Also masks the zeros inside kept blocks, so that they stay zero in training.

        Returns:
            A layer with its own parameters.

        Raises:
            TypeError: If `linear` has a `forward` of its own.

        Examples:
            >>> linear = torch.nn.Linear(64, 64)
            >>> ps.nn.BlockSparseLinear.from_dense(linear, block=16, density=0.25).weight.shape
            torch.Size([4, 16, 16])
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        return sparse_copy(cls, "linear", linear, block, density, exact)

    def to_dense(self) -> nn.Linear:
        """Returns an `nn.Linear` that computes the same, with the layer's mode and hooks."""
        blocks = _copying.current_weight(self).detach()
        matrix = BlockSparseTensor(blocks, self.layout).to_dense()
        return _copying.finish_copy(self, self._dense_like(matrix))


def sparse_copy(
    kind: Any, name: str, dense: nn.Module, block: checks.Block, density: float | None, exact: bool
) -> Any:
    """The body of `from_dense`. `kind` builds the layer, and `name` is that of the argument."""
    density = None if density is None else checks.share("density", density)
    matrix = _copying.current_weight(dense)
    matrix = matrix if is_lazy(matrix) else matrix.flatten(1)
    layout = _copying.choose_layout(name, matrix, checks.block(block), density, exact)
    weight = nn.Parameter(_weights.stored(matrix, layout), _copying.trains(dense))
    return _copying.finish_copy(dense, from_parameters(kind, layout, weight, None))
