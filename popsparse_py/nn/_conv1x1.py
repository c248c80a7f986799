"""What dense and block-sparse 1 x 1 convolutions have in common."""

from __future__ import annotations

from typing import Any

from torch import nn

KINDS = nn.Conv1d, nn.Conv2d, nn.Conv3d


def is_1x1(layer: Any) -> bool:
    """Whether it is one of torch's convolutions, with a kernel of one element."""
    return isinstance(layer, KINDS) and set(layer.kernel_size) == {1}


def is_convertible(layer: Any) -> bool:
    return is_1x1(layer) and layer.groups == 1


def geometry(layer: Any) -> dict[str, Any]:
    """The keywords for a block-sparse convolution in place of this one, dense or sparse."""
    dims = len(layer.kernel_size)
    padding = (0,) if isinstance(layer.padding, str) else layer.padding  # "same" is "valid" here
    # torch lets a sequence of one number stand for all dimensions.
    stride, padding = (x[0] if len(x) == 1 else x for x in (layer.stride, padding))
    return {"dims": dims, "stride": stride, "padding": padding, "padding_mode": layer.padding_mode}


def from_parameters(sparse: Any, matrix: nn.Parameter, bias: nn.Parameter | None) -> nn.Module:
    """A dense convolution like `sparse`, whose weight is a view of `matrix`, `[out, in]`."""
    options = geometry(sparse)
    kind = KINDS[options.pop("dims") - 1]
    dense = kind(sparse.in_channels, sparse.out_channels, 1, bias=False, device="meta", **options)
    dense.weight = nn.Parameter(matrix.detach().view(dense.weight.shape), matrix.requires_grad)
    dense.register_parameter("bias", bias)
    return dense.train(sparse.training)
