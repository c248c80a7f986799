"""The KV cache of `optimize`, which grows in place. Importing this imports transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from .._compat import tracing
from ._attention.decoding import POOLED, PooledKeyCache

_LEAST_ROOM = 256  # tokens


def grow_in_place(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook that upgrades a given cache's plain layers. Pickled models name it."""
    if tracing.is_compiling():
        return
    for cache in kwargs.values():
        if type(cache) is EncoderDecoderCache:
            cache = cache.self_attention_cache
        if type(cache) is DynamicCache and not cache.offloading:
            cache.layers[:] = [
                GrowingLayer(layer) if type(layer) is DynamicLayer else layer
                for layer in cache.layers
            ]


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are views of longer buffers, so that a step does not copy them.

    Whoever assigns other tensors to them, as most inherited methods do, makes it start anew.
    """

    keys: Any
    values: Any

    def __init__(self, plain: DynamicLayer) -> None:
        vars(self).update(vars(plain))
        self._release()

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not append to this layer's buffers, and in a pickle the views are copies."""
        return vars(GrowingLayer(self))

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if tracing.is_compiling() or key_states.requires_grad or value_states.requires_grad:
            return super().update(key_states, value_states, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        length, count = self.get_seq_length(), key_states.shape[-2]
        # Otherwise `copy_` would cast or broadcast, where `cat` promotes or raises.
        if length and (self.keys.dtype, len(self.keys)) != (key_states.dtype, len(key_states)):
            return super().update(key_states, value_states, *args, **kwargs)
        if not length or not self._is_current() or length + count > self._buffers[0].shape[-2]:
            self._allocate(length, length + count, key_states, value_states)
        self._buffers[0].narrow(-2, length, count).copy_(key_states)
        self._buffers[1].narrow(-2, length, count).copy_(value_states)
        return self._show(length + count)

    def crop(self, *args: Any, **kwargs: Any) -> None:
        was_current = self._is_current()
        super().crop(*args, **kwargs)
        if was_current:
            self._pooled.crop(self.get_seq_length())
            self._show(self.get_seq_length())

    def reorder_cache(self, beam_idx: Any) -> None:
        if not self._is_current() or len(beam_idx) != len(self._views[0]):
            return super().reorder_cache(beam_idx)
        sources = beam_idx.tolist()
        moved = [row for row, source in enumerate(sources) if source != row]
        for view in self._views if moved else ():
            view[moved] = view[[sources[row] for row in moved]]
        self._pooled.reorder(sources)

    def reset(self) -> None:
        super().reset()
        self._release()

    def _release(self) -> None:
        self._buffers: list[Tensor] = []
        self._views: Any = None
        self._pooled = PooledKeyCache()

    def _is_current(self) -> bool:
        views = self._views
        return views is not None and self.keys is views[0] and self.values is views[1]

    def _allocate(self, length: int, needed: int, *new: Tensor) -> None:
        if not self._is_current():
            self._release()
        size = needed + max(_LEAST_ROOM, needed // 8)
        with torch.inference_mode(False):  # so that a later turn may write outside that mode
            self._buffers = [x.new_empty((*x.shape[:-2], size, x.shape[-1])) for x in new]
        for buffer, old in zip(self._buffers, (self.keys, self.values) if length else ()):
            buffer.narrow(-2, 0, length).copy_(old)

    def _show(self, length: int) -> tuple[Tensor, Tensor]:
        keys, values = (buffer.narrow(-2, 0, length) for buffer in self._buffers)
        self._views = self.keys, self.values = keys, values
        setattr(self.keys, POOLED, self._pooled)
        return self._views
