"""The memory that a layer shares with its `state_dict`s: its weight's, and its layout's."""

from __future__ import annotations

import contextlib
import weakref
from operator import attrgetter
from typing import Any, Iterable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from .._compat import tracing


class Weight:
    """Remembers the memory of a layer's weight. It keeps none alive, as it may be offloaded."""

    def __init__(
        self, layer: nn.Module, parts: Mapping[str, Tensor], assigned: Tensor | None = None
    ) -> None:
        """`assigned` has the memory that the first of the parts is given by a load."""
        first = next(iter(parts.values()))
        self._layer, self._names, self._identity = weakref.ref(layer), list(parts), id(first)
        self.address = address_of(first if assigned is None else assigned)

    def has_moved(self) -> bool:
        """Another tensor in its place does not count: `functional_call` brings the weight back."""
        return any(
            id(part) == self._identity and address_of(part) != self.address
            for part in self._parts()
        )

    def drop_gradients(self) -> None:
        for part in self._parts():
            if isinstance(part, nn.Parameter):
                part.grad = None

    def _parts(self) -> Iterable[Tensor]:
        for name in self._names:
            with contextlib.suppress(AttributeError):  # the layer is gone, or was wrapped since
                yield attrgetter(name)(self._layer())


class Entry:
    """The memory behind the `layout` of `state_dict`s: a bytearray, or that of an assigned one."""

    def __init__(self, words: bytes | Tensor) -> None:
        self.key = ""  # under which it was last saved
        self.lender = words.detach() if isinstance(words, Tensor) else None
        with tracing.disable_tracing_modes():
            self._array = (
                words.numpy()
                if isinstance(words, Tensor)
                else np.frombuffer(bytearray(words), np.int32)
            )
        self.memory, self.address = self._array.data.cast("B"), self._array.ctypes.data

    def tensor(self) -> Tensor:
        with tracing.disable_tracing_modes():
            return torch.from_numpy(self._array) if self.lender is None else self.lender.detach()

    def is_freed(self) -> bool:
        """`share_memory_` moves a lender's values, and `memory` must not be read after that."""
        return self.lender is not None and self.lender.data_ptr() != self.address

    def is_in(self, state_dict: Mapping[str, Any]) -> bool:
        saved = state_dict.get(self.key)
        return isinstance(saved, Tensor) and address_of(saved) == self.address


def address_of(tensor: Tensor) -> int:
    is_plain = tensor.layout is torch.strided and tracing.values_of(tensor) is tensor
    return tensor.data_ptr() if is_plain else 0
