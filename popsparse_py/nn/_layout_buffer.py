"""Keeps a layer's `Layout`, its int32 buffer `layout` and its weight in agreement.

The invariant: a weight's memory knows the layout that its values belong to (`WeightMemory`), and
every use checks it. torch's tools change state without telling a module, so a use compares:

- The `layout` entries of `state_dict`s. If a loader has overwritten one, the layer adopts it.
- The buffer. Another tensor in its place, as in `functional_call`, is followed. A write into the
  buffer itself comes from an average that has already mixed the weights, and is an error.
- The weight. Other memory in its place must not belong to another layout.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from .._backends.ipu import executors
from .._compat import handles, tracing
from .._compat.autograd import next_sequence_number, running_node, sequence_number
from .._compat.tracing import is_compiling, write_count
from .._ops import weight_memory
from .._ops.weight_memory import PLAIN_TYPES, WeightMemory
from .._utils.interrupts import run_to_completion
from ..layout import Layout
from . import _averaging, _int8, _layout_in_graph, _state_dict_alias
from ._layout_in_graph import sizes

_CPU = torch.device("cpu")
_MIXED = (
    "this layer's {} overwritten in place from a model with another layout, so it may mix blocks "
    "from different places: copy a sparse model with load_state_dict, and start an average after "
    "the last change of layout"
)
CHANGED_MID_STEP = (
    "a BlockSparseLinear's layout changed between its forward and its backward pass: "
    "prune or load after backward"
)

_living: weakref.WeakSet[LayoutState] = weakref.WeakSet()


class LayoutState(_averaging.CopyTracker):
    """A layer's layout and its buffer. Shallow copies of a layer share one."""

    def __init__(self, layout: Layout, is_int8: bool, device: torch.device = _CPU) -> None:
        super().__init__()
        self._is_int8 = is_int8
        self._parameters: Mapping[str, Any] = {}
        self._children: Mapping[str, Any] = {}
        self.memory = WeightMemory(None, layout)
        self._weight_id = 0  # not a weak reference, which `torch.utils.swap_tensors` refuses
        self.is_borrowed = False  # whether `assign=True` gave the weight its memory
        self.executors: weakref.WeakSet[Any] = weakref.WeakSet()  # PopTorch's, which traced it
        # Autograd's sequence number at the last product, and at the last one on an earlier layout.
        self._last_product = self._last_stale_product = 0
        self._changes = 0
        self._token = handles.token(self)
        self._handle = handles.of_token(self._token)
        self._set_layout(layout)
        self.place(device)
        _living.add(self)

    def attach(self, layer: nn.Module) -> None:
        """Keeps the layer's dictionaries, not the layer, which would be a reference cycle."""
        self._parameters, self._children = layer._parameters, layer._modules

    def weight_parameters(self) -> Mapping[str, Any]:
        """The layer's `weight`, or what a mask or a parametrization computes it from."""
        computed = self._children.get("parametrizations")
        if computed is not None and "weight" in computed:
            return computed["weight"]._parameters
        named = self._parameters.items()
        return {name: x for name, x in named if name.startswith("weight") and x is not None}

    def stored_weight(self) -> Tensor | None:
        """The first of `weight_parameters`. A wrapper may have taken them all away."""
        return next(iter(self.weight_parameters().values()), None)

    def plain_weight(self) -> Any:
        """`stored_weight` outside any `torch.func` wrapper, or None if it cannot be inspected."""
        weight: Any = self.stored_weight()
        return tracing.values_of(weight) if type(weight) in PLAIN_TYPES else None

    def current(self, buffer: Any, for_product: bool = False) -> Layout:
        """The layout of a layer that now has this tensor as its buffer.

        A layout `for_product` fails in backward if the layer's has changed in the meantime.
        """
        if is_compiling():
            return _layout_in_graph.for_compiler(self, buffer, for_product)
        # Inlined, since each Python call shows in the time of a tiny product.
        memory, serialized, weight = self.memory, self.serialized, self._parameters.get("weight")
        if weight is None:
            weight = self.stored_weight()
        is_unchanged = (
            buffer is self.buffer
            and type(weight) is nn.Parameter
            and weight.data_ptr() == memory.address
            and memory.successor is None
            and self._buffer_bytes == serialized
            and (self._buffer_bytes is not serialized or write_count(buffer) == self._buffer_writes)
            and buffer.data_ptr() == self._buffer_address
            and self.snapshot is None
        )
        for alias in memory.aliases:
            is_freed = alias.source_tensor is not None and alias.is_freed()
            if is_freed or not serialized.startswith(alias.bytes):
                is_unchanged = False
        if not is_unchanged:
            layout = self.reconcile(buffer, for_product)
            if layout is not self.layout:
                return layout
        if not for_product:
            return self.layout
        now = next_sequence_number()
        if self._last_stale_product and (now <= self._last_stale_product or running_node()):
            self._check_recomputation(now)
        self._last_product = now
        return self._checked_layout

    def __call__(self) -> Layout:
        """The layout for a product in a graph, which holds this object's handle or token."""
        return self.current(self.buffer, True)

    def reconcile(self, buffer: Any, for_product: bool = False, traced: bool = False) -> Layout:
        """`current`, once something has changed. A `traced` call's weight is not the layer's."""
        self._follow_writes()
        weight = self.plain_weight()
        memory = None if traced else weight_memory.find(weight)
        if memory is not None and memory is not self.memory:
            memory.catch_up()  # `buffer` may be that of the weight's own layer
        if buffer is self.buffer:
            layout = self._read_own_buffer()
        else:
            layout = self._read_other_buffer(buffer, for_product)
        if memory is not None and (buffer is self.buffer or tracing.values_of(buffer) is not None):
            memory.require(layout)
        # Another `Parameter` may be there for one call only, unless our own is gone.
        is_new = type(weight) is nn.Parameter and memory is not self.memory
        is_own = is_new and (id(weight) == self._weight_id or self.memory.is_freed())
        if is_own and layout is self.layout and not traced:
            self.bind(weight)
        return layout

    def catch_up(self) -> None:
        """Follows in-place writes. Any error is raised again when the layer is used."""
        with contextlib.suppress(RuntimeError):
            self._follow_writes()

    def prepare_average(self, original: LayoutState) -> None:
        """`AveragedModel` is about to average the layer of `original` into this one."""
        original.catch_up()
        self.catch_up()
        self.link(original)
        if self.snapshot is None or len(self.snapshot):  # an empty one keeps the layer in error
            self.guard(original.layout)

    def bind(self, weight: Tensor | None = None) -> None:
        """Records that the layer's weight, which may be about to become `weight`, is on `layout`.

        If that memory belongs to another layout, nothing changes, and the next use raises.
        """
        own, old = self.stored_weight(), self.memory
        weight = own if weight is None else weight
        if weight is None or not old.holds(weight):
            new = weight_memory.find(weight) or WeightMemory(weight, self.layout)
            if new.layout != self.layout:
                return
            if id(own) == self._weight_id:
                old.successor = new
            old.users.discard(self)
            new.users.add(self)
            self.memory, self.is_borrowed, new.successor = new, False, None
        self._weight_id = id(own)

    def release(self) -> None:
        """The user assigns a weight or a buffer. The pair is recorded at the next use."""
        self.catch_up()
        self.memory.users.discard(self)
        self.memory, self._weight_id = WeightMemory(None, self.layout), 0
        self.snapshot = None

    def state_dict_entry(self, state_dict: Mapping[str, Any], key: str) -> Tensor:
        self.bind()
        for each in self.copies():
            each.originals[self] = True
        return _state_dict_alias.entry(self.memory, self.serialized, state_dict, key)

    def change(self, layout: Layout) -> None:
        """Takes a new layout. The caller then updates `buffer` and `memory`."""
        executors.retire(list(self.executors))
        self.guard_copies(layout)
        self.snapshot = None
        self._changes += 1
        self._last_stale_product = self._last_product
        self._set_layout(layout)

    def place(self, device: torch.device, same_tensor: bool = False) -> None:
        """Gives `buffer` new memory. For `meta` it stays on the CPU, where it keeps its values."""
        values = self._new_buffer(_CPU if device.type == "meta" else device)
        # A call of a retired trainer gives its old buffer a class that the next trainer refuses.
        may_stay = same_tensor and not executors.has_retired_trainer(self.executors)
        if may_stay and type(self.buffer) is Tensor:
            with tracing.disable_tracing_modes():
                self.buffer.data = values
        else:
            self.buffer: Tensor = values
        self._buffer_writes, self._buffer_address = write_count(self.buffer), values.data_ptr()

    def __reduce__(self) -> Any:
        """A pickle holds the `Layout` alone."""
        return copy.deepcopy, (self.layout,)

    def __deepcopy__(self, memo: dict[int, Any]) -> LayoutState:
        twin = LayoutState(self.layout, self._is_int8)
        if type(self.buffer) is not Tensor:  # a PopTorch training model's, which torch cannot copy
            memo[id(self.buffer)] = twin.buffer
        twin.link(self)
        twin.snapshot, twin._first_block = self.snapshot, self._first_block
        return twin

    def _set_layout(self, layout: Layout) -> None:
        index = layout._index
        check = functools.partial(_check_in_backward, weakref.ref(self), self._changes)
        self._checked_index = handles.Checked(index, check)
        self._checked_layout = Layout._in_graph(
            handles.make(self._checked_index), layout, _index=index, _check=check
        )
        self.serialized = _serialize(layout, self._is_int8)
        self._other_bytes, self._other_layout = self.serialized, layout  # a cache of one decoding
        self.layout = layout  # last, so that an interrupted change is made again

    def _check_recomputation(self, now: int) -> None:
        """Reentrant checkpointing records no graph in forward, and runs the layer in backward."""
        node, stale = running_node(), self._last_stale_product
        if node is not None and sequence_number(node, self._last_product - 1) < stale:
            raise RuntimeError(CHANGED_MID_STEP)
        if now <= stale:  # this is another thread, and each counts for itself
            self._last_stale_product = 0

    def _follow_writes(self) -> None:
        is_guarded = self.snapshot is not None and not tracing.needs_torch_ops()
        is_mixed = is_guarded and id(self.stored_weight()) == self._weight_id and self.was_written()
        if self.memory.aliases or self.memory.layout is not self.layout:
            self._read_aliases()
        if is_mixed and not self.accept_full_copy():
            raise RuntimeError(_MIXED.format("weight was"))

    def _read_aliases(self) -> None:
        memory = self.memory
        memory.aliases = [alias for alias in memory.aliases if not alias.is_freed()]
        expected = _serialize(memory.layout, self._is_int8)
        written = next((x for x in memory.aliases if not expected.startswith(x.bytes)), None)
        if written is None and (memory.layout is self.layout or memory.layout == self.layout):
            return
        weight = self.plain_weight()
        has_moved = id(weight) == self._weight_id and not memory.holds(weight)
        if has_moved and self.is_borrowed:  # the write was meant for the memory's owner
            return
        layout, key = memory.layout, "layout" if written is None else written.key
        try:
            layout = layout if written is None else self._decode(bytes(written.bytes), True)
        except ValueError as error:
            raise RuntimeError(
                f"{key} was overwritten in place, and {error}. If by a moving average, start that "
                "after the last change of layout. load_state_dict repairs the layer."
            ) from None
        is_new = layout != self.layout
        if is_new and (has_moved or sizes(layout) != sizes(self.layout)):
            raise RuntimeError(
                f"{key} was overwritten in place with a layout that does not go with the "
                "layer's weight: use load_state_dict"
            )

        def commit() -> None:
            if is_new:
                self.change(layout)
                self._rewrite_buffer()
                for part in self.weight_parameters().values():
                    part.grad = None
            memory.layout = self.layout
            for alias in memory.aliases:
                alias.bytes[:] = self.serialized

        run_to_completion(commit)
        if is_new:
            memory.catch_up()  # tied layers, before the weight can move

    def _read_own_buffer(self) -> Layout:
        buffer = self.buffer
        if self._buffer_bytes != self.serialized or (
            (write_count(buffer), buffer.data_ptr()) != (self._buffer_writes, self._buffer_address)
        ):
            layout = None
            with contextlib.suppress(ValueError):
                layout = self._decode(_bytes_of(buffer))
            if layout is not self.layout:
                raise RuntimeError(_MIXED.format("buffers were"))
            self._rewrite_buffer()
        return self.layout

    def _read_other_buffer(self, buffer: Any, for_product: bool) -> Layout:
        """The layout in a tensor that has taken the place of our buffer."""
        if buffer is None or buffer.dtype != torch.int32 or buffer.dim() != 1:
            raise ValueError(
                "a layer's layout must be a one-dimensional int32 tensor, as in its state_dict, "
                f"got {buffer if buffer is None else (buffer.dtype, tuple(buffer.shape))}"
            )
        if buffer.is_meta:  # offloaded: its values come back for each call
            return self._other_layout
        values = tracing.values_of(buffer)
        if values is None:  # it is being traced
            callers = executors.calling()
            if not callers:
                layout = self._read_own_buffer()
                return _layout_in_graph.for_tracer(layout, buffer, self._is_int8, for_product)
            executors.check_trace(callers, self.layout.num_blocks)
            self.executors.update(callers)
            return self.layout
        # Under `vmap`, the values are the layout of each mapped model in turn.
        found, size = _bytes_of(values), 4 * len(buffer)
        if found != found[:size] * (len(found) // max(size, 1)):
            raise ValueError("vmap needs one layout for all the models that it maps over")
        found = found[:size]
        if found == self.serialized:
            return self.layout
        if found != self._other_bytes:
            layout = self._decode(found)
            require_fit(layout, self.layout.shape)
            self._other_bytes, self._other_layout = found, layout
        return self._other_layout

    def _decode(self, found: bytes, in_state_dict: bool = False) -> Layout:
        """The layout that `found` stands for: the layer's own, if an average has rounded it."""
        if found == self.serialized:
            return self.layout
        may_be_rounded = (
            not self._is_int8
            and _averaging.may_be_rounded(self.serialized, found)
            and not any(state.serialized == found for state in list(_living))
        )
        try:
            layout = _int8.decode(np.frombuffer(found, np.int32), self._is_int8)
        except ValueError:
            if may_be_rounded:
                return self.layout
            raise
        if not may_be_rounded:
            return layout
        # An average has read an original of this layout: its buffers, or its `state_dict`.
        readable = (x for x, was_saved in self.originals.items() if was_saved or not in_state_dict)
        if any(original.layout == self.layout for original in readable):
            return self.layout
        raise ValueError(
            "the given layout could be a new one, or the layer's own rounded by an average: load a "
            "new one with load_state_dict, and average only floating-point tensors"
        )

    def _new_buffer(self, device: torch.device) -> Tensor:
        """On the CPU it lies in a bytearray, which is quick to compare and shows every write.

        On another device `_buffer_bytes` is `serialized`, and the version counter must do.
        """
        memory = bytearray(self.serialized)
        self._buffer_bytes: Any = memory if device == _CPU else self.serialized
        with tracing.disable_tracing_modes():
            return torch.frombuffer(memory, dtype=torch.int32).to(device)

    def _rewrite_buffer(self) -> None:
        """In place if possible, so that views of the buffer and other processes see the layout."""
        with tracing.disable_tracing_modes():
            buffer = self.buffer
            values = torch.frombuffer(bytearray(self.serialized), dtype=torch.int32)
            is_shared = buffer.is_cpu and buffer.is_shared()
            is_ours = is_shared or buffer.data_ptr() == self._buffer_address
            if is_ours and (buffer.shape, buffer.dtype) == (values.shape, values.dtype):
                buffer.data.copy_(values)
                if is_shared:
                    self._buffer_bytes = buffer.numpy().data.cast("B")
                elif not buffer.is_cpu:
                    self._buffer_bytes = self.serialized
            else:
                buffer.data = self._new_buffer(buffer.device)
        self._buffer_writes, self._buffer_address = write_count(buffer), buffer.data_ptr()


def _check_in_backward(reference: weakref.ref[LayoutState], changes: int) -> None:
    state = reference()
    if state is None:
        return
    if state.memory.aliases:
        state._follow_writes()
    if state._changes != changes:
        raise RuntimeError(CHANGED_MID_STEP)
    if state.originals and running_node() and getattr(state.plain_weight(), "requires_grad", False):
        state.unlink()  # it trains, so it is no average


def require_fit(layout: Layout, shape: tuple[int, int]) -> None:
    if layout.grouped or layout.shape != shape:
        raise ValueError(
            f"layout must be one matrix of shape (out_features, in_features) = {shape}, "
            f"got {layout}"
        )


def _serialize(layout: Layout, is_int8: bool) -> bytes:
    key = "bytes", is_int8
    return layout._index.derived(key, lambda _: _int8.encode(layout, is_int8).tobytes())


def _bytes_of(tensor: Tensor) -> bytes:
    with tracing.disable_tracing_modes():
        return tensor.cpu().numpy().tobytes()
