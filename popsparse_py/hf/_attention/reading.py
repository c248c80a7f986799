"""Brings the arguments that models give their attention function into one form, a `Call`."""

from __future__ import annotations

import sys
from typing import Any, Mapping

from torch import Tensor, nn

from ..._compat.tracing import assume_constant_result, dynamo_disable
from .. import _callers
from .._survey import Role
from . import dense_mask
from .inputs import Call, Operands, Places, Reach, Scoring
from .mask import Mask

_REFUSED = {"head_mask": "a head mask", "output_attentions": "returning the attention weights"}


def without_mask(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, extras: Mapping[str, Any]
) -> Call:
    for name, what in _REFUSED.items():
        if extras.get(name) is not None and extras[name] is not False:
            raise ValueError(
                f"block-sparse attention does not support {what}, but the model passed {name}: "
                'use attn_implementation="eager"'
            )
    indices, width = _own_choice(layer, extras)
    sinks, bias = _sinks(query, extras), extras.get("position_bias")
    if bias is not None:
        bias = bias[(None,) * (4 - bias.dim())]
    scale = query.shape[3] ** -0.5 if extras["scaling"] is None else extras["scaling"]
    if isinstance(scale, Tensor):
        query, scale = query * scale, 1.0
    scoring = Scoring(scale, extras.get("softcap") or 0.0, extras["dropout"], width)
    operands = Operands(query, key, value, None, bias, sinks, None, indices)
    return Call(operands, Places(0, 0, None, None), Reach(), scoring)


def _own_choice(layer: Any, extras: Mapping[str, Any]) -> tuple[Tensor | None, int]:
    indices, width = extras.get("indices"), 1
    if extras.get("block_indices") is not None:
        indices = extras["block_indices"]
        width = getattr(getattr(layer, "indexer", None), "block_size", 0)
        if not width:
            raise ValueError(
                f"{type(layer).__name__} passes block_indices, but has no indexer.block_size "
                "that says how many keys a block holds"
            )
    return indices.unsqueeze(1) if indices is not None and indices.dim() == 3 else indices, width


def _sinks(query: Tensor, extras: Mapping[str, Any]) -> Tensor | None:
    sinks = extras.get("sinks") if extras.get("s_aux") is None else extras["s_aux"]
    if sinks is None:
        return None
    return (sinks[..., 0] if sinks.dim() == 4 else sinks.reshape(-1, 1)).expand(query.shape[:3])


def is_causal(layer: nn.Module, role: Role, mask: Any, extras: Mapping[str, Any]) -> bool:
    if isinstance(mask, Mask):
        return mask.own.is_causal
    has_lists = extras.get("indices") is not None or extras.get("block_indices") is not None
    if mask is None and not role.may_omit_mask and not has_lists:
        return False
    if extras.get("is_causal") is not None:
        return bool(extras["is_causal"])
    if mask is not None and getattr(layer, "is_decoder", False):
        return True
    if hasattr(layer, "is_causal"):
        return bool(layer.is_causal)
    if not layer.__module__.startswith("transformers."):
        return True  # as transformers' `sdpa` function assumes
    return mask is not None and _makes_causal_masks(layer.__module__)


@assume_constant_result
def _makes_causal_masks(source: str) -> bool:
    """A decoder that always passes a mask need not say that it is one."""
    return hasattr(sys.modules[source], "create_causal_mask")


def with_mask(call: Call, mask: Mask, kind: str) -> Call:
    x, (_, _, queries, keys) = call.operands, mask.shape
    # One row of a bidirectional mask serves all, so some models make no more.
    if keys != x.key.shape[2] or (queries != x.query.shape[2] and not mask.is_by_key()):
        raise ValueError(
            f"{kind} has {x.query.shape[2]} queries and {x.key.shape[2]} keys, "
            f"but its mask was made for {queries} and {keys}"
        )
    q_slot, k_slot, *by_sample = mask.places
    key_mask, starts, documents = (
        None if part is None else part.to(x.query.device).expand(len(x.query), *part.shape[1:])
        for part in (mask.key_mask, *by_sample)
    )
    call = Call(
        x._replace(key_mask=key_mask),
        Places(q_slot, k_slot, starts, documents),
        mask.own.reach,
        call.scoring,
    )
    return call if mask.own.is_understood else with_bias(call, mask.as_tensor())


def with_bias(call: Call, mask: Tensor) -> Call:
    x = call.operands
    bias = dense_mask.additive(mask.to(x.query.device), x.query, x.key.shape[2])
    return call._replace(operands=x._replace(bias=bias if x.bias is None else x.bias + bias))


def with_no_mask(call: Call, causal: bool, extras: Mapping[str, Any]) -> Call:
    """As in a vision or speech encoder, or the only layer of its model that uses our name."""
    x, window = call.operands, extras.get("sliding_window")
    if causal and window is not None and x.key.shape[2] > window:
        raise ValueError(
            "block-sparse attention does not support a window without a mask, but the model "
            'passed sliding_window: use attn_implementation="eager"'
        )
    if causal and x.query.shape[2] < x.key.shape[2]:
        q_slot = dynamo_disable(dense_mask.first_query_slot)(x.query, x.key, extras)
        call = call._replace(places=call.places._replace(q_slot=q_slot))
    return call._replace(reach=Reach(after=0)) if causal else call


@dynamo_disable
def with_places_of_bias(call: Call, mask: Tensor, extras: Mapping[str, Any]) -> Call:
    x, source = call.operands, next(_callers.arguments("attention_mask", Mask), None)
    if source is not None and source.places.k_slot > 0 and source.shape[2:] == mask.shape[2:]:
        # The layer made the tensor from it, and no tensor shows how far a cache has slid.
        return call._replace(places=source.places, reach=source.own.reach)
    q_slot = dense_mask.first_query_slot(x.query, x.key, extras)
    additive = dense_mask.additive(mask.to(x.query.device), x.query, x.key.shape[2])
    kept = dense_mask.Kept(additive, x.query, x.key)
    return Call(
        x._replace(key_mask=None if kept.keys().all() else kept.keys()),
        dense_mask.places(x.query, q_slot, kept, extras),
        Reach(after=0) if kept.is_causal(q_slot) else Reach(),
        call.scoring,
    )


@dynamo_disable
def with_places_of_lists(call: Call, extras: Mapping[str, Any]) -> Call:
    x = call.operands
    assert x.indices is not None
    q_slot = dense_mask.first_query_slot(x.query, x.key, extras)
    # The layer's own argument, since checkpointing runs it again without its callers.
    source = next(_callers.arguments("attention_mask", Mask), None)
    if source is not None and source.key_mask is not None and source.shape[3] == x.key.shape[2]:
        real = source.key_mask.to(x.key.device)
    else:
        real = dense_mask.real_keys(x.query, x.key, q_slot, x.indices, extras)
    starts = real.byte().argmax(1)
    places = Places(q_slot, 0, starts if starts.any() else None, None)
    return call._replace(operands=x._replace(key_mask=None if real.all() else real), places=places)
