"""`QuantizedBlockSparseLinear`."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from .._ops.int8_linear import quantized_linear, straight_through_linear
from .._utils import checks
from ..layout import Layout
from ..tensor import BlockSparseTensor
from . import _checkpoint, _int8
from ._module import LayoutModule

__all__ = ["QuantizedBlockSparseLinear"]


class QuantizedBlockSparseLinear(LayoutModule):
    """A `BlockSparseLinear` for inference, as `quantize` makes it. A new one is zero, to load into.

    `weight` is int8 `[num_blocks, height, width]`, and zero outside the mask. Row `i` of the matrix
    is `scale[i]` times its integers. Each row of the input is rounded to int8 as it comes.
    `dtype` is that of `bias` and of `to_dense()`; `scale` is always float32.
    """

    _is_int8 = True
    # With a frozen `scale`, gives the input the gradient that it would have if it were not rounded.
    straight_through: bool = False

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
        _int8.check_sums("layout", layout)
        zeros = torch.zeros(self.out_features, device=device, dtype=dtype)
        checks.floating("dtype", zeros)
        self._dtype = zeros.dtype
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)
        # It requires a gradient in the weight's stead, so that training fails and is not skipped.
        self.scale = nn.Parameter(torch.ones_like(zeros, dtype=torch.float32))
        # Last, since models cast their activations to `next(self.parameters()).dtype`.
        weight = zeros.new_zeros(layout.num_blocks, *layout.block, dtype=torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self._register_layout(layout)

    @property
    def dtype(self) -> torch.dtype:
        """The float type for which the layer stands. It follows casts of the model."""
        return self._dtype if self.bias is None else self.bias.dtype

    def forward(self, input: Tensor) -> Tensor:
        """`[..., in_features]` to `[..., out_features]`, in the input's dtype."""
        own: Any = self._parameters  # faster than attributes, which go through `__getattr__`
        if "weight" in own and "scale" in own and "bias" in own:
            weight, scale, bias = own["weight"], own["scale"], own["bias"]
        else:
            weight, scale, bias = self.weight, self.scale, self.bias
        layout = self._state.current(self._buffers["layout"], True)
        if self.straight_through and torch.is_grad_enabled() and not scale.requires_grad:
            return straight_through_linear(weight, scale, bias, input, layout)
        return quantized_linear(weight, scale, bias, input, layout)

    def to_dense(self) -> nn.Linear:
        """An `nn.Linear` with the same rounded weights, which does not round its input."""
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        steps = BlockSparseTensor(self.weight, self.layout).to_dense()
        matrix = (steps * self.scale.detach()[:, None]).to(self.dtype)
        linear.weight = nn.Parameter(matrix, self.scale.requires_grad)
        linear.register_parameter("bias", _checkpoint.copy_of(self.bias))
        return linear.train(self.training)

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        """Spares the weight and the scales. A buffer, lent for the cast, finds out its dtype."""
        exact = {name: getattr(self, name).data for name in ("weight", "scale")}
        buffers: Any = self._buffers
        buffers["_cast"] = exact["scale"].new_empty(0, dtype=self.dtype)
        try:
            yield
        finally:
            self._dtype = buffers.pop("_cast").dtype
            for name, before in exact.items():
                after = getattr(self, name)
                if after.dtype != before.dtype:
                    after.data = before.to(after.device)
