"""The state of a block-sparse layer: how its weight and layout are moved, saved and loaded."""

from __future__ import annotations

import contextlib
import sys
from types import FrameType
from typing import Any, ContextManager, Iterator, Mapping, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from .._backends.ipu import executors
from .._compat import autograd, modules, tracing
from ..layout import Layout
from . import _checkpoint, _int8
from ._layout_buffer import CHANGED_MID_STEP, LayoutState
from ._state_dict_alias import Weight

_Layer = TypeVar("_Layer", bound="LayoutModule")


class LayoutModule(modules.StatefulModule):
    """A module whose `weight`, `[blocks, height, width]`, lies on the layout in its buffer."""

    in_features: int
    out_features: int
    weight: Tensor
    bias: nn.Parameter | None
    _is_int8: bool = False
    # While RigL records, a zero matrix that is added to the layer's to collect its dense gradient.
    _probe: Tensor | None = None
    # Set by `sparsify`, so that `densify` can restore the kind of layer that was there.
    _replaces_conv1d: bool = False

    def _register_layout(self, layout: Layout, device: torch.device) -> None:
        self._state = LayoutState(layout, self._is_int8, device)
        modules.buffers_of(self)["layout"] = self._state.buffer

    @property
    def layout(self) -> Layout:
        if not tracing.is_compiling() and _fetches_buffers(sys._getframe(1)):
            return modules.buffers_of(self)["layout"]
        return self._current_layout()

    def _current_layout(self) -> Layout:
        return self._state.current(modules.buffers_of(self)["layout"])

    def _last_good_layout(self) -> Layout:
        """For printing and loading, which must work even when the state is in error."""
        with contextlib.suppress(RuntimeError, ValueError):
            return self._current_layout()
        return self._state.layout

    def extra_repr(self) -> str:
        layout = self._last_good_layout()
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, block={layout.block}, density={layout.density:.3g}"
        )

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        # Any parent's `buffers()` comes by here first, and so does an export.
        if not tracing.is_compiling() and "layout" in modules.buffers_of(self):
            self._state.check_executors(modules.buffers_of(self)["layout"])
            with contextlib.suppress(RuntimeError, ValueError):  # using the layer raises it again
                self._catch_up()
            _note_averaging(self)
        return super().named_modules(*arguments, **options)

    def _catch_up(self) -> None:
        """Takes up a layout that a loader has written into a `state_dict`, or set as the buffer."""
        self._state.read_entries()
        buffer = modules.buffers_of(self)["layout"]
        is_from_outside = buffer is not self._state.buffer and _is_plain(buffer)
        if is_from_outside and self._current_layout() != self._state.layout:
            self._adopt_buffer()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "layout" and not isinstance(value, Tensor):
            raise AttributeError("layout cannot be set apart from weight: use load_state_dict")
        is_weight = name == "weight" and isinstance(value, nn.Parameter) and "_state" in vars(self)
        if is_weight and value is not getattr(self, name, None):
            with contextlib.suppress(RuntimeError):  # the weight in error is being replaced
                self._state.read_entries()
            self._state.forget_entries()
        super().__setattr__(name, value)
        if name == "_hf_hook":
            self._follow_offloaded_weight(value)

    def _follow_offloaded_weight(self, hook: Any) -> None:
        """accelerate fetches the weight from the state that it is given, but not the buffer."""
        for each in getattr(hook, "hooks", [hook]):
            if getattr(each, "offload", False) and not each.offload_buffers:
                with contextlib.suppress(KeyError):  # a state of parameters alone
                    saved, shape = {"layout": each.weights_map["layout"]}, self._state.layout.shape
                    layout = _checkpoint.saved_layout(saved, "", shape, self._is_int8)
                    self._place_layout(layout, modules.buffers_of(self)["layout"].device)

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
        modules.buffers_of(self).setdefault("layout", self._state.buffer)
        self._adopt_buffer()

    def _place_layout(
        self, layout: Layout, device: torch.device, same_weight: bool = False
    ) -> None:
        """Makes `layout` the layer's own.

        If the weight is the same parameter as before, the buffer stays the same tensor, since a
        caller may hold both.
        """
        if layout != self._state.layout:
            self._state.forget_entries()
            self._state.change(layout)
        self._state.place(device, same_weight)
        modules.buffers_of(self)["layout"] = self._state.buffer

    def _adopt_buffer(self) -> Layout:
        """The current layout. If a tensor from outside brought it, it becomes the layer's own."""
        layout, buffer = self._current_layout(), modules.buffers_of(self)["layout"]
        if buffer is not self._state.buffer:
            self._place_layout(layout, buffer.device)
        return layout

    def _stored_weight(self) -> Tensor | None:
        """The first of `parts_of_weight`. A wrapper may have taken them all away."""
        return next(iter(_checkpoint.parts_of_weight(self).values()), None)

    def _casting(self) -> ContextManager[None]:
        """Around torch's own part of a move, which may also change dtypes."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        if executors.calling():  # PopTorch has just read the state, and puts the buffer back itself
            executors.hide_empty_tensors(self)
            yield
            return
        layout, weight = self._adopt_buffer(), self._stored_weight()
        with self._casting():
            yield
        moved = modules.buffers_of(self)["layout"]  # it may have been emptied or cast
        same_weight = weight is not None and weight is self._stored_weight()
        if moved is not self._state.buffer:
            self._place_layout(layout, moved.device, same_weight)
        if not same_weight:
            self._state.forget_entries()
        self._state.forget_entries_if_moved()
        self._current_layout()

    def _saved(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        key, buffer = prefix + "layout", modules.buffers_of(self)["layout"]
        if tracing.is_compiling() or not _is_plain(buffer):
            return
        layout, parts = self._adopt_buffer(), _checkpoint.parts_of_weight(self)
        if keep_vars and executors.calling():
            del destination[key]  # PopTorch fails on a buffer that it finds under two keys
        elif keep_vars:
            destination[key] = self._state.buffer
        elif parts:
            destination[key] = self._state.entry(destination, key, Weight(self, parts))
        else:
            destination[key] = torch.from_numpy(_int8.encode(layout, self._is_int8))

    def _load(self, load: modules.Load) -> None:
        key, buffers = load.prefix + "layout", modules.buffers_of(self)
        saved = load.state_dict.get(key)
        try:
            if key in load.state_dict:
                self._take_layout(load)
                del load.state_dict[key]  # or it would count as unexpected
            else:
                _checkpoint.check_saved_kind(load.state_dict, load.prefix, self._is_int8)
                load.missing_keys.append(key)
        except ValueError as error:
            load.errors.append(str(error))
            return
        buffer = buffers.pop("layout")  # or torch would load it too
        try:
            load.run()
        finally:
            buffers["layout"] = buffer
        parts = _checkpoint.parts_of_weight(self) if load.assigns else {}
        if parts:
            device = next(iter(parts.values())).device
            self._place_layout(self._current_layout(), device, modules.loading_swaps_tensors())
            self._state.forget_entries()
            # From the state, since torch assigns a parametrization's parts after this.
            weight = load.state_dict.get(load.prefix + next(iter(parts)))
            if saved is not None and isinstance(weight, Tensor):
                self._state.borrow_entry(saved, Weight(self, parts, weight))

    def _take_layout(self, load: modules.Load) -> None:
        """Resizes the weight for a new layout, once all its saved parts are known to load."""
        own = None  # loading repairs a layer whose state is in error
        with contextlib.suppress(RuntimeError, ValueError):
            own = self._current_layout()
        saved, prefix = load.state_dict, load.prefix
        layout = _checkpoint.saved_layout(saved, prefix, self._state.layout.shape, self._is_int8)
        _checkpoint.check_saved_values(saved, prefix, layout, self._is_int8)
        if layout != own:
            parts = _checkpoint.parts_of_weight(self)
            shapes = _checkpoint.saved_shapes(
                parts, own or self._state.layout, saved, prefix, layout
            )
            if not load.assigns:
                for name, part in parts.items():
                    _checkpoint.check_copies(prefix + name, saved[prefix + name], part)
            zeros = {name: part.new_zeros(shapes[name]) for name, part in parts.items()}
            if load.assigns and not modules.loading_swaps_tensors():
                self._let_go_of(parts)
            replace_blocks(self, layout, zeros)

    def _let_go_of(self, parts: Mapping[str, Tensor]) -> None:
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


def _fetches_buffers(caller: FrameType) -> bool:
    """`get_buffer` and accelerate read a buffer as an attribute, and need the tensor itself."""
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    return package == "accelerate" or caller.f_code is nn.Module.get_buffer.__code__


def _note_averaging(layer: LayoutModule) -> None:
    """An `AveragedModel` meets its model only in `update_parameters`, which lists their layers.

    The words that it leaves cannot tell another layout from rounding, so the two are paired here.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not AveragedModel.update_parameters.__code__:
        frame = frame.f_back
    if frame is None:
        return
    average, model = frame.f_locals["self"].module, frame.f_locals["model"]
    if next(_layers_of(average), None) is layer:  # once for the whole model
        for averaged, original in zip(_layers_of(average), _layers_of(model)):
            original._last_good_layout()
            averaged._last_good_layout()
            original._state.note_average(averaged._state)


def _layers_of(module: nn.Module) -> Iterator[LayoutModule]:
    """Not through `named_modules`, which calls this."""
    if isinstance(module, LayoutModule):
        yield module
    for _, child in modules.children_of(module):
        if child is not None:
            yield from _layers_of(child)


def from_parameters(
    kind: type[_Layer],
    layout: Layout,
    weight: nn.Parameter,
    bias: nn.Parameter | None,
    replaces_conv1d: bool = False,
    dtype: torch.dtype | None = None,
) -> _Layer:
    """A linear layer of this class, with these very parameters."""
    outputs, inputs = layout.shape
    layer = kind(inputs, outputs, layout, bias=False, device="meta", dtype=dtype)
    layer.weight, layer.bias, layer._replaces_conv1d = weight, bias, replaces_conv1d
    layer._place_layout(layout, weight.device)
    return layer


@torch.no_grad()
def replace_blocks(layer: LayoutModule, layout: Layout, parts: Mapping[str, Tensor]) -> None:
    """Gives a layer a new layout, and new values for each of `parts_of_weight`.

    The parameters keep their identity, so optimizers still hold them.
    """
    layer._state.retire_executors()
    layer._state.forget_entries()
    for name, tensor in _checkpoint.parts_of_weight(layer).items():
        autograd.fail_earlier_graphs(tensor, CHANGED_MID_STEP)
        tensor.grad = None
        tensor.set_(parts[name])  # type: ignore[call-overload]
    layer._place_layout(layout, modules.buffers_of(layer)["layout"].device, same_weight=True)


def replace_in_place(layer: LayoutModule, other: LayoutModule) -> None:
    """For a layer with no parent in which to replace it. `other` must not be used afterwards."""
    vars(layer).clear()
    vars(layer).update(vars(other))
    layer.__class__ = type(other)


def replaces_conv1d(layer: LayoutModule) -> bool:
    """Whether `sparsify` made this layer of a `Conv1D` of transformers."""
    return layer._replaces_conv1d


def probe_of(layer: LayoutModule) -> Tensor | None:
    return layer._probe


def set_probe(layer: LayoutModule, probe: Tensor | None) -> None:
    """A zero matrix, `[out, in]`, which is added to the layer's to collect its dense gradient."""
    layer._probe = probe
