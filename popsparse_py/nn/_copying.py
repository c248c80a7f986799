"""Reads a layer, dense or block-sparse, in order to make another like it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from .._compat import modules
from .._layout.arithmetic import Pair
from .._utils import checks
from ..layout import Layout
from . import _weights


def current_weight(layer: Any) -> Tensor:
    modules.recompute_parameters(layer)
    return layer.weight


def parts_of(layer: nn.Module, name: str = "weight") -> dict[str, Tensor]:
    """The tensor `name` or, under a mask or a parametrization, those that it is computed from."""
    stored = [*layer.named_parameters(), *layer.named_buffers()]
    return {key: x for key, x in stored if key.startswith((name, f"parametrizations.{name}."))}


def trains(layer: nn.Module, name: str = "weight") -> bool:
    """Whether `name` requires grad. Integers cannot, so an int8 weight's scale stands for it."""
    name = "scale" if name == "weight" and getattr(layer, "_is_int8", False) else name
    return any(part.requires_grad for part in parts_of(layer, name).values())


def copy_of(layer: nn.Module, name: str) -> nn.Parameter | None:
    value = getattr(layer, name)
    return None if value is None else nn.Parameter(value.detach().clone(), trains(layer, name))


def lasting_bias(layer: Any) -> nn.Parameter | None:
    """The bias for the layer's replacement: the same parameter, which other modules may share."""
    return layer.bias if isinstance(layer.bias, nn.Parameter) else copy_of(layer, "bias")


def choose_layout(
    name: str, matrix: Tensor, block: Pair, density: float | None, exact: bool
) -> Layout:
    """The blocks of `matrix`, `[out, in]`, that a sparse layer should keep."""
    if is_lazy(matrix) or matrix.is_meta:
        raise ValueError(f"the weight of {name} must hold values, but it is lazy or on 'meta'")
    checks.floating(f"the weight of {name}", matrix)
    kept = _weights.kept_elements(matrix.detach(), block, density)
    return Layout.from_dense_mask(kept & (matrix != 0) if exact else kept, block)


def require_stock_forward(layer: nn.Module) -> None:
    """A convolution does its work in `_conv_forward`, which a subclass may override too."""
    for method in layer.forward, getattr(layer, "_conv_forward", layer.forward):
        if not str(getattr(method, "__module__", "")).startswith(
            ("torch.nn.modules.", f"{__package__}.")
        ):
            raise TypeError(
                f"this {type(layer).__name__} has a forward of its own, which a copy would lack: "
                "convert a stock layer that holds its parameters, and wrap that"
            )


def finish_copy(layer: nn.Module, copy: Any) -> Any:
    """Gives `copy`, which has the layer's weight, its bias, its hooks and its mode too."""
    require_stock_forward(layer)
    modules.recompute_parameters(layer)
    copy.register_parameter("bias", copy_of(layer, "bias"))
    modules.copy_hooks(layer, copy)
    return copy.train(layer.training)
