"""The `layout` entries of `state_dict`s, which loaders may overwrite in place.

`torch.distributed.checkpoint` loads that way. A `state_dict` shares the weight's memory with the
layer, so the layer must also see what is written into the layout entry.
"""

from __future__ import annotations

import weakref
from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor

from .._compat import tracing
from .._ops.weight_memory import WeightMemory, address_of

_by_address: weakref.WeakValueDictionary[int, StateDictAlias] = weakref.WeakValueDictionary()


class StateDictAlias:
    """The memory of an entry: a bytearray of ours, or a tensor loaded with `assign=True`."""

    def __init__(self, array: np.ndarray, source_tensor: Tensor | None = None) -> None:
        self.key = "layout"  # the last under which it was saved
        self.array, self.source_tensor = array, source_tensor
        self.bytes, self.address = array.data.cast("B"), array.ctypes.data
        _by_address[self.address] = self

    def is_freed(self) -> bool:
        """`share_memory_` moves a tensor's values, and `bytes` must not be read after that."""
        return self.source_tensor is not None and self.source_tensor.data_ptr() != self.address

    def is_in(self, state_dict: Mapping[str, Any]) -> bool:
        saved = state_dict.get(self.key)
        return isinstance(saved, Tensor) and address_of(saved) == self.address


def entry(
    memory: WeightMemory, serialized: bytes, state_dict: Mapping[str, Any], key: str
) -> Tensor:
    """The layout tensor for this key of a `state_dict` whose weight lies in `memory`."""
    # Savers drop all but one of the keys that share memory, and each key needs its layout.
    alias = next((alias for alias in memory.aliases if not alias.is_in(state_dict)), None)
    if alias is None:
        alias = StateDictAlias(np.frombuffer(bytearray(serialized), np.int32))
        memory.aliases = [*memory.aliases, alias]
    alias.key = key
    with tracing.disable_tracing_modes():
        source = alias.source_tensor
        return torch.from_numpy(alias.array) if source is None else source.detach()


def borrow(memory: WeightMemory, serialized: bytes, saved: Tensor) -> None:
    """After `assign=True` the weight lies in the given `state_dict`, so the layout must too."""
    if saved.is_cpu and saved.is_contiguous() and address_of(saved):
        known = _by_address.get(saved.data_ptr())
        with tracing.disable_tracing_modes():
            array = saved.numpy()
        if (known is None or known.is_freed()) and array.tobytes() == serialized:
            memory.aliases = [*memory.aliases, StateDictAlias(array, saved.detach())]
