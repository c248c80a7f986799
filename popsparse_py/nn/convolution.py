"""1 x 1 convolutions: the linear layers, applied to the channels at each position."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._utils import checks
from ..layout import Layout
from . import _copying
from ._module import LayoutModule
from .linear import BlockSparseLinear, sparse_copy
from .quantized import QuantizedBlockSparseLinear

__all__ = ["BlockSparseConv1x1", "QuantizedBlockSparseConv1x1"]

KINDS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_PADDING_MODES = "zeros", "reflect", "replicate", "circular"


class _Conv1x1(LayoutModule):
    """A mixin that gives a linear layer the strides and padding of a convolution."""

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
        linear: Any = super()
        linear.__init__(in_channels, out_channels, layout, bias, device, dtype)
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
        """Maps `[batch, in_channels, ...]`, or one sample, to `[batch, out_channels, ...]`."""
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

    def _dense_like(self, matrix: Tensor) -> Any:
        options = geometry(self)
        kind = KINDS[options.pop("dims") - 1]
        dense = kind(self.in_channels, self.out_channels, 1, bias=False, device="meta", **options)
        dense.weight = nn.Parameter(matrix.view(dense.weight.shape), _copying.trains(self))
        return dense

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, stride={self.stride}, padding={self.padding}, "
            f"padding_mode={self.padding_mode}"
        )


class BlockSparseConv1x1(_Conv1x1, BlockSparseLinear):
    """A block-sparse convolution with a kernel of size 1 and one group.

    It is a `BlockSparseLinear` over the channels, with the same attributes and state, so it is
    pruned, saved and quantized in the same way. Its `to_dense()` gives a convolution. A
    `channels_last` input gives a `channels_last` output, and saves two transposes.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        layout: One matrix of shape `(out_channels, in_channels)`.
        bias: Whether to add a bias.
        device: The device of the parameters.
        dtype: The floating-point type of the parameters.
        dims: 1, 2 or 3, for the counterpart of `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d`.
        stride: One integer, or one for each dimension.
        padding: One integer, or one for each dimension.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.

    Examples:
        >>> layout = ps.Layout.from_block_mask([[1, 0], [0, 1], [1, 1]], block=8)
        >>> ps.nn.BlockSparseConv1x1(16, 24, layout, stride=2)(torch.randn(2, 16, 8, 8)).shape
        torch.Size([2, 24, 4, 4])
    """

    @classmethod
    def from_dense(
        cls,
        convolution: nn.Module,
        block: checks.Block,
        density: float | None = None,
        exact: bool = False,
    ) -> BlockSparseConv1x1:
        """Copies a 1 x 1 convolution, with its mode and hooks, and keeps only some of its blocks.

        Args:
            convolution: An `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d` with one group.
            block: The size of a block, or its `(height, width)`.
            density: The share of blocks to keep, as in `BlockSparseLinear.from_dense`.
            exact: Also masks the zeros inside kept blocks.

        Returns:
            A layer with its own parameters.
        """
        if not is_convertible(convolution):
            raise TypeError(f"convolution must be 1 x 1 and have one group, got {convolution!r}")
        kind = functools.partial(cls, **geometry(convolution))
        return sparse_copy(kind, "convolution", convolution, block, density, exact)


class QuantizedBlockSparseConv1x1(_Conv1x1, QuantizedBlockSparseLinear):
    """A `BlockSparseConv1x1` with int8 weights, for inference. `ps.quantize` makes these.

    It has the attributes of `QuantizedBlockSparseLinear`. The channels at each position are
    quantized as one token. The constructor gives a layer of zeros, to load into.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        layout: One matrix of shape `(out_channels, in_channels)`.
        bias: Whether to add a bias.
        device: The device of the parameters.
        dtype: The floating-point type of `bias` and of `to_dense()`.
        dims: 1, 2 or 3, for the counterpart of `nn.Conv1d`, `nn.Conv2d` or `nn.Conv3d`.
        stride: One integer, or one for each dimension.
        padding: One integer, or one for each dimension.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.

    Examples:
        >>> layout = ps.Layout.from_block_mask([[1, 0], [0, 1]], block=8)
        >>> model = torch.nn.Sequential(ps.nn.BlockSparseConv1x1(16, 16, layout))
        >>> report = ps.quantize(model)
        >>> model[0].weight.dtype, model(torch.randn(2, 16, 4, 4)).shape
        (torch.int8, torch.Size([2, 16, 4, 4]))
    """


def is_1x1(layer: Any) -> bool:
    """Whether `layer` is a dense convolution with a kernel of one element."""
    return isinstance(layer, KINDS) and set(layer.kernel_size) == {1}


def is_convertible(layer: Any) -> bool:
    return is_1x1(layer) and layer.groups == 1


def geometry(layer: Any) -> dict[str, Any]:
    """The keywords that build a block-sparse convolution like `layer`, which may be dense."""
    dims = len(layer.kernel_size)
    padding = (0,) if isinstance(layer.padding, str) else layer.padding  # "same" is "valid" here
    # torch lets a sequence of one number stand for all dimensions.
    stride, padding = (x[0] if len(x) == 1 else x for x in (layer.stride, padding))
    return {"dims": dims, "stride": stride, "padding": padding, "padding_mode": layer.padding_mode}


def _for_each_dimension(name: str, value: Any, dims: int, least: int) -> tuple[int, ...]:
    values = value if isinstance(value, (tuple, list)) else [value] * dims
    if len(values) != dims:
        raise ValueError(f"{name} must be one integer or {dims}, got {value}")
    return tuple(checks.integer(name, size, least) for size in values)


def _is_channels_last(input: Tensor) -> bool:
    """Reads the strides, since `is_contiguous` would fix a dynamic batch size in an export."""
    return 0 < input.stride(1) < input.stride(-1)
