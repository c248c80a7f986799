"""`EvictingCache`. Importing this imports transformers."""

from __future__ import annotations

import functools
from typing import Any, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._compat.tracing import dynamo_disable
from ._attention import registry
from ._eviction import HANDLE, EvictionHandle

# transformers 5.4 has none of these three.
_RecurrentLayer: Any = getattr(cache_utils, "LinearAttentionLayer", object)
_Hybrid: Any = getattr(cache_utils, "LinearAttentionAndFullAttentionLayer", DynamicLayer)
_SlidingHybrid = getattr(cache_utils, "LinearAttentionAndSlidingWindowAttentionLayer", None)


class EvictingCache(DynamicCache):
    """A KV cache that drops the keys that no later query can attend to under the model's patterns.

    Pass it to `generate` or `forward` as `past_key_values`. Results equal those with the ordinary
    cache. So with a `dense_tail` it drops only what the model's own window masks, and a `TopK`
    keeps every block among which it selects.

    Args:
        model: A decoder-only transformers model whose attention is a name from `register`.

    Raises:
        ValueError: For any other model. Later, if the model needs a dropped key, as after a change
            of pattern or a `crop`, or on iterating over a cache that has dropped keys.

    Examples:
        >>> from transformers import AutoModelForCausalLM, LlamaConfig
        >>> ps.hf.register("sinks", P.sliding_window(8) | P.global_tokens(2))
        >>> config = LlamaConfig(
        ...     vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1
        ... )
        >>> model = AutoModelForCausalLM.from_config(config, attn_implementation="sinks")
        >>> cache = ps.hf.EvictingCache(model)
        >>> _ = model(torch.randint(9, (1, 100)), past_key_values=cache)
        >>> cache.get_seq_length(), cache.layers[0].keys.shape[2]
        (100, 9)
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
        layers: list[Any] = self.layers
        for n, layer in enumerate(layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                layers[n] = _EvictingLayer(layer.is_sliding)
            elif type(layer) in (_Hybrid, _SlidingHybrid):
                layers[n] = _EvictingHybridLayer(layer.is_sliding, layer.number_of_states)

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Appends one layer's new keys and values, and returns all that the layer holds."""
        self._require_our_attention()
        return super().update(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        if any(isinstance(layer, _EvictingLayer) and layer.has_dropped() for layer in self.layers):
            raise ValueError(
                "this EvictingCache has dropped keys, and iterating would yield the rest without "
                "their positions: copy it with copy.deepcopy, or read cache.layers[n].keys"
            )
        return super().__iter__()

    def _require_our_attention(self) -> None:
        if registry.of_config(self._config) is None:
            raise ValueError(
                "EvictingCache needs a model whose attn_implementation is a name from "
                "ps.hf.register, which says what it can drop"
            )


class _EvictingLayer(DynamicLayer):
    """Stands for an ordinary layer, so its lengths count the dropped keys too.

    Only attention knows the masks, so the keys that `update` returns carry an `EvictionHandle`.
    """

    _served: dict[int, tuple[int, bytes]] = {}  # noqa: RUF012 (it is replaced, never changed)

    def __init__(self, is_sliding: bool, **options: Any) -> None:
        super().__init__(**options)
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
        handle = EvictionHandle(self._slots, self._length, self.record_past, keep, self._served)
        view = keys.view_as(keys)  # or the keys would refer to themselves, and be freed late
        setattr(view, HANDLE, handle)
        return view, values

    def _keep(self, keys: Any, values: Any, slots: Any, kept: np.ndarray, served: Any) -> None:
        if not kept.all():
            chosen = torch.from_numpy(np.flatnonzero(kept)).to(keys.device)
            keys, values = keys.index_select(-2, chosen), values.index_select(-2, chosen)
        self.keys, self.values, self._slots, self._served = keys, values, slots[kept], served

    def has_dropped(self) -> bool:
        return len(self._slots) < self._length

    def get_seq_length(self) -> int:
        return self._length

    def activate_past_recording(self, **_: Any) -> None:
        """Assisted decoding calls this, and then crops the tokens that it rejects."""
        self.record_past = True

    def crop(self, tokens: int) -> None:
        """A negative number of tokens to remove. Older transformers pass the length to keep."""
        self._length = min(tokens, self._length) if tokens > 0 else max(self._length + tokens, 0)
        served = {key: entry for key, entry in self._served.items() if entry[0] <= self._length}
        if self.is_initialized:
            self._keep(self.keys, self.values, self._slots, self._slots < self._length, served)

    def reset(self) -> None:
        self.keys = self.values = None
        self.is_initialized = False
        self._slots, self._length, self._served = np.arange(0), 0, {}


class _EvictingHybridLayer(_EvictingLayer, _Hybrid):
    """For a layer that has recurrent states beside its attention, as in Falcon-H1."""

    def __init__(self, is_sliding: bool, states: int) -> None:
        super().__init__(is_sliding, number_of_states=states)

    def activate_past_recording(self, **options: Any) -> None:
        _RecurrentLayer.activate_past_recording(self, **options)

    def crop(self, tokens: int) -> None:
        _RecurrentLayer.crop(self, tokens)
        super().crop(tokens)

    def reset(self) -> None:
        _RecurrentLayer.reset(self)
        super().reset()
