"""The base class of block-sparse layers: how their weight and layout move, save and load."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterable, Iterator, Mapping, TypeVar

import torch
from torch import Tensor, nn

from .._backends.ipu import executors
from .._compat import autograd, modules, tracing, versions
from .._layout import int8_form
from .._ops import weight_memory
from .._utils import checks
from .._utils.interrupts import run_to_completion
from ..layout import Layout, _check_layout
from . import _checkpoint, _copying, _int8, _state_dict_alias, _tool_support
from ._layout_buffer import CHANGED_MID_STEP, LayoutState, require_fit

_Layer = TypeVar("_Layer", bound="LayoutModule")


class LayoutModule(nn.Module):
    """A module whose `weight`, `[blocks, height, width]`, lies on the layout in its buffer."""

    weight: Tensor
    bias: nn.Parameter | None
    _is_int8: bool = False
    # While RigL records, a zero matrix that is added to the layer's to collect its dense gradient.
    _probe: Tensor | None = None
    # Set by `sparsify`, so that `densify` can restore a `Conv1D` of transformers.
    _replaces_conv1d: bool = False
    # Whether accelerate has touched the layer, perhaps to offload it through a parent's hook.
    _may_be_offloaded: bool = False

    if versions.TORCH_VERSION == (2, 4):
        # Otherwise Dynamo prefers a buffer to a property of its name, and compiles each instance.
        torchdynamo_force_dynamic = True

    def __init__(self, in_features: int, out_features: int, layout: Layout) -> None:
        super().__init__()
        self.in_features = checks.integer("in_features", in_features, 0)
        self.out_features = checks.integer("out_features", out_features, 0)
        _check_layout(layout)
        require_fit(layout, (self.out_features, self.in_features))

    def _register_layout(self, layout: Layout) -> None:
        """Call it once the layer has its weight."""
        self._state = LayoutState(layout, self._is_int8, self.weight.device)
        self._state.attach(self)
        self._state.bind()
        self._buffers["layout"] = self._state.buffer

    @property
    def layout(self) -> Layout:
        """The kept elements of the weight matrix. Only loading and pruning change it."""
        reader = None if tracing.is_compiling() else _tool_support.buffer_reader()
        if reader is None:
            layout = self._current_layout()
            if layout._rotation == 1 or tracing.is_compiling():
                return layout
            return Layout(int8_form.plain(layout._index))  # the rotation belongs to the weight
        if reader == "accelerate":
            self._may_be_offloaded = True
        return self._buffers["layout"]  # type: ignore[return-value]

    def _current_layout(self) -> Layout:
        return self._state.current(self._buffers["layout"])

    def _layout_if_valid(self) -> Layout | None:
        """For printing, listing and loading, which must work even when a use would raise."""
        with contextlib.suppress(RuntimeError, ValueError):
            return self._current_layout()
        return None

    def extra_repr(self) -> str:
        layout = self._layout_if_valid() or self._state.layout
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
        )

    def _dense_like(self, matrix: Tensor) -> Any:
        """A dense layer with no bias, whose weight is a view of `matrix`, `[out, in]`."""
        linear = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        linear.weight = nn.Parameter(matrix, _copying.trains(self))
        return linear

    def named_modules(
        self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        # Any parent's `parameters()` or `buffers()` passes here first, and so does an export.
        if not tracing.is_compiling() and self._buffers.get("layout") is not None:
            self._prepare_for_listing(memo or (), prefix)
        return super().named_modules(memo, prefix, remove_duplicate)

    def _prepare_for_listing(self, visited: Iterable[nn.Module], path: str) -> None:
        state, buffer = self._state, self._buffers["layout"]
        # PopTorch copies weights without using the layer, so it would miss a written layout.
        if executors.is_copying(state.executors) and self._current_layout() is not state.layout:
            executors.retire(list(state.executors))
        state.catch_up()
        is_replaced = buffer is not state.buffer and _is_plain(buffer)
        if is_replaced and self._layout_if_valid() not in (None, state.layout):
            self._adopt_buffer()
        lacks_hook = self._may_be_offloaded and "_hf_hook" not in vars(self)
        if lacks_hook and getattr(state.stored_weight(), "is_meta", False):
            self._follow_offloaded_weight(visited, path)
        pair = _tool_support.models_being_averaged()
        if pair is not None and next(_layers_of(pair[0]), None) is self:  # once for the whole model
            for average, original in zip(*map(_layers_of, pair)):
                average._state.prepare_average(original._state)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "layout" and not isinstance(value, Tensor):
            raise AttributeError("layout cannot be set apart from weight: use load_state_dict")
        if name in ("weight", "layout") and "_state" in vars(self):
            old = self._parameters.get(name, self._buffers.get(name))
            if old is not None and value is not old:
                self._state.release()
        super().__setattr__(name, value)
        if name == "_hf_hook":
            self._follow_offloaded_weight([self], "")

    def _follow_offloaded_weight(self, owners: Iterable[nn.Module], path: str) -> None:
        saved, state = _tool_support.offloaded_layout(self, owners, path), self._state
        if saved is not None:
            layout = _int8.decode(saved, self._is_int8)
            require_fit(layout, state.layout.shape)
            self._may_be_offloaded = False
            if layout != state.layout:
                self._place_layout(layout, state.buffer.device)

    def __getstate__(self) -> dict[str, Any]:
        self._current_layout()  # so that the copy has what was written in place
        # A copy is not the layer that RigL records, nor the one that `compile()` compiled.
        transient = ("_probe", modules.COMPILED_CALL)
        lasting = {name: value for name, value in vars(self).items() if name not in transient}
        return {"_state": self._state, **lasting}  # first, as it may have to copy the buffer

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`_state` is a `Layout` in a pickle, and the first release called it `_layout`."""
        held = state.pop("_layout") if "_layout" in state else state["_state"]
        super().__setstate__(state)
        self._state = LayoutState(held, self._is_int8) if isinstance(held, Layout) else held
        self._state.attach(self)
        self._buffers.setdefault("layout", self._state.buffer)
        with contextlib.suppress(RuntimeError):  # a weight tied across layouts raises when used
            self._adopt_buffer()

    def _place_layout(
        self, layout: Layout, device: torch.device, same_weight: bool = False
    ) -> None:
        """Makes `layout` the layer's own, and records that the present weight lies on it.

        With the `same_weight` parameter the buffer stays the same tensor: a caller may hold both.
        """
        if layout != self._state.layout:
            self._state.change(layout)
        self._state.place(device, same_weight)
        self._buffers["layout"] = self._state.buffer
        self._state.bind()

    def _adopt_buffer(self) -> Layout:
        """The current layout. If another tensor brought it, it becomes the layer's own."""
        layout, buffer = self._current_layout(), self._buffers["layout"]
        if buffer is not None and buffer is not self._state.buffer:
            run_to_completion(lambda: self._place_layout(layout, buffer.device))
        return layout

    def _casting(self) -> ContextManager[None]:
        """Wraps torch's own part of `to()`, which may also change dtypes."""
        return contextlib.nullcontext()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Moves or casts the layer, for `to`, `to_empty`, `share_memory` and so on."""
        if executors.calling():  # PopTorch has just read the state, and puts the buffer back itself
            executors.hide_empty_tensors(self)
            return super()._apply(*args, **kwargs)
        state, layout, weight = self._state, self._adopt_buffer(), self._state.stored_weight()
        with self._casting():
            super()._apply(*args, **kwargs)
        moved: Any = self._buffers["layout"]  # it may have been emptied or cast
        if moved is not state.buffer:
            same_weight = weight is not None and weight is state.stored_weight()
            self._place_layout(layout, moved.device, same_weight)
        state.bind()
        state.accept_write()
        self._current_layout()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        key = prefix + "layout"
        if tracing.is_compiling() or not _is_plain(self._buffers["layout"]):
            return
        self._adopt_buffer()
        if keep_vars and executors.calling():
            del destination[key]  # PopTorch fails on a buffer that it finds under two keys
        elif keep_vars:
            destination[key] = self._state.buffer
        else:
            destination[key] = self._state.state_dict_entry(destination, key)

    def _load_from_state_dict(
        self, saved: Any, prefix: str, metadata: Any, strict: bool, *reports: list[str]
    ) -> None:
        """Validates everything first. `saved` is torch's own copy, which may be changed."""
        state, torch_load = self._state, super()._load_from_state_dict
        missing_keys, _, errors = reports
        assigns = metadata.get("assign_to_params_buffers", False)
        own, parts = self._layout_if_valid(), _copying.parts_of(self)
        saved_weight = saved.get(prefix + next(iter(parts), "weight"))
        saved_layout, source = saved.get(prefix + "layout"), weight_memory.find(saved_weight)
        if source is not None:
            source.catch_up()  # the saved layout may be the buffer of that weight's layer
        old = layout = own or state.layout  # a layer in error has no `own`, and a load repairs it
        values = None  # those of `parts`, if the layout is new
        try:
            if prefix + "layout" in saved:
                layout = _checkpoint.saved_layout(saved, prefix, old.shape, self._is_int8)
                if layout != own:
                    zeros = _checkpoint.placeholders(parts, old, saved, prefix, layout)
                    values = {name: x.new_zeros(x.shape) for name, x in zeros.items()}
                    for name in () if assigns else parts:
                        _checkpoint.check_copies(prefix + name, saved[prefix + name], parts[name])
                        values[name].copy_(saved[prefix + name].detach())
            else:
                _checkpoint.check_without_layout(saved, prefix, old, self._is_int8)
                missing_keys += [prefix + "layout"] if strict else []
        except ValueError as error:
            errors.append(str(error))
            return
        if values is not None:
            executors.retire(list(state.executors))  # first, since it may raise
        buffer = self._buffers["layout"]

        def commit() -> None:
            if values is not None:
                if assigns and not modules.loading_swaps_tensors():
                    self._detach_from(parts)
                replace_blocks(self, layout, values)
            saved.pop(prefix + "layout", None)  # hides the layout from torch's own loading
            self._buffers["layout"] = None
            try:
                torch_load(saved, prefix, metadata, strict, *reports)
            finally:
                self._buffers["layout"] = buffer if values is None else state.buffer
            if assigns and isinstance(saved_weight, Tensor):
                self._place_layout(layout, saved_weight.device, modules.loading_swaps_tensors())
                state.bind(saved_weight)  # torch assigns a parametrization's parts only later
                state.is_borrowed = True
                if saved_layout is not None:
                    _state_dict_alias.borrow(state.memory, state.serialized, saved_layout)
            elif source is not None and source is not state.memory:
                for original in list(source.users):
                    state.link(original)
            if own is not None or values is not None:
                state.accept_write()

        run_to_completion(commit)

    def _detach_from(self, parts: Mapping[str, Tensor]) -> None:
        """`assign=True` replaces tensors, so whoever holds the old ones keeps them as they are."""
        self._place_layout(self._state.layout, self._state.buffer.device)
        for name, part in parts.items():
            path, _, leaf = name.rpartition(".")
            alias = part.detach()
            if isinstance(part, nn.Parameter):
                alias = nn.Parameter(alias, part.requires_grad)
            setattr(self.get_submodule(path), leaf, alias)


def _is_plain(buffer: Tensor | None) -> bool:
    """Not offloaded, traced or under a transform."""
    return buffer is not None and tracing.values_of(buffer) is buffer


def _layers_of(module: nn.Module) -> Iterator[LayoutModule]:
    """Avoids `named_modules`, which calls this."""
    if isinstance(module, LayoutModule):
        yield module
    for child in module._modules.values():
        if child is not None:
            yield from _layers_of(child)


def from_parameters(
    kind: Callable[..., _Layer],
    layout: Layout,
    weight: nn.Parameter,
    bias: nn.Parameter | None,
    replaces_conv1d: bool = False,
    dtype: torch.dtype | None = None,
) -> _Layer:
    """A layer built by `kind` that holds these parameters, without copying them."""
    layer = kind(layout.shape[1], layout.shape[0], layout, bias=False, device="meta", dtype=dtype)
    layer.weight, layer.bias, layer._replaces_conv1d = weight, bias, replaces_conv1d
    layer._place_layout(layout, weight.device)
    return layer


def replace_blocks(layer: LayoutModule, layout: Layout, values: Mapping[str, Tensor]) -> None:
    """Gives a layer a new layout, and new `values` for each of the `parts_of` its weight.

    The parameters keep their identity, so optimizers still hold them. Call it through
    `run_to_completion`, together with whatever else must change with the layout.
    """
    executors.retire(list(layer._state.executors))
    for name, part in _copying.parts_of(layer).items():
        autograd.fail_earlier_graphs(part, CHANGED_MID_STEP)
        part.grad = None
        torch.no_grad()(part.set_)(values[name])  # type: ignore[call-overload]
    buffer: Any = layer._buffers["layout"]
    device = layer._state.buffer.device if buffer is None else buffer.device
    layer._place_layout(layout, device, same_weight=True)


def replace_in_place(layer: LayoutModule, other: LayoutModule) -> None:
    """Turns `layer`, which has no parent, into `other`, which must not be used afterwards."""

    def commit() -> None:
        vars(layer).clear()
        vars(layer).update(vars(other))
        object.__setattr__(layer, "__class__", type(other))

    run_to_completion(commit)
