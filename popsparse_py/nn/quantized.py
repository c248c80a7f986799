"""The int8 form of `BlockSparseLinear`."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor, nn

from .._compat.tracing import is_exporting_onnx
from .._ops.export import onnx_linear
from .._ops.int8_linear import quantized_linear, straight_through_linear
from .._utils import checks
from ..layout import Layout
from ..tensor import BlockSparseTensor
from . import _copying, _int8
from ._module import LayoutModule

__all__ = ["QuantizedBlockSparseLinear"]


class QuantizedBlockSparseLinear(LayoutModule):
    """A `BlockSparseLinear` with int8 weights, for inference. `ps.quantize` makes these.

    Weights have a scale for each output channel, and activations are quantized dynamically, per
    token. Both are first rotated within each block's width, which spreads outliers. Inputs and
    outputs are floats. The constructor gives a layer of zeros, to load into.

    Args:
        in_features: The size of each input.
        out_features: The size of each output.
        layout: One matrix of shape `(out_features, in_features)`.
        bias: Whether to add a bias.
        device: The device of the parameters.
        dtype: The floating-point type of `bias` and of `to_dense()`.

    Attributes:
        weight: int8 `[num_blocks, height, width]`, in -127 to 127, and zero outside the mask.
            `parameters()` lists it last, so `next(model.parameters()).dtype` is a float type.
        scale: float32 `[out_features]`. Row `i` of the rotated matrix is `scale[i]` times its
            integers; `to_dense()` gives the matrix itself.
        bias: `[out_features]`, or `None`.
        layout: The read-only `Layout`.
        straight_through: If it is set and `scale` is frozen, the input and `bias` get the gradients
            of `to_dense()`, so that earlier layers can train. `ps.hf.get_peft_model` sets it.

    Examples:
        >>> layout = ps.Layout.from_block_mask([[1, 0], [0, 1]], block=16)
        >>> model = torch.nn.Sequential(ps.nn.BlockSparseLinear(32, 32, layout))
        >>> report = ps.quantize(model)
        >>> model[0].weight.dtype, model(torch.randn(32)).dtype
        (torch.int8, torch.float32)
    """

    _is_int8 = True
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
        # It requires grad in place of the weight, so that training raises and is not skipped.
        self.scale = nn.Parameter(torch.ones_like(zeros, dtype=torch.float32))
        # Last, since models cast their activations to `next(self.parameters()).dtype`.
        weight = zeros.new_zeros(layout.num_blocks, *layout.block, dtype=torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self._register_layout(layout)

    @property
    def dtype(self) -> torch.dtype:
        """The float type of `bias` and `to_dense()`. Casts leave `weight` and `scale` alone."""
        return self._dtype if self.bias is None else self.bias.dtype

    def forward(self, input: Tensor) -> Tensor:
        """Maps `[..., in_features]` to `[..., out_features]`, in the input's dtype."""
        weight, scale, bias, layout = self._operands()
        if is_exporting_onnx() and onnx_linear.covers(layout, input):
            return onnx_linear.linear(weight, scale, bias, input, layout)
        if self.straight_through and torch.is_grad_enabled() and not scale.requires_grad:
            return straight_through_linear(weight, scale, bias, input, layout)
        return quantized_linear(weight, scale, bias, input, layout)

    def _operands(self) -> tuple[Tensor, Tensor, Tensor | None, Layout]:
        own: Any = self._parameters  # faster than attributes, which go through `__getattr__`
        layout = self._state.current(self._buffers["layout"], True)
        if "weight" in own and "scale" in own and "bias" in own:
            return own["weight"], own["scale"], own["bias"], layout
        return self.weight, self.scale, self.bias, layout

    def _float_blocks(self) -> Tensor:
        return _int8.dequantized(self.weight, self.scale, self._current_layout()).to(self.dtype)

    def to_dense(self) -> nn.Linear:
        """Returns an `nn.Linear` with the dequantized weights, and the layer's mode and hooks."""
        matrix = BlockSparseTensor(self._float_blocks(), self.layout).to_dense()
        return _copying.finish_copy(self, self._dense_like(matrix))

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        """Keeps the dtypes of `weight` and `scale`. A temporary buffer shows the target dtype."""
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
