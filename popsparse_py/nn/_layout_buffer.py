"""Keeps a layer's layout and its torch state in step (docs/formats.md).

The layout's stored form, its *words*, is the layer's buffer `layout`. torch's tools change state
without telling a module, so the words are compared at every use:

- Another tensor has the buffer's place, as in `functional_call`: the layer follows that tensor.
- An entry of a `state_dict` was written, as by a checkpoint loader: the layer adopts those words.
- The buffer itself was written. `AveragedModel` does that after mixing the weights: an error.

The words go where the weight goes. The buffer stays the same tensor for as long as the weight stays
the same parameter, and all `state_dict`s that share the weight's memory share an entry's too.
"""

from __future__ import annotations

import copy
import functools
import warnings
import weakref
from typing import Any, Mapping, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.ipu import executors
from .._compat import handles, tracing
from .._compat.tracing import write_count
from .._layout import rounding, serialization
from ..layout import Layout
from . import _int8, _layout_in_graph
from ._layout_in_graph import sizes
from ._state_dict_alias import Entry, Weight, address_of

_CPU = torch.device("cpu")
_MIXED = (
    "this layer's buffers were overwritten from a model with another layout, so its weight may mix "
    "blocks from different places: copy a sparse model with load_state_dict, and start an average "
    "after the last change of layout"
)
CHANGED_MID_STEP = (
    "a BlockSparseLinear's layout changed between its forward and its backward pass: "
    "prune or load after backward"
)

_living: weakref.WeakSet[LayoutState] = weakref.WeakSet()
_by_buffer_address: weakref.WeakValueDictionary[int, LayoutState] = weakref.WeakValueDictionary()


class _Decoded(NamedTuple):
    words: bytes
    layout: Layout


class LayoutState:
    """A layer's layout, and its buffer: int32 `[words]`. Shallow copies of a layer share one."""

    def __init__(self, layout: Layout, is_int8: bool, device: torch.device = _CPU) -> None:
        self._is_int8 = is_int8  # its words then start with a mark
        self.layout, self._words = layout, _words_of(layout, is_int8)
        self._entries: list[Entry] = []  # one, unless a model has the layer under several names
        self._weight: Any = None  # the `Weight` whose memory those `state_dict`s share
        self._overwrites = 0  # how many layouts were written into them
        self._watch_layout()
        self._lent = _Decoded(self._words, layout)  # the last that came in another tensor
        self._executors: weakref.WeakSet[Any] = weakref.WeakSet()
        self._copies: weakref.WeakSet[LayoutState] = weakref.WeakSet()
        # In a copy or an average whose original has another layout: the buffer's count of writes.
        self._writes_when_original_changed: int | None = None
        self._token = handles.token(self)
        self._handle = handles.of_token(self._token)
        self.place(device)
        _living.add(self)

    def current(self, buffer: Tensor, for_product: bool = False) -> Layout:
        """The layout of a layer that now has this tensor as its buffer.

        One `for_product` serves the layer's own product alone, which then fails in backward if
        another was written in the meantime.
        """
        if tracing.is_compiling():
            return _layout_in_graph.for_compiler(self, buffer, for_product)
        for entry in self._entries:  # without calls of our own, which count in a tiny product
            is_freed = entry.lender is not None and entry.lender.data_ptr() != entry.address
            if is_freed or not self._words.startswith(entry.memory):
                self.read_entries()
                break
        if buffer is not self.buffer:
            layout = self._read_other(buffer, for_product)
            if layout is not self.layout:
                return layout
        elif (
            self._memory != self._words
            or write_count(buffer) != self._writes
            or buffer.data_ptr() != self._address
        ):
            self._read_own_buffer()
        return self._watched if for_product else self.layout

    def __call__(self) -> Layout:
        """The current layout. A graph holds this object's handle or token, and calls that."""
        return self.current(self.buffer)

    def entry(self, state_dict: Mapping[str, Any], key: str, weight: Weight) -> Tensor:
        """The tensor for this key of a `state_dict`, which also shares the memory of `weight`."""
        if self._entries and self._weight.address != weight.address:
            self.forget_entries()
        # Savers drop all but one of the keys that share memory, and each name needs its layout.
        entry = next((entry for entry in self._entries if not entry.is_in(state_dict)), None)
        if entry is None:
            entry = Entry(self._words)
            self._entries = [*self._entries, entry]
        entry.key, self._weight = key, weight
        return entry.tensor()

    def borrow_entry(self, saved: Tensor, weight: Weight) -> None:
        """After `assign=True` the weight lies in the given `state_dict`, so its layout does too."""
        self.forget_entries()
        if not (saved.is_cpu and saved.is_contiguous() and address_of(saved)):
            return
        entry = Entry(saved)
        serves_another_weight = any(
            other.address == entry.address and state._weight.address != weight.address
            for state in list(_living)
            for other in state._entries
        )
        if entry.memory == self._words and not serves_another_weight:
            self._entries, self._weight = [entry], weight

    def forget_entries(self) -> None:
        """Once the weight has new memory, earlier `state_dict`s are copies."""
        self._entries = []

    def forget_entries_if_moved(self) -> None:
        if self._entries and self._weight.has_moved():
            self.forget_entries()

    def note_average(self, average: LayoutState) -> None:
        """Our buffer is about to be averaged into that one's."""
        average._note_original(self)

    def retire_executors(self) -> None:
        executors.retire(list(self._executors))

    def check_executors(self, buffer: Any) -> None:
        """An executor copies weights without using the layer, which would miss a written layout."""
        if executors.is_copying(self._executors) and self.current(buffer) is not self.layout:
            self.retire_executors()

    def change(self, layout: Layout) -> None:
        """Takes a new layout. The caller then brings `buffer` up to date."""
        self.retire_executors()
        self.layout, self._words = layout, _words_of(layout, self._is_int8)
        self._lent = _Decoded(self._words, layout)
        self._watch_layout()
        self._writes_when_original_changed = None
        for twin in list(self._copies):  # it may be our moving average
            twin._note_original(self)

    def place(self, device: torch.device, same_tensor: bool = False) -> None:
        """Gives `buffer` new memory. For `meta` it stays on the CPU, where it keeps its values."""
        words = self._fresh_words(_CPU if device.type == "meta" else device)
        # A call of a retired trainer gives its old buffer a class that the next trainer refuses.
        may_stay = same_tensor and not executors.has_retired_trainer(self._executors)
        if may_stay and type(self.buffer) is Tensor:
            with tracing.disable_tracing_modes():
                self.buffer.data = words
        else:
            self.buffer: Tensor = words
        self._note_buffer()

    def __reduce__(self) -> Any:
        """A pickle holds the `Layout` alone."""
        return copy.deepcopy, (self.layout,)

    def __deepcopy__(self, memo: dict[int, Any]) -> LayoutState:
        twin = LayoutState(self.layout, self._is_int8)
        if type(self.buffer) is not Tensor:  # a training model's, which torch cannot copy
            memo[id(self.buffer)] = twin.buffer
        self._copies.add(twin)
        return twin

    def _fresh_words(self, device: torch.device) -> Tensor:
        """On the CPU they lie in a bytearray, which is quick to compare and shows every write."""
        memory = bytearray(self._words)
        self._memory: Any = memory if device == _CPU else self._words
        with tracing.disable_tracing_modes():
            return torch.frombuffer(memory, dtype=torch.int32).to(device)

    def _note_buffer(self) -> None:
        self._writes, self._address = write_count(self.buffer), self.buffer.data_ptr()
        _by_buffer_address[self._address] = self
        if self._writes_when_original_changed is not None:
            self._writes_when_original_changed = self._writes

    def _watch_layout(self) -> None:
        index = self.layout._index
        check = functools.partial(_require_no_overwrite, weakref.ref(self), self._overwrites)
        self._checked_index = handles.Checked(index, check)
        self._watched = Layout._in_graph(
            handles.make(self._checked_index), self.layout, _index=index, _check=check
        )

    def _rewrite_buffer(self) -> None:
        """In place if it can, so that views of the buffer and other processes see the words."""
        with tracing.disable_tracing_modes():
            buffer, words = self.buffer, torch.frombuffer(bytearray(self._words), dtype=torch.int32)
            is_ours = buffer.data_ptr() == self._address or (buffer.is_cpu and buffer.is_shared())
            if is_ours and (buffer.shape, buffer.dtype) == (words.shape, words.dtype):
                buffer.data.copy_(words)
                if not buffer.is_cpu:
                    self._memory = self._words
                elif buffer.is_shared():
                    self._memory = buffer.numpy().data.cast("B")
            else:
                buffer.data = self._fresh_words(buffer.device)
        self._note_buffer()

    def _note_original(self, original: LayoutState) -> None:
        """Averaging integers can leave our words unchanged, or seem to have only rounded them.

        So while the original has another layout, any write to our buffer is an error.
        """
        writes = write_count(self.buffer)
        if self._writes_when_original_changed in (None, writes):  # or the error stays
            could_mix = original._words != self._words and len(original._words) == len(self._words)
            self._writes_when_original_changed = writes if could_mix else None

    def _read_own_buffer(self) -> None:
        found = _bytes_of(self.buffer)
        if self._writes_when_original_changed not in (None, write_count(self.buffer)):
            raise RuntimeError(_MIXED)
        if found != self._words and not self._is_rounded(found):
            raise RuntimeError(_MIXED)
        self._rewrite_buffer()

    def read_entries(self) -> None:
        """Takes up what was written into the `state_dict`s that share the weight."""
        self._entries = [entry for entry in self._entries if not entry.is_freed()]
        written = next((e for e in self._entries if not self._words.startswith(e.memory)), None)
        if written is None:
            return
        weight_has_moved = self._weight.has_moved()
        if weight_has_moved and written.lender is not None:  # the write was for the lender alone
            self.forget_entries()
            return
        key = written.key or "layout"
        layout = self._layout_written(key, bytes(written.memory))
        if layout is not self.layout:
            if weight_has_moved or sizes(layout) != sizes(self.layout):
                raise RuntimeError(
                    f"{key} was overwritten in place with a layout that does not go with the "
                    "layer's weight: use load_state_dict"
                )
            self._overwrites += 1
            self._weight.drop_gradients()
            self.change(layout)
            self._rewrite_buffer()
        for entry in self._entries:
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
            return _decode(found, self._is_int8)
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
        if self._is_int8:  # its weights cannot be averaged
            return False
        return rounding.is_near(self._words, found) and not any(
            state._words == found for state in list(_living)
        )

    def _read_other(self, buffer: Any, for_product: bool) -> Layout:
        """The layout in a tensor that has taken the place of our buffer."""
        if buffer is None or buffer.dtype != torch.int32 or buffer.dim() != 1:
            raise ValueError(
                "a layer's layout must be a one-dimensional int32 tensor, as in its state_dict, "
                f"got {buffer if buffer is None else (buffer.dtype, tuple(buffer.shape))}"
            )
        if buffer.is_meta:  # offloaded: its values come back for each call
            return self._lent.layout
        values = tracing.values_of(buffer)
        if values is None:  # it is being traced
            callers = executors.calling()
            if not callers:
                return _layout_in_graph.for_tracer(self(), buffer, self._is_int8, for_product)
            executors.check_trace(callers, self.layout.num_blocks)
            self._executors.update(callers)
            return self.layout
        update_if_buffer(values)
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


def update_if_buffer(words: Any) -> None:
    """A layer's buffer, in a caller's hands, lags behind a write into that layer's `state_dict`."""
    address = address_of(words) if isinstance(words, Tensor) else 0
    owner = _by_buffer_address.get(address)
    if owner is not None and owner._address == address:
        owner.read_entries()


def _require_no_overwrite(reference: weakref.ref[LayoutState], overwrites: int) -> None:
    state = reference()
    if state is not None:
        state.read_entries()
        if state._overwrites != overwrites:
            raise RuntimeError(CHANGED_MID_STEP)


def require_fit(layout: Layout, shape: tuple[int, int]) -> None:
    if layout.grouped or layout.shape != shape:
        raise ValueError(
            f"layout must be one matrix of shape (out_features, in_features) = {shape}, "
            f"got {layout}"
        )


def _words_of(layout: Layout, is_int8: bool) -> bytes:
    key = "bytes", is_int8
    return layout._index.derived(key, lambda _: _int8.encode(layout, is_int8).tobytes())


def _decode(words: bytes, is_int8: bool) -> Layout:
    return Layout(serialization.decode(_int8.without_mark(np.frombuffer(words, np.int32), is_int8)))


def _is_layout(words: bytes) -> bool:
    try:
        _decode(words, is_int8=False)
    except ValueError:
        return False
    return True


def _bytes_of(tensor: Tensor) -> bytes:
    with tracing.disable_tracing_modes():
        return tensor.cpu().numpy().tobytes()
