"""`BlockSparseLinear`, and how it is saved and loaded."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._internal import check_layout, checks, layers, modules, ranking
from .._internal.layout_state import LayoutState, require_fit
from ..layout import Layout
from ..tensor import BlockSparseTensor

__all__ = ["BlockSparseLinear"]


class BlockSparseLinear(modules.StatefulModule):
    """`x @ W.T + bias`, where `W`, `[out_features, in_features]`, is zero outside `layout`.

    `weight` is an ordinary parameter that holds the stored blocks: `[num_blocks, height, width]`.
    The layout is a buffer, so it is part of every copy of the layer's state.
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
        self.in_features = checks.integer("in_features", in_features, 0)
        self.out_features = checks.integer("out_features", out_features, 0)
        check_layout(layout)
        require_fit(layout, (self.out_features, self.in_features))
        weight = torch.empty(layout.num_blocks, *layout.block, device=device, dtype=dtype)
        checks.floating("dtype", weight)
        self.weight = nn.Parameter(weight)
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.out_features)) if bias else None
        )
        self._state = LayoutState(layout, weight.device)
        modules.buffers_of(self)["layout"] = self._state.buffer
        self.reset_parameters()

    @property
    def layout(self) -> Layout:
        return self._state.current(modules.buffers_of(self)["layout"])

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """As `nn.Linear`, with each output's fan-in being the number of inputs that it keeps."""
        if self.weight.is_meta:
            return
        layout = self.layout
        ones = torch.ones(self.weight.shape, device="cpu", dtype=torch.float32)
        kept = (BlockSparseTensor(ones, layout) * 1).values  # zero outside the mask
        rows = layout.block_indices()[1]
        fan_in = kept.new_zeros(ranking.grid(layout.shape, layout.block)[0], layout.block[0])
        fan_in.index_add_(0, rows, kept.sum(-1))
        bound = fan_in.rsqrt().masked_fill(fan_in == 0, 0)
        self.weight.uniform_(-1, 1).mul_((kept * bound[rows, :, None]).to(self.weight))
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(bound.flatten()[: self.out_features].to(self.bias))

    def forward(self, input: Tensor) -> Tensor:
        # `@` would take a detour through torch, which counts in a tiny call.
        out = BlockSparseTensor(self.weight, self.layout).mT.__rmatmul__(input)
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
        block: checks.Block,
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
        density = None if density is None else checks.share("density", density)
        matrix = layers.current_weight(linear)
        layout = layers.choose_layout("linear", matrix, checks.block(block), density, exact)
        weight = nn.Parameter(ranking.stored(matrix, layout), layers.trains(linear, "weight"))
        return layers.holding(cls, layout, weight, layers.copy_of(linear.bias)).train(
            linear.training
        )

    def to_dense(self) -> nn.Linear:
        """An `nn.Linear` that computes the same, with its own copy of the parameters."""
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        matrix = BlockSparseTensor(layers.current_weight(self).detach(), self.layout).to_dense()
        linear.weight = nn.Parameter(matrix, layers.trains(self, "weight"))
        linear.register_parameter("bias", layers.copy_of(self.bias))
        return linear.train(self.training)

    def extra_repr(self) -> str:
        layout = self._state.layout  # printing must work even when the state is in error
        with contextlib.suppress(RuntimeError, ValueError):
            layout = self.layout
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "layout" and not isinstance(value, Tensor):
            raise AttributeError("layout cannot be set apart from weight: use load_state_dict")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._state.current(modules.buffers_of(self)["layout"])  # it may have been written
        # A copy is not the layer that RigL records, nor the one that `compile()` compiled.
        transient = ("_probe", modules.COMPILED_CALL)
        return {name: value for name, value in vars(self).items() if name not in transient}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`_state` is a `Layout` in a pickle, and the first release called it `_layout`."""
        held = state.pop("_layout") if "_layout" in state else state["_state"]
        super().__setstate__(state)
        self._state = LayoutState(held) if isinstance(held, Layout) else held
        buffer = modules.buffers_of(self).setdefault("layout", self._state.buffer)
        if buffer is not self._state.buffer:
            self._place_layout(self.layout, buffer.device)

    def _place_layout(self, layout: Layout, device: torch.device) -> None:
        """Makes `layout` the layer's own, in a new buffer."""
        if layout != self._state.layout:
            self._state.change(layout)
        self._state.place(device)
        modules.buffers_of(self)["layout"] = self._state.buffer

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        layout, buffers = self.layout, modules.buffers_of(self)
        if buffers["layout"] is not self._state.buffer:
            self._place_layout(layout, buffers["layout"].device)
        yield
        moved = buffers["layout"]  # it may have been emptied or cast
        if moved.device.type != "ipu":  # PopTorch puts the buffer back itself
            if moved is not self._state.buffer:
                self._place_layout(layout, moved.device)
            self._state()  # lets go of any state_dict that no longer shares the weight

    def _saved(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        layout, key = self.layout, prefix + "layout"
        if keep_vars:
            return
        weight, *_ = layers.parts_of_weight(self).values()
        is_own = layout is self._state.layout
        destination[key] = self._state.entry(key, weight) if is_own else layout.to_tensor()

    def _load(self, load: modules.Load) -> None:
        key, buffers = load.prefix + "layout", modules.buffers_of(self)
        if key not in load.state_dict:
            load.missing_keys.append(key)
        else:
            try:
                self._take_layout(load)
            except ValueError as error:
                load.errors.append(str(error))
                return
            del load.state_dict[key]  # or it would count as unexpected
        buffer = buffers.pop("layout")  # or torch would load it too
        try:
            load.run()
        finally:
            buffers["layout"] = buffer
        if load.assigns:
            weight, *_ = layers.parts_of_weight(self).values()
            self._place_layout(self.layout, weight.device)
            self._state.forget_entries()

    def _take_layout(self, load: modules.Load) -> None:
        """Resizes the weight for a new layout, once all its saved parts are known to load."""
        own = None  # loading repairs a layer whose state is in error
        with contextlib.suppress(RuntimeError, ValueError):
            own = self.layout
        saved, prefix = load.state_dict, load.prefix
        layout = layers.saved_layout(saved, prefix, self._state.layout.shape)
        if layout != own:
            parts = layers.parts_of_weight(self)
            shapes = layers.saved_shapes(self, saved, prefix, layout)
            for name in () if load.assigns else parts:
                layers.check_copies(prefix + name, saved[prefix + name], parts[name])
            zeros = {name: parts[name].new_zeros(shapes[name]) for name in parts}
            layers.replace_blocks(self, layout, zeros)
