"""`EvictingCache`. Importing this imports transformers."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._compat.tracing import dynamo_disable
from ._attention import registry
from ._eviction import LOAN, Loan


class EvictingCache(DynamicCache):
    """A cache that drops the keys that no later query can see under the model's patterns.

    Results equal those with the ordinary cache. So with a `dense_tail` it drops only what the
    model's own mask hides, and a `TopK` keeps all among which it chooses.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        config: Any = getattr(model, "config", None)
        if not hasattr(config, "get_text_config"):
            raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
        if config.is_encoder_decoder:
            raise ValueError("EvictingCache needs a model that is a decoder alone")
        self._config = config.get_text_config(decoder=True)
        self._require_our_attention()
        super().__init__(config=config)
        for n, layer in enumerate(self.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.layers[n] = _EvictingLayer(type(layer) is DynamicSlidingWindowLayer)

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._require_our_attention()
        return super().update(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if any(isinstance(layer, _EvictingLayer) and layer.has_dropped() for layer in self.layers):
            warnings.warn(
                "An EvictingCache yields only the keys that it holds, without their positions, so "
                "a cache that is built from them gives wrong results. Use copy.deepcopy.",
                stacklevel=2,
            )
        return super().__iter__()

    def _require_our_attention(self) -> None:
        if registry.of_config(self._config) is None:
            raise ValueError(
                "EvictingCache needs a model whose attn_implementation is a name from "
                "ps.hf.register, which says what it can drop"
            )


class _EvictingLayer(DynamicLayer):
    """It stands for an ordinary layer, so its lengths count the dropped keys too.

    Only attention knows the masks. So `update` lends it the keys, and it says which to keep.
    """

    def __init__(self, is_sliding: bool) -> None:
        super().__init__()
        self.is_sliding = is_sliding  # by which a model finds the layer that sizes each mask
        self.record_past = False
        self._slots, self._length = np.arange(0), 0

    @dynamo_disable
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = super().update(key_states, value_states)
        old_length, self._length = self._length, self._length + key_states.shape[-2]
        self._slots = np.concatenate([self._slots, np.arange(old_length, self._length)])
        keep = functools.partial(self._keep, keys, values, self._slots)
        lent = keys.view_as(keys)  # or the keys would refer to themselves, and be freed late
        setattr(lent, LOAN, Loan(self._slots, self._length, self.record_past, keep))
        return lent, values

    def _keep(self, keys: Any, values: Any, slots: np.ndarray, kept: np.ndarray) -> None:
        if not kept.all():
            chosen = torch.from_numpy(np.flatnonzero(kept)).to(keys.device)
            keys, values = keys.index_select(-2, chosen), values.index_select(-2, chosen)
        self.keys, self.values, self._slots = keys, values, slots[kept]

    def has_dropped(self) -> bool:
        return len(self._slots) < self._length

    def get_seq_length(self) -> int:
        return self._length

    def activate_past_recording(self, **_: Any) -> None:
        """Assisted decoding calls it, and then crops the tokens that it rejects."""
        self.record_past = True

    def crop(self, tokens: int) -> None:
        """A negative number of tokens to remove. Older transformers pass the length to keep."""
        self._length = min(tokens, self._length) if tokens > 0 else max(self._length + tokens, 0)
        if self.is_initialized:
            self._keep(self.keys, self.values, self._slots, self._slots < self._length)

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = False
        self._slots, self._length = np.arange(0), 0
