"""1 x 1 convolutions: the linear layers, applied to the channels at each position."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._utils import checks
from ..layout import Layout
from . import _checkpoint, _conv1x1, _weights
from ._module import LayoutModule, from_parameters
from .linear import BlockSparseLinear
from .quantized import QuantizedBlockSparseLinear

__all__ = ["BlockSparseConv1x1", "QuantizedBlockSparseConv1x1"]

_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


class _Conv1x1(LayoutModule):
    """Goes before a linear layer among the bases, and adds a convolution's geometry to it."""

    groups = 1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        layout: Layout,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        dims: int = 2,
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] = 0,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(in_channels, out_channels, layout, bias, device, dtype)
        dims = checks.integer("dims", dims, 1, 3)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, got {padding_mode!r}")
        # A parent may read any of torch's attributes, say to pad the input itself.
        self.in_channels, self.out_channels = self.in_features, self.out_features
        self.kernel_size = self.dilation = (1,) * dims
        self.stride = _for_each_dimension("stride", stride, dims, 1)
        self.padding = _for_each_dimension("padding", padding, dims, 0)
        self.padding_mode = padding_mode

    def forward(self, input: Tensor) -> Tensor:
        """`[batch, in_channels, ...]` to `[batch, out_channels, ...]`. The batch is optional."""
        checks.tensor("input", input)
        dims = len(self.stride)
        if input.dim() - dims not in (1, 2) or input.shape[-dims - 1] != self.in_channels:
            raise ValueError(
                f"input must have an optional batch, {self.in_channels} channels and {dims} more "
                f"dimensions, got shape {tuple(input.shape)}"
            )
        if input.dim() == dims + 1:
            return _Conv1x1.forward(self, input[None])[0].contiguous()
        stays_channels_last = dims > 1 and _is_channels_last(input)
        if any(self.padding):
            sides = [size for size in self.padding[::-1] for _ in range(2)]
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input = functional.pad(input, sides, mode)
        if self.stride != self.kernel_size:
            steps: Any = [slice(None, None, step) for step in self.stride]
            input = input[(..., *steps)]
        out = super().forward(input.movedim(1, -1)).movedim(-1, 1)
        return out if stays_channels_last else out.contiguous()  # as torch's, for a later `view`

    def to_dense(self) -> Any:
        """The convolution of torch that has the same weights, with its own copy of them."""
        linear = super().to_dense()  # type: ignore[misc]
        return _conv1x1.from_parameters(self, linear.weight, linear.bias)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, stride={self.stride}, padding={self.padding}, "
            f"padding_mode={self.padding_mode}"
        )


class BlockSparseConv1x1(_Conv1x1, BlockSparseLinear):
    """An `nn.Conv1d`, `Conv2d` or `Conv3d`, by `dims`, with a kernel of size 1 and one group.

    Its state is that of a `BlockSparseLinear` on `layout`, `(out_channels, in_channels)`.
    """

    @classmethod
    def from_dense(
        cls,
        convolution: nn.Module,
        block: checks.Block,
        density: float | None = None,
        exact: bool = False,
    ) -> BlockSparseConv1x1:
        """A copy of `convolution` that keeps some blocks, as in `BlockSparseLinear.from_dense`."""
        if not _conv1x1.is_convertible(convolution):
            raise TypeError(f"convolution must be 1 x 1 and have one group, got {convolution!r}")
        density = None if density is None else checks.share("density", density)
        matrix = _checkpoint.current_weight(convolution).flatten(1)
        layout = _checkpoint.choose_layout(
            "convolution", matrix, checks.block(block), density, exact
        )
        weight = nn.Parameter(
            _weights.stored(matrix, layout), _checkpoint.trains(convolution, "weight")
        )
        kind: Any = functools.partial(cls, **_conv1x1.geometry(convolution))
        bias = _checkpoint.copy_of(convolution.bias)  # type: ignore[arg-type]
        return from_parameters(kind, layout, weight, bias).train(convolution.training)


class QuantizedBlockSparseConv1x1(_Conv1x1, QuantizedBlockSparseLinear):
    """A `BlockSparseConv1x1` for inference. Each position's channels are rounded as one row."""


def _for_each_dimension(name: str, value: Any, dims: int, least: int) -> tuple[int, ...]:
    values = value if isinstance(value, (tuple, list)) else [value] * dims
    if len(values) != dims:
        raise ValueError(f"{name} must be one integer or {dims}, got {value}")
    return tuple(checks.integer(name, size, least) for size in values)


def _is_channels_last(input: Tensor) -> bool:
    """By the strides alone, since asking torch would tie an export to its example's batch."""
    return 0 < input.stride(1) < input.stride(-1)
