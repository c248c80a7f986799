"""Reads a layer, dense or block-sparse, in order to make another like it."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._layout.arithmetic import Pair
from .._utils import checks
from ..layout import Layout
from . import _weights

# Forward pre-hooks that compute a parameter. A copy holds their result instead.
_COMPUTING_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm
_HOOK_TABLES = [name for name in vars(nn.Module()) if name.startswith(("_forward_", "_backward_"))]


def refresh(layer: nn.Module) -> None:
    """Recomputes what hooks compute, which is otherwise as old as the last forward pass."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):  # calling it would advance its power iteration
            setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False))
        elif isinstance(hook, _COMPUTING_HOOKS):
            hook(layer, None)


def current_weight(layer: Any) -> Tensor:
    refresh(layer)
    return layer.weight


def trains(layer: nn.Module, name: str) -> bool:
    """Whether the parameter `name`, or one that it is computed from, requires grad."""
    return any(p.requires_grad for full_name, p in layer.named_parameters() if name in full_name)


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
    if isinstance(matrix, nn.UninitializedParameter) or matrix.is_meta:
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


def hooks_to_copy(layer: nn.Module) -> dict[str, dict[int, Any]]:
    """The layer's forward and backward hooks and their options, by the table that holds them."""
    return {
        name: {n: x for n, x in vars(layer)[name].items() if not isinstance(x, _COMPUTING_HOOKS)}
        for name in _HOOK_TABLES
    }


def finish_copy(layer: nn.Module, copy: Any) -> Any:
    """Gives `copy`, which has the layer's weight, its bias, its hooks and its mode too."""
    require_stock_forward(layer)
    refresh(layer)
    copy.register_parameter("bias", copy_of(layer, "bias"))
    for name, hooks in hooks_to_copy(layer).items():
        vars(copy)[name].update(hooks)
    copy._is_full_backward_hook = layer._is_full_backward_hook
    return copy.train(layer.training)
