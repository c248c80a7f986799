"""Records which layout the values in a layer's weight belong to.

The record is kept for the memory, not for the `Parameter`, so it also covers `detach()`, `.data`
and `state_dict` entries. It lasts as long as a layer or a `BlockSparseTensor` uses that memory.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from .._compat import tracing
from ..layout import Layout

# Subclasses may be traced, or run code whenever an attribute is read.
PLAIN_TYPES = Tensor, nn.Parameter

# Not a `WeakValueDictionary`, whose misses would slow each new `BlockSparseTensor`.
_by_address: dict[int, weakref.ref[WeightMemory]] = {}


class WeightMemory:
    """The memory of one weight, and its layout. It does not keep the memory alive."""

    def __init__(self, weight: Tensor | None, layout: Layout) -> None:
        self.layout = layout
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()  # the `LayoutState` of each layer
        self.aliases: list[Any] = []  # the `layout` entries of `state_dict`s that share the memory
        # The record of the weight's next memory, kept alive for other holders of the `Parameter`.
        self.successor: WeightMemory | None = None
        self.address, self._storage = -1, None
        if weight is not None and not weight.is_meta and address_of(weight):
            self.address, self._view = weight.data_ptr(), (weight.shape[-3:], weight.stride()[-3:])
            self._storage = StorageWeakRef(weight.untyped_storage())
            _by_address[self.address] = weakref.ref(self, functools.partial(_forget, self.address))

    def holds(self, weight: Tensor) -> bool:
        """Compares the storage too, since a freed address is soon used again."""
        return (
            self._storage is not None
            and address_of(weight) == self.address
            and weight.untyped_storage()._cdata == self._storage.cdata
            and (weight.shape[-3:], weight.stride()[-3:]) == self._view  # so `weight[None]` counts
        )

    def is_freed(self) -> bool:
        return self._storage is None or self._storage.expired()

    def catch_up(self) -> None:
        """Applies a layout that was written into a `state_dict`, which torch does not report."""
        for user in list(self.users):
            user.catch_up()

    def require(self, layout: Layout) -> None:
        if layout is not self.layout and layout != self.layout:
            raise RuntimeError(
                "this weight holds the blocks of another layout than the one that it is used with. "
                "Pass a layer's layout along with its weight, load layers with a tied weight "
                "together, and build a BlockSparseTensor again after pruning or loading"
            )


def _forget(address: int, reference: Any, table: dict[int, Any] = _by_address) -> None:
    if table.get(address) is reference:  # `table` is bound early, for calls at shutdown
        del table[address]


def any_exists() -> bool:
    return bool(_by_address)


def find(tensor: Any) -> WeightMemory | None:
    """The record for `tensor`, if it is some layer's weight."""
    if type(tensor) not in PLAIN_TYPES:
        return None
    try:
        reference = _by_address.get(tensor.data_ptr())
    except RuntimeError:  # it has no storage, as under `torch.func`
        return None
    memory = None if reference is None else reference()
    return memory if memory is not None and memory.holds(tensor) else None


@tracing.dynamo_disable
def check(values: Tensor, layout: Layout) -> WeightMemory | None:
    """Raises if `values` is a layer's weight on another layout. Returns its record, if any."""
    memory = find(values)
    if memory is not None:
        memory.catch_up()
        memory.require(layout)
    return memory


def address_of(tensor: Tensor) -> int:
    """0 for a tensor without memory of its own."""
    is_plain = tensor.layout is torch.strided and tracing.values_of(tensor) is tensor
    return tensor.data_ptr() if is_plain else 0
