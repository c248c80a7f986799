"""Self-attention of Llama's kind: three projections and RoPE, a KV cache, and a projection."""

from __future__ import annotations

import copy
import inspect
import itertools
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import _backends
from .._attention.decoding import IGNORED_KEYWORDS
from .._attention.mask import Mask
from .base import Fused, int8_children, int8_operands, is_close, takes_kernel, trial_input

_INPUTS = {"hidden_states", "position_embeddings", "attention_mask"}
_CACHE_NAMES = {"cache", "past_key_values"}  # it differs between versions of transformers
_TRIAL = "popsparse trial"

AttentionInterface.register(_TRIAL, lambda _, q, k, v, trial, **rest: trial.attend(q, k, v, rest))


class FusedAttention(Fused):
    config: Any
    head_dim: int
    layer_idx: int
    scaling: float

    def _run_kernel(self, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, None] | None:
        names, cache_name = self._fusion
        extras = dict(kwargs)
        x, mask = extras.pop("hidden_states", None), extras.pop("attention_mask", None)
        rope, cache = extras.pop("position_embeddings", None), extras.pop(cache_name, None)
        if (
            args
            or rope is None
            or not extras.keys() <= IGNORED_KEYWORDS
            or not (type(mask) is Mask and mask.own.is_causal)
            or mask.registered_name != self.config._attn_implementation
            or not (cache is None or type(cache) is DynamicCache)
            or not takes_kernel(x)
            or not all(_fits(table, x, self.head_dim) for table in rope)
        ):
            return None
        operands = int8_operands(self, names)
        if operands is None:
            return None
        kernels = _backends.load("cpu")
        q, k, v = kernels.rotary_projection(operands[:3], x, *rope)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS[mask.registered_name]
        out = attend(self, q, k, v, mask, scaling=self.scaling, **extras)[0]
        out = kernels.quantized_linear(*operands[3], out.reshape(-1, q.shape[1] * q.shape[3]))
        return out.view(*x.shape[:2], out.shape[1]), None

    @staticmethod
    def _recognize(module: Any) -> tuple[Any, str] | None:
        """The names of the query, key, value and output projections, and of the cache's keyword."""
        layers, parameters = (
            int8_children(module),
            set(inspect.signature(module.forward).parameters),
        )
        cache_names = parameters & _CACHE_NAMES
        if len(layers) != 4 or len(cache_names) != 1 or not parameters >= _INPUTS:
            return None
        (cache_name,) = cache_names
        trials = [_Trial(module, cache_name, has_cache) for has_cache in (True, False)]
        for names in itertools.permutations(layers):
            if all(trial.is_explained_by(*map(layers.get, names)) for trial in trials):
                return names, cache_name
        return None


def _fits(table: Tensor, x: Tensor, dim: int) -> bool:
    shape = table.shape
    is_plain = type(table) is Tensor and table.dtype is x.dtype and not table.requires_grad
    return is_plain and shape[1:] == (x.shape[1], dim) and shape[0] in (1, x.shape[0])


class _Opaque:
    """An argument that a module can pass on, but not use."""

    def __bool__(self) -> NoReturn:
        raise TypeError


class _Trial(_Opaque):
    """Runs a module, as its cache and its mask, and records what it hands them.

    The module learns nothing of positions, so one whose result depends on them raises.
    """

    _is_plain: bool  # set by `attend`, so a module that never attends raises

    def __init__(self, module: Any, cache_name: str, has_cache: bool) -> None:
        self._module = module
        self._stored: tuple[Tensor, Tensor] | None = None
        width = next(iter(int8_children(module).values())).in_features
        # The large rows pass any limit that the module sets.
        self._x = trial_input(2, 3, width) * torch.tensor([[0.1], [3], [1e5]])
        self._rope = trial_input(2, 2, 3, module.head_dim, seed=1).unbind()
        self._keywords = {name: _Opaque() for name in IGNORED_KEYWORDS}
        twin = copy.copy(module)
        twin.config = copy.deepcopy(module.config)
        twin.config._attn_implementation = _TRIAL
        self._result = twin.forward(
            hidden_states=self._x,
            position_embeddings=self._rope,
            attention_mask=self,
            **{cache_name: self if has_cache else None},
            **self._keywords,
        )
        self._is_plain = self._is_plain and has_cache == (self._stored is not None)

    def update(self, k: Tensor, v: Tensor, layer_idx: int, **rest: Any) -> tuple[Tensor, Tensor]:
        if layer_idx != self._module.layer_idx or self._stored is not None:
            raise ValueError
        self._stored, self._cached = (k, v), (k.clone(), v.clone())
        return self._cached

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rest: dict[str, Any]) -> tuple[Tensor, None]:
        rest.pop("sliding_window", None)  # the mask has it too
        given = {name: x for name, x in rest.items() if x is not None}
        expected = {"dropout": 0.0, "scaling": self._module.scaling, **self._keywords}
        is_cached = self._stored is None or (k is self._cached[0] and v is self._cached[1])
        self._is_plain = is_cached and given == expected
        self._heads = q, *(self._stored or (k, v))
        self._attended = trial_input(*q.transpose(1, 2).shape, seed=2) * 1e3
        return self._attended.clone(), None

    def is_explained_by(self, *layers: Any) -> bool:
        inputs = *[self._x] * 3, self._attended.flatten(2)
        if not self._is_plain or any(a.in_features != b.shape[2] for a, b in zip(layers, inputs)):
            return False
        operands = [(*x._operands()[:3], x._operands()[3]._index) for x in layers[:3]]
        if any(x.out_features % self._module.head_dim for x in layers[:3]):
            return False
        heads = _backends.load("cpu").rotary_projection(operands, self._x, *self._rope)
        out, weights = self._result
        pairs = *zip(self._heads, heads), (out, layers[3](inputs[3]))
        return weights is None and all(is_close(*pair, 1e-5) for pair in pairs)
