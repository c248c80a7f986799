"""Keeps a layer's layout and its torch state in step (docs/checkpoints.md).

The layout's stored form, its *words*, is the layer's buffer `layout`. torch's tools change state
without telling a module, so the words are compared at every use:

- Another tensor has the buffer's place, as in `functional_call`: the layer follows that tensor.
- An entry of a `state_dict` was written, as by a checkpoint loader: the layer adopts those words.
- The buffer itself was written. `AveragedModel` does that after mixing the weights: an error.
"""

from __future__ import annotations

import copy
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.ipu import executors
from .._index import rounding, storage
from .._ops import routing
from .._torch import handles, tracing
from .._torch.library import operator
from .._torch.tensors import write_count
from ..layout import Layout
from . import index_of

_CPU = torch.device("cpu")
_MIXED = (
    "this layer's buffers were overwritten from a model with another layout, so its weight may mix "
    "blocks from different places: copy a sparse model with load_state_dict, and start an average "
    "after the last change of layout"
)

_living: weakref.WeakSet[LayoutState] = weakref.WeakSet()


class _Entry(NamedTuple):
    """A `state_dict`'s `layout`, which may be written for as long as some tensor shares it."""

    memory: bytearray
    shared: weakref.ref[np.ndarray]  # the tensors' storage holds this view of `memory`
    weight: Tensor
    weight_address: int  # of the memory that the `state_dict` shares with `weight`


class _Decoded(NamedTuple):
    words: bytes
    layout: Layout


class LayoutState:
    """A layer's layout, and its buffer: int32 `[words]`. Shallow copies of a layer share one."""

    def __init__(self, layout: Layout, device: torch.device = _CPU) -> None:
        self.layout, self._words = layout, _words_of(layout)
        self._entries: dict[str, _Entry] = {}
        self._lent = _Decoded(self._words, layout)  # the last that came in another tensor
        self._executors: weakref.WeakSet[Any] = weakref.WeakSet()
        self._copies: weakref.WeakSet[LayoutState] = weakref.WeakSet()
        # In a deep copy whose original has since changed its layout: the buffer's count of writes.
        self._writes_when_original_changed: int | None = None
        self._token = handles.token(self)
        self._handle = handles.of_token(self._token)
        self.place(device)
        _living.add(self)

    def current(self, buffer: Tensor) -> Layout:
        """The layout of a layer that now has this tensor as its buffer."""
        if tracing.is_compiling():
            return self._when_the_graph_runs(buffer)
        if self._entries:
            self.read_entries()
        if (
            buffer is self.buffer
            and self._memory == self._words
            and write_count(buffer) == self._writes
            and buffer.data_ptr() == self._address
        ):
            return self.layout
        return self._read_own_buffer() if buffer is self.buffer else self._read_other(buffer)

    def __call__(self) -> Layout:
        """The current layout. An export holds this object's token, and calls what that names."""
        return self.current(self.buffer)

    def entry(self, key: str, weight: Tensor) -> Tensor:
        """The tensor for this key of a `state_dict`, which also shares the memory of `weight`."""
        entry = self._entries.get(key)
        shared = entry and entry.shared()
        if shared is None:
            memory = bytearray(self._words)
            shared = np.frombuffer(memory, np.int32)
            self._entries[key] = _Entry(memory, weakref.ref(shared), weight, _address_of(weight))
        with tracing.unwatched():
            return torch.from_numpy(shared)

    def forget_entries(self) -> None:
        """Once the weight has new memory, earlier `state_dict`s are copies."""
        self._entries = {}

    def retire_executors(self) -> None:
        executors.retire(list(self._executors))

    def check_executors(self, buffer: Any) -> None:
        """An executor copies weights without using the layer, which would miss a written layout."""
        if executors.is_copying(self._executors) and self.current(buffer) is not self.layout:
            self.retire_executors()

    def change(self, layout: Layout) -> None:
        """Takes a new layout. The caller then brings `buffer` up to date."""
        self.retire_executors()
        self.layout, self._words = layout, _words_of(layout)
        self._lent = _Decoded(self._words, layout)
        self._writes_when_original_changed = None
        self._tell_copies()

    def place(self, device: torch.device) -> None:
        """Makes a new `buffer`. For `meta` it stays on the CPU, where it keeps its values."""
        self.buffer = self._fresh_words(_CPU if device.type == "meta" else device)
        self._note_buffer()

    def __reduce__(self) -> Any:
        """A pickle holds the `Layout` alone."""
        return copy.deepcopy, (self.layout,)

    def __deepcopy__(self, memo: dict[int, Any]) -> LayoutState:
        twin = LayoutState(self.layout)
        if type(self.buffer) is not Tensor:  # a training model's, which torch cannot copy
            memo[id(self.buffer)] = twin.buffer
        self._copies.add(twin)
        return twin

    def _fresh_words(self, device: torch.device) -> Tensor:
        """On the CPU they lie in a bytearray, which is quick to compare and shows every write."""
        memory = bytearray(self._words)
        self._memory: Any = memory if device == _CPU else self._words
        with tracing.unwatched():
            return torch.frombuffer(memory, dtype=torch.int32).to(device)

    def _note_buffer(self) -> None:
        self._writes, self._address = write_count(self.buffer), self.buffer.data_ptr()
        if self._writes_when_original_changed is not None:
            self._writes_when_original_changed = self._writes

    def _rewrite_buffer(self) -> None:
        with tracing.unwatched():
            words = self._fresh_words(self.buffer.device)
            if self.buffer.is_cpu and self.buffer.is_shared() and self.buffer.shape == words.shape:
                self._memory = self.buffer.copy_(words).numpy().data.cast("B")  # for all processes
            else:
                self.buffer.data = words
        self._note_buffer()

    def _tell_copies(self) -> None:
        """A copy may be our moving average. Averaging integers can leave its words unchanged.

        So from now on, any write to a copy's buffer is an error.
        """
        for twin in list(self._copies):
            could_mix = twin._words != self._words and len(twin._words) == len(self._words)
            twin._writes_when_original_changed = write_count(twin.buffer) if could_mix else None

    def _read_own_buffer(self) -> Layout:
        found = _bytes_of(self.buffer)
        if self._writes_when_original_changed not in (None, write_count(self.buffer)):
            raise RuntimeError(_MIXED)
        if found != self._words and not self._is_rounded(found):
            raise RuntimeError(_MIXED)
        self._rewrite_buffer()
        return self.layout

    def read_entries(self) -> None:
        """Takes up what was written into the `state_dict`s that share the weight."""
        for key, entry in list(self._entries.items()):
            is_unshared = entry.shared() is None  # asked first, so that no later write is missed
            weight_has_moved = _address_of(entry.weight) != entry.weight_address
            if entry.memory != self._words:
                self._adopt(key, bytes(entry.memory), weight_has_moved)
            if is_unshared or weight_has_moved:
                self._entries.pop(key, None)

    def _adopt(self, key: str, found: bytes, weight_has_moved: bool) -> None:
        layout = self._layout_written(key, found)
        if layout is not self.layout:
            if weight_has_moved or _sizes(layout) != _sizes(self.layout):
                raise RuntimeError(
                    f"{key} was overwritten in place with a layout that does not go with the "
                    "layer's weight: use load_state_dict"
                )
            self.change(layout)
            self._rewrite_buffer()
        for entry in list(self._entries.values()):
            entry.memory[:] = self._words

    def _layout_written(self, key: str, found: bytes) -> Layout:
        try:
            return self._layout_meant_by(found)
        except ValueError as error:
            if self._may_be_rounded(found):
                return self.layout
            raise RuntimeError(
                f"{key} was overwritten in place, and {error}. If by a moving average, start that "
                "after the last change of layout. load_state_dict repairs the layer."
            ) from None

    def _layout_meant_by(self, found: bytes) -> Layout:
        """The layer's own, if a moving average has only rounded its words."""
        if not self._is_rounded(found):
            return _decode(found)
        is_copy = any(self in state._copies for state in list(_living))  # as an average is
        if not is_copy and _is_layout(found):
            warnings.warn(
                "a layer was given a layout that looks like its own, rounded by a moving average, "
                "so it keeps its own. To load another layout, use load_state_dict.",
                stacklevel=2,
            )
        return self.layout

    def _is_rounded(self, found: bytes) -> bool:
        return self._may_be_rounded(found) and rounding.is_uniform(self._words, found)

    def _may_be_rounded(self, found: bytes) -> bool:
        """Words that some living layer has were copied from it, however near they are to ours."""
        return rounding.is_near(self._words, found) and not any(
            state._words == found for state in list(_living)
        )

    def _read_other(self, buffer: Any) -> Layout:
        """The layout in a tensor that has taken the place of our buffer."""
        if buffer is None or buffer.dtype != torch.int32 or buffer.dim() != 1:
            raise ValueError(
                "a layer's layout must be a one-dimensional int32 tensor, as in its state_dict, "
                f"got {buffer if buffer is None else (buffer.dtype, tuple(buffer.shape))}"
            )
        if buffer.is_meta:  # offloaded: its values come back for each call
            return self._lent.layout
        values = tracing.values_of(buffer)
        if values is None:  # it is being traced, so the layout becomes a constant
            callers = executors.calling()
            if callers:
                executors.check_trace(callers, self.layout.num_blocks)
                self._executors.update(callers)
            else:
                _require_in_graph(buffer, self())
            return self.layout
        # Under `vmap`, the values are the words of each mapped model in turn.
        found, size = _bytes_of(values), 4 * len(buffer)
        if found != found[:size] * (len(found) // max(size, 1)):
            raise ValueError("vmap needs one layout for all the models that it maps over")
        found = found[:size]
        if found == self._words:
            return self.layout
        lent = self._lent
        if found != lent.words:
            lent = _Decoded(found, self._layout_meant_by(found))
            require_fit(lent.layout, self.layout.shape)
            self._lent = lent
        return lent.layout

    def _when_the_graph_runs(self, buffer: Tensor) -> Layout:
        if not routing.needs_detour():
            sizes = list(_sizes(self.layout))
            return Layout._in_graph(
                _layer_layout_operator(buffer, self._handle, sizes), self.layout
            )
        if not tracing.is_exporting():
            return tracing.uncompiled(self.current)(buffer)
        layout = Layout._in_graph(None, self.layout, _token=self._token)
        routing.detour(_require_in_graph, buffer, layout)
        return layout


def require_fit(layout: Layout, shape: tuple[int, int]) -> None:
    if layout.grouped or layout.shape != shape:
        raise ValueError(
            f"layout must be one matrix of shape (out_features, in_features) = {shape}, "
            f"got {layout}"
        )


def _words_of(layout: Layout) -> bytes:
    return index_of(layout).derived("bytes", lambda index: storage.encode(index).tobytes())


def _decode(words: bytes) -> Layout:
    return Layout(storage.decode(np.frombuffer(words, np.int32)))


def _is_layout(words: bytes) -> bool:
    try:
        _decode(words)
    except ValueError:
        return False
    return True


def _bytes_of(tensor: Tensor) -> bytes:
    with tracing.unwatched():
        return tensor.cpu().numpy().tobytes()


def _address_of(weight: Tensor) -> int:
    return weight.data_ptr() if tracing.values_of(weight) is weight else 0


def _sizes(layout: Layout) -> tuple[int, ...]:
    return (*layout.shape, layout.num_blocks, *layout.block, int(layout.grouped))


def _require_in_graph(buffer: Tensor, layout: Layout) -> Tensor:
    """Adds a check to a traced program, since a state with another layout can be loaded into it."""
    if not buffer.is_meta:
        words = torch.from_numpy(storage.encode(index_of(layout))).to(buffer.device)
        same = (buffer == words).all() if buffer.shape == words.shape else words.new_zeros(())
        tracing.assert_in_graph(same, "this program was exported with another layout")
    return buffer


@operator(lambda buffer, state, sizes: torch.empty_like(state))
def _layer_layout_operator(buffer: Tensor, state: Tensor, sizes: list[int]) -> Tensor:
    """A handle of the layout. `sizes` are those for which the graph was compiled."""
    layout = handles.resolve(state).current(buffer)
    if list(_sizes(layout)) != sizes:
        raise ValueError(f"a compiled layer takes only layouts of its own sizes, got {layout}")
    return handles.make(index_of(layout))
