"""`BlockSparseLinear`, and how it is saved and loaded."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import prune

from .. import _checks
from ..layout import Layout, _check_layout
from ..tensor import BlockSparseTensor
from . import _blocks

__all__ = ["BlockSparseLinear"]


class BlockSparseLinear(nn.Module):
    """`x @ W.T + bias`, where `W`, `[out_features, in_features]`, is zero outside `layout`.

    `weight` is an ordinary parameter that holds the stored blocks: `[num_blocks, height, width]`.
    The `state_dict` also holds the layout, and loading one replaces the layer's own.
    """

    bias: nn.Parameter | None
    # While RigL records, a zero matrix that is added to `W` to collect its dense gradient.
    _probe: Tensor | None = None
    # Set by `sparsify`, so that `densify` can restore the kind of layer that was there.
    _replaces_conv1d = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        layout: Layout,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = _checks.integer("in_features", in_features, 0)
        self.out_features = _checks.integer("out_features", out_features, 0)
        _check_fit(layout, (self.out_features, self.in_features))
        # Not a buffer: those are emptied by `to_empty`, overwritten by DistributedDataParallel
        # and averaged by weight averaging, all behind the back of the kernels' tables.
        self._layout = layout
        weight = torch.empty(layout.num_blocks, *layout.block, device=device, dtype=dtype)
        _checks.floating("dtype", weight)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        )
        self.reset_parameters()

    @property
    def layout(self) -> Layout:
        return self._layout

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear`, with each output's fan-in being the number of inputs that it keeps."""
        if self.weight.is_meta:
            return
        layout = self._layout
        ones = torch.ones(self.weight.shape, device="cpu", dtype=torch.float32)
        kept = (BlockSparseTensor(ones, layout) * 1).values  # zero outside the mask
        rows = layout.block_indices()[1]
        fan_in = kept.new_zeros(_blocks.grid(layout.shape, layout.block)[0], layout.block[0])
        fan_in.index_add_(0, rows, kept.sum(-1))
        bound = fan_in.rsqrt().masked_fill(fan_in == 0, 0)
        self.weight.uniform_(-1, 1).mul_((kept * bound[rows, :, None]).to(self.weight))
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(bound.flatten()[: self.out_features].to(self.bias))

    def forward(self, input: Tensor) -> Tensor:
        # `@` would take a detour through torch, which counts in a tiny call.
        out = BlockSparseTensor(self.weight, self._layout).mT.__rmatmul__(input)
        if self._probe is not None and torch.is_grad_enabled():
            out = out + functional.linear(input.detach(), self._probe.to(input))
        bias = self.bias
        if bias is None:
            return out
        if out.requires_grad:  # writing into a view would cost autograd a copy
            return out + bias.to(out.dtype)  # the dtypes differ under autocast
        return out.add_(bias)

    @classmethod
    def from_dense(
        cls,
        linear: nn.Linear,
        block: _checks.Block,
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
        density = None if density is None else _blocks.check_share("density", density)
        matrix = _current_weight(linear)
        layout = _choose_layout("linear", matrix, _checks.block(block), density, exact)
        weight = nn.Parameter(_blocks.stored(matrix, layout), _trains(linear, "weight"))
        return cls._holding(layout, weight, _copy(linear.bias)).train(linear.training)

    @classmethod
    def _holding(
        cls, layout: Layout, weight: nn.Parameter, bias: nn.Parameter | None
    ) -> BlockSparseLinear:
        layer = cls(layout.shape[1], layout.shape[0], layout, bias=False, device="meta")
        layer.weight, layer.bias = weight, bias
        return layer

    def to_dense(self) -> nn.Linear:
        """An `nn.Linear` that computes the same, with its own copy of the parameters."""
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        matrix = BlockSparseTensor(_current_weight(self).detach(), self._layout).to_dense()
        linear.weight = nn.Parameter(matrix, _trains(self, "weight"))
        linear.register_parameter("bias", _copy(self.bias))
        return linear.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={self._layout.block}, "
            f"density={self._layout.density:.3g}"
        )

    def __getstate__(self) -> dict[str, Any]:
        # A copy is not the layer that RigL records, nor the one that `compile()` compiled.
        transient = ("_probe", "_compiled_call_impl")
        return {name: value for name, value in vars(self).items() if name not in transient}

    @torch.no_grad()
    def _set_blocks(self, layout: Layout, values: Tensor) -> None:
        """The parameter keeps its identity, so optimizers still hold it."""
        self.weight.grad = None
        self.weight.set_(values)  # type: ignore[call-overload]
        self._layout = layout

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "layout"] = self._layout.to_tensor()

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + "layout"
        if key in state_dict:
            try:
                layout = _saved_layout(state_dict, prefix, self._layout.shape)
                if layout != self._layout and prefix + "weight" not in state_dict:
                    raise ValueError(f"{key} is a new layout, but {prefix}weight is missing")
            except ValueError as error:
                error_msgs.append(str(error))
                return
            if layout != self._layout:
                self._set_blocks(layout, self.weight.new_zeros(layout.num_blocks, *layout.block))
            del state_dict[key]  # torch's own copy, in which it would count as unexpected
        elif strict:
            missing_keys.append(key)
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )


def _check_fit(layout: Layout, shape: _checks.Pair) -> None:
    _check_layout(layout)
    if layout.grouped or layout.shape != shape:
        raise ValueError(
            f"layout must be one matrix of shape (out_features, in_features) = {shape}, "
            f"got {layout}"
        )


def _copy(parameter: Tensor | None) -> nn.Parameter | None:
    if parameter is None:
        return None
    return nn.Parameter(parameter.detach().clone(), parameter.requires_grad)


def _current_weight(layer: Any) -> Tensor:
    """Under a mask of `torch.nn.utils.prune`, `weight` is only as new as the last forward pass."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, prune.BasePruningMethod):
            hook(layer, None)
    return layer.weight


def _trains(layer: nn.Module, name: str) -> bool:
    """Under a pruning mask the tensor is computed, and a parameter of a longer name trains."""
    return any(p.requires_grad for full_name, p in layer.named_parameters() if name in full_name)


def _choose_layout(
    name: str, matrix: Tensor, block: _checks.Pair, density: float | None, exact: bool
) -> Layout:
    if isinstance(matrix, nn.UninitializedParameter) or matrix.is_meta:
        raise ValueError(f"the weight of {name} must hold values, but it is lazy or on 'meta'")
    _checks.floating(f"the weight of {name}", matrix)
    kept = _blocks.kept_elements(matrix.detach(), block, density)
    return Layout.from_dense_mask(kept & (matrix != 0) if exact else kept, block)


def _saved_layout(state_dict: Mapping[str, Any], prefix: str, shape: _checks.Pair) -> Layout:
    """The layout of one saved layer, once it is known to fit the layer and the saved values."""
    try:
        layout = Layout.from_tensor(state_dict[prefix + "layout"])
        _check_fit(layout, shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {prefix}layout: {error}") from None
    for name, wanted in ("weight", (layout.num_blocks, *layout.block)), ("bias", shape[:1]):
        if prefix + name in state_dict:
            _check_saved(prefix + name, state_dict[prefix + name], wanted)
    return layout


def _check_saved(key: str, saved: Any, shape: tuple[int, ...]) -> None:
    found = tuple(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
    if found != shape:
        raise ValueError(f"cannot load {key}: it must be a tensor of shape {shape}, got {found}")
