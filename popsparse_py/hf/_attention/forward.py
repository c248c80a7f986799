"""The attention function that transformers calls in each layer."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn

from ..._compat.tracing import dynamo_disable, is_compiling
from ..._ops.attention.pattern_queries import looks_back
from .. import _callers, _eviction, _survey
from . import batch, custom_op, dense_mask, pieces, reading, warnings
from . import documents as _documents
from .inputs import Call, Reach
from .lazy_tensor import LazyTensor
from .mask import Joined, Mask
from .registry import DENSE, Settings, Sparsity

_BY_KEY = "position_bias", "indices", "block_indices"


def forward(
    settings: Settings,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyTensor | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """`[B, Lq, H, Dv]`, and no weights."""
    extras.update(dropout=dropout, scaling=scaling)
    mask, kind, role = (
        _usable(attention_mask, extras),
        type(module).__name__,
        _survey.role_of(module),
    )
    appended = None
    if isinstance(mask, Joined):
        sizes = [mask.first.shape[3], mask.rest.shape[3]]
        (key, other_keys), (value, other_values) = key.split(sizes, 2), value.split(sizes, 2)
        appended = _read_across(module, query, other_keys, other_values, mask.rest, extras)
        mask = mask.first
    causal = reading.is_causal(module, role, mask, extras)
    if isinstance(mask, Mask) and _misfits_harmlessly(mask, key):
        mask = None
    may_be_cross = not (causal and isinstance(mask, Mask))
    is_cross = may_be_cross and (role.is_cross or _was_given_other_tokens(module))
    if not is_cross and not causal and not _shares_positions(query, key, mask):
        warnings.of_other_keys(settings.name, kind)
        is_cross = True
    if is_cross:
        call = _read_across(module, query, key, value, mask, extras)
        return batch.attend(call, DENSE).contiguous(), None

    number = _layer_number(settings, role, kind)
    sparsity = settings.of_layer(number)
    if not causal and any(map(looks_back, sparsity.patterns)):
        warnings.of_bidirectional_layer(settings.name, kind)
    extras["is_causal"] = causal
    if extras.get("cu_seq_lens_q") is None:
        extras["cu_seq_lens_q"] = _dropped_document_ends(module, query, mask, causal)
    if hasattr(key, _eviction.LOAN):
        return _attend_evicting(module, query, key, value, mask, sparsity, extras), None
    call = _read(module, query, key, value, mask, sparsity, extras)
    if appended is not None and appended.operands.key.shape[2] > 0:
        sinks, sunk = batch.as_sinks(appended)
        call = call._replace(operands=call.operands._replace(sinks=sinks, sunk=sunk))
    if not is_compiling():
        if _documents.are_mixed(call, appended):
            warnings.of_mixed_documents(kind)
        out = _eviction.attend_checked(call, sparsity)
    elif pieces.may_cut(call, sparsity) or _eviction.may_lack_keys(call, sparsity):
        out = custom_op.attend(call, settings.name, number)
    else:
        out = batch.attend(call, sparsity)
    return out.contiguous(), None


def _usable(mask: Any, extras: Mapping[str, Any]) -> Any:
    """The tensor in place of a mask whose description does not serve."""
    spans_all_keys = any(extras.get(x) is not None for x in _BY_KEY)
    if isinstance(mask, LazyTensor) and (
        mask.is_edited or (isinstance(mask, Joined) and spans_all_keys)
    ):
        return mask.as_tensor()
    return mask


def _misfits_harmlessly(mask: Mask, key: Tensor) -> bool:
    """Eager attention gets no mask that hides nothing, so a model may ask for one of any size."""
    fits = mask.shape[3] == key.shape[2] or hasattr(key, _eviction.LOAN)
    return not fits and mask.is_omitted_by_eager()


def _dropped_document_ends(layer: nn.Module, query: Tensor, mask: Any, causal: bool) -> Any:
    """The `cu_seq_lens_q` that the model was given, and did not pass on."""
    tokens = len(query) * query.shape[2]
    if isinstance(mask, Mask):
        if mask.lacks_document_ends:
            return dynamo_disable(_documents.of_callers)(tokens)
        return mask.document_ends if mask.shape[0] * mask.shape[2] == tokens else None
    if not causal or (is_compiling() and not _documents.are_out_of_reach()):
        return None
    ends = dynamo_disable(_documents.of_callers)(tokens)
    if ends is not None and layer.training:  # checkpointing would run it again without them
        raise ValueError(
            f"the model does not pass cu_seq_lens_q on to {type(layer).__name__}: for training, "
            "keep the documents apart in the attention_mask, or give one of two dimensions"
        )
    return ends


def _was_given_other_tokens(layer: nn.Module) -> bool:
    """As BART's kind of layer is, whatever its owner calls it."""
    given = {} if is_compiling() else _callers.arguments_of(layer)
    others = given.get("key_value_states")
    return others is not None and others is not given.get("hidden_states")


def _shares_positions(query: Tensor, key: Tensor, mask: Any) -> bool:
    """For a bidirectional layer: whether its keys are its queries, after those of any cache."""
    cached = mask.places.q_slot - mask.places.k_slot if isinstance(mask, Mask) else 0
    return isinstance(cached, Tensor) or cached + query.shape[2] == key.shape[2]


def _layer_number(settings: Settings, role: _survey.Role, kind: str) -> int:
    if role.number is None and settings.is_by_layer:
        raise ValueError(
            f"{settings.name!r} has a setting for each layer, but this {kind} has no layer_idx, "
            "and is in no list of layers"
        )
    return role.number if role.number is not None and settings.is_by_layer else 0


def _read(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    sparsity: Sparsity,
    extras: Mapping[str, Any],
) -> Call:
    kind, call = type(layer).__name__, reading.without_mask(layer, query, key, value, extras)
    has_lists = call.operands.indices is not None
    if has_lists and sparsity.select is not None:
        raise ValueError(f"{kind} chooses its own keys, so select must be None for that layer")
    if isinstance(mask, Mask):
        call = reading.with_mask(call, mask, kind)
    elif mask is None:
        call = reading.with_no_mask(call, extras["is_causal"], extras)
        call = reading.with_places_of_lists(call, extras) if has_lists else call
    else:
        call = reading.with_bias(call, mask)
        if has_lists and not sparsity.is_dense():
            call = reading.with_places_of_lists(call, extras)
        elif not has_lists and not (sparsity.is_dense() and is_compiling()):
            call = reading.with_places_of_bias(call, mask, extras)
    ends = extras.get("cu_seq_lens_q")
    call = call if ends is None else _with_documents(call, ends, mask is not None, kind)
    # A mask that came as a tensor is the user's own word on which tokens belong together.
    if (isinstance(mask, Mask) or has_lists) and extras["is_causal"] and not is_compiling():
        _warn_of_layout(call, sparsity, extras)
    return call


def _warn_of_layout(call: Call, sparsity: Sparsity, extras: Mapping[str, Any]) -> None:
    query, real = call.operands.query, call.operands.key_mask
    if query.shape[2] == 1:  # decoding steps stay quick
        return
    if _documents.are_unmarked(call, dense_mask.positions_of(query, extras.get("position_ids"))):
        warnings.of_unmarked_documents()
    if real is not None and not sparsity.is_dense() and call.places.documents is None:
        runs = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(1)
        if (runs > 1).any():
            warnings.of_gaps()


def _with_documents(call: Call, ends: Tensor, has_mask: bool, kind: str) -> Call:
    x, tokens = call.operands, len(call.operands.query) * call.operands.query.shape[2]
    documents = _numbered(ends, x.query)
    if not has_mask and call.reach == Reach():  # a model may pass its text's on to its other towers
        documents = documents * (ends[-1] == tokens)
    elif not torch.compiler.is_compiling() and ends[-1] > tokens:
        raise ValueError(f"cu_seq_lens_q counts {int(ends[-1])} tokens, but {kind} has {tokens}")
    if x.key.shape[2] != x.query.shape[2]:
        if call.places.q_slot != 0:
            raise ValueError("packed documents, which cu_seq_lens_q marks, need an empty cache")
        unused = x.key.shape[2] - x.query.shape[2]  # slots of a static cache
        x = x.split("keys", [x.query.shape[2], unused])[0]
    return call._replace(operands=x, places=call.places._replace(documents=documents))


def _numbered(ends: Tensor, tokens: Tensor) -> Tensor:
    return _documents.numbered(ends, len(tokens), tokens.shape[2], tokens.device)


@dynamo_disable
def _attend_evicting(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    sparsity: Sparsity,
    extras: Mapping[str, Any],
) -> Tensor:
    loan: _eviction.Loan = getattr(key, _eviction.LOAN)
    call = _read(layer, query, *loan.spread(key, value), mask, sparsity, extras)
    memo = mask.memo if isinstance(mask, Mask) else {}
    out = pieces.attend(loan.checked(call, sparsity, memo), sparsity)
    # The others count keys by their place in the cache, or do not show what later queries see.
    may_evict = call.operands.indices is None and extras.get("position_bias") is None
    if isinstance(mask, Mask) and mask.own.is_causal and may_evict:
        loan.evict(call, sparsity, memo)
    return out.contiguous()


def _read_across(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, extras: Any
) -> Call:
    call = reading.without_mask(layer, query, key, value, extras)
    if isinstance(mask, Mask):
        call = reading.with_mask(call, mask, type(layer).__name__)
    elif mask is not None:
        call = reading.with_bias(call, mask.as_tensor() if isinstance(mask, LazyTensor) else mask)
    ends = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    documents: Any = None
    if ends[0] is not None and ends[1] is not None:
        counts = [len(x) * x.shape[2] for x in (query, key)]
        is_meant = (ends[0][-1] == counts[0]) & (ends[1][-1] == counts[1])
        pairs = zip(ends, (query, key))
        documents = tuple([_numbered(*pair) * is_meant for pair in pairs])
    return call._replace(places=call.places._replace(documents=documents))
