"""Torch's fastest dense layers, which its compiler uses but which have no public name.

Each takes a layer and an input, packs what it can, and returns the call. It raises
`AttributeError` or `RuntimeError` if this torch or this processor lacks the operator.
"""

from __future__ import annotations

from functools import partial
from typing import Callable

import torch
from torch import Tensor

Call = Callable[[], Tensor]


def onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Call:
    """Without packing, for a weight that changes."""
    return partial(torch.ops.mkldnn._linear_pointwise.default, x, weight, bias, "none", [], "")


def onednn_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Call:
    if hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return onednn(torch.ops.mkldnn._reorder_linear_weight(weight, len(x)), bias, x)
    layer = weight.to_mkldnn(), bias if bias is None else bias.to_mkldnn()  # all that 2.0 offers
    return lambda: torch.nn.functional.linear(x.to_mkldnn(), *layer).to_dense()


def mkl_packed(weight: Tensor, bias: Tensor | None, x: Tensor) -> Call:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkl._mkl_linear.default, x, packed, weight, bias, len(x))


def int_mm(a: Tensor, b: Tensor) -> Tensor:
    """int8 times int8, in int32."""
    return torch._int_mm(a, b)
