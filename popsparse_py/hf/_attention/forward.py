"""The function that `AttentionInterface` calls in each layer, which normalises its arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.tracing import dynamo_disable, is_compiling, is_exporting
from ..._ops.attention.pattern_queries import looks_back
from .. import _eviction, _introspection, _layer_roles, _speculation
from . import custom_op, decoding, dense_mask, documents, run
from .inputs import AttentionInputs, Window
from .mask import ConcatMask, LazyTensor, Mask
from .registry import DENSE, Settings, Sparsity, warn

_REFUSED = {"head_mask": "a head mask", "output_attentions": "returning the attention weights"}


def forward(
    settings: Settings,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyTensor | Tensor | None = None,
    dropout: float = 0.0,
    scaling: Any = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Returns `[B, Lq, H, Dv]`, and None for the attention weights."""
    is_plain = type(attention_mask) is Mask and not (is_compiling() or dropout)
    if is_plain and query.shape[2] == 1 and hasattr(key, decoding.POOLED):
        out = decoding.step(settings.uniform, query, key, value, attention_mask, scaling, extras)
        if out is not None:
            return out, None
    if isinstance(scaling, Tensor):
        query, scaling = query * scaling, 1.0
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    x = AttentionInputs(query, key, value, scale=scale, dropout_p=dropout)
    return _attend(settings, module, _with_extras(module, x, extras), attention_mask, extras), None


def _attend(settings: Settings, layer: Any, x: AttentionInputs, mask: Any, extras: Any) -> Tensor:
    role, appended = _layer_roles.role_of(layer), None
    handle = getattr(x.key, _eviction.HANDLE, None)
    if isinstance(mask, LazyTensor) and mask.is_edited:
        mask = mask.as_tensor()
    elif isinstance(mask, ConcatMask) and (x.bias is not None or x.indices is not None):
        mask = mask.as_tensor()  # those span the appended keys too
    elif isinstance(mask, ConcatMask):
        x, appended = x.split("keys", [mask.first.shape[3], mask.rest.shape[3]])
        appended, mask = _as_cross_attention(appended, mask.rest, extras), mask.first

    causal = _is_causal(layer, role, mask, x, extras)
    if not (causal and isinstance(mask, Mask)):
        # Eager attention gets no mask that masks nothing, so a model may ask for one of any size.
        is_misfit = isinstance(mask, Mask) and handle is None and mask.shape[3] != x.key.shape[2]
        if is_misfit and mask.is_omitted_by_eager():
            mask = None
        is_cross = role.is_cross or _was_given_other_tokens(layer)
        if not is_cross and not causal and not _shares_positions(x, mask):
            reason = "whose queries and keys have no positions in common"
            warn(settings.name, f"is ignored by {type(layer).__name__}, {reason}")
            is_cross = True
        if is_cross:
            return run.attend_batch(_as_cross_attention(x, mask, extras), DENSE).contiguous()

    number = role.number if settings.uniform is None else 0
    if number is None:
        raise ValueError(
            f"{settings.name!r} has a setting for each layer, but this {type(layer).__name__} "
            "has no layer_idx, and is in no list of layers"
        )
    sparsity = settings.of_layer(number) if settings.uniform is None else settings.uniform
    if causal and x.query.shape[2] > 1 and sparsity.depends_on_call():
        x = x._replace(drafts=_speculation.drafts.count)
    if handle is not None:
        return _attend_evicting(layer, x, mask, causal, sparsity, extras).contiguous()
    x = _as_self_attention(layer, x, mask, causal, sparsity, extras)
    is_bidirectional = not causal and x.window.after != 0
    if is_bidirectional and isinstance(mask, Mask) and not mask.own.is_understood:
        is_bidirectional = not _is_causal(layer, role, mask.as_tensor(), x, extras)
    if is_bidirectional and any(map(looks_back, sparsity.patterns)):
        _layer_roles.require_decoder(layer, settings.name)
        sparsity, number = DENSE, custom_op.DENSE_LAYER  # the pattern is meant for that decoder
    if appended is not None and appended.key.shape[2] > 0:
        x = run.with_appended_keys(x, appended)

    if is_exporting():
        return run.attend_in_export(x, sparsity).contiguous()
    if not is_compiling():
        return _eviction.attend_checked(x, sparsity).contiguous()
    if run.is_traceable(x, sparsity) and not _eviction.may_lack_keys(x, sparsity):
        return run.attend_batch(x, sparsity).contiguous()
    return custom_op.attend(x, settings.name, number)


@dynamo_disable
def _attend_evicting(
    layer: nn.Module, x: AttentionInputs, mask: Any, causal: bool, sparsity: Sparsity, extras: Any
) -> Tensor:
    key, handle = x.key, getattr(x.key, _eviction.HANDLE)
    counts_slots = x.indices is not None or x.bias is not None
    # The mask is made for an ordinary cache, so read it beside a stand-in of that length.
    x = x._replace(key=key[:, :, -1:].expand(-1, -1, handle.length, -1))
    x = _as_self_attention(layer, x, mask, causal, sparsity, extras)._replace(key=key)
    memo = mask.memo if isinstance(mask, Mask) else {}
    out = handle.attend(x, sparsity, memo)
    keeps_all = sparsity.is_auto and not x.window.is_local()  # the budget needs a whole cache
    # A mask tensor does not show what later queries need.
    if isinstance(mask, Mask) and causal and not counts_slots and not keeps_all:
        handle.evict(x, sparsity, memo)
    return out


def _with_extras(layer: Any, x: AttentionInputs, extras: Any) -> AttentionInputs:
    """Reads the keywords with which models change the scores."""
    for name, what in _REFUSED.items():
        if extras.get(name) is not None and extras[name] is not False:
            raise ValueError(
                f"block-sparse attention does not support {what}, but the model passed {name}: "
                'use attn_implementation="eager"'
            )
    indices, width = extras.get("indices"), 1
    if extras.get("block_indices") is not None:
        indices = extras["block_indices"]
        width = getattr(getattr(layer, "indexer", None), "block_size", 0)
        if not width:
            raise ValueError(
                f"{type(layer).__name__} passes block_indices, but has no indexer.block_size "
                "that says how many keys a block holds"
            )
    if indices is not None:
        indices = indices.unsqueeze(1) if indices.dim() == 3 else indices
        x = x._replace(indices=indices, index_width=width)
    sinks = extras.get("sinks") if extras.get("s_aux") is None else extras["s_aux"]
    if sinks is not None:
        sinks = sinks[..., 0] if sinks.dim() == 4 else sinks.reshape(-1, 1)
        x = x._replace(sinks=sinks.expand(x.query.shape[:3]))
    bias = extras.get("position_bias")
    if bias is not None:
        x = x._replace(bias=bias[(None,) * (4 - bias.dim())])
    return x._replace(softcap=extras["softcap"]) if extras.get("softcap") else x


def _is_causal(
    layer: nn.Module, role: _layer_roles.Role, mask: Any, x: AttentionInputs, extras: Any
) -> bool:
    if isinstance(mask, Mask):
        return mask.own.is_causal
    if mask is None and not role.may_omit_mask and x.indices is None:
        return False
    if extras.get("is_causal") is not None:
        return bool(extras["is_causal"])
    if mask is not None and getattr(layer, "is_decoder", False):
        return True
    if hasattr(layer, "is_causal"):
        return bool(layer.is_causal)
    if not layer.__module__.startswith("transformers."):
        return True  # as transformers' `sdpa` function assumes
    return mask is not None and _layer_roles.makes_causal_masks(layer)


def _was_given_other_tokens(layer: nn.Module) -> bool:
    """Finds BART's kind of cross attention, whatever its attribute is called."""
    given = {} if is_compiling() else next(_introspection.forward_locals(), {})
    others = given.get("key_value_states") if given.get("self") is layer else None
    return others is not None and others is not given.get("hidden_states")


def _shares_positions(x: AttentionInputs, mask: Any) -> bool:
    """For a bidirectional layer: whether its keys are its queries, after those of any cache."""
    cached = mask.positions.q_slot - mask.positions.k_slot if isinstance(mask, Mask) else 0
    return isinstance(cached, Tensor) or cached + x.query.shape[2] == x.key.shape[2]


def _as_cross_attention(x: AttentionInputs, mask: Any, extras: Any) -> AttentionInputs:
    if isinstance(mask, Mask):
        x = _with_lazy_mask(x, mask)
    elif mask is not None:
        x = dense_mask.add_to_bias(x, mask.as_tensor() if isinstance(mask, LazyTensor) else mask)
    ends = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if ends[0] is None or ends[1] is None:
        return x
    return x._replace(documents=documents.of_both_sides(ends, x.query, x.key))


def _as_self_attention(
    layer: nn.Module, x: AttentionInputs, mask: Any, causal: bool, sparsity: Sparsity, extras: Any
) -> AttentionInputs:
    if x.indices is not None and sparsity.select is not None:
        raise ValueError(
            f"{type(layer).__name__} selects its own keys, so select must be None for that layer"
        )
    if not isinstance(mask, Mask):
        if mask is not None:
            x = dense_mask.add_to_bias(x, mask)
        elif causal:
            x = _causal_without_mask(x, extras)
        # Reading the padding breaks a compiled graph, so do it only where it matters.
        needs_padding = not (sparsity.is_dense() and torch.compiler.is_compiling())
        if x.indices is not None:
            if mask is None or not sparsity.is_dense() or (needs_padding and x.query.shape[2] > 1):
                x = _with_padding_of_indices(x, extras)
        elif mask is not None and needs_padding:
            read = dense_mask.with_positions_of_mask if is_exporting() else _with_padding_of_tensor
            x = read(x, mask, extras)
    elif mask.shape[3] != x.key.shape[2] and _takes_any_cache(x, mask, sparsity):
        x = x._replace(q_slot=x.key.shape[2] - x.query.shape[2], window=Window(after=0))
    else:
        x = _with_lazy_mask(x, mask)
    ids = _documents(layer, x, mask, causal, extras)
    return x if ids is None else x._replace(documents=x.beside_queries(ids))


def _takes_any_cache(x: AttentionInputs, mask: Mask, sparsity: Sparsity) -> bool:
    """Whether the keys' positions do not matter, so that a layer's cache may have been thinned."""
    queries = x.query.shape[2]
    is_whole = not sparsity.has_pattern or queries <= sparsity.dense_tail
    return is_whole and mask.shape[2] == queries <= x.key.shape[2] and mask.is_plain_causal()


def _with_lazy_mask(x: AttentionInputs, mask: Mask) -> AttentionInputs:
    queries, keys = mask.shape[2:]
    # One row of a bidirectional mask serves all queries, so some models make no more.
    if keys != x.key.shape[2] or (queries != x.query.shape[2] and not mask.masks_only_padding()):
        raise ValueError(
            f"the layer has {x.query.shape[2]} queries and {x.key.shape[2]} keys, but its mask was "
            f"made for {queries} and {keys}, so their positions are unknown. A cache that was "
            "thinned by layer works only under full(), with or without a TopK, and with no padding"
        )
    x = x.with_positions_of(mask.positions)
    return x if mask.own.is_understood else dense_mask.add_to_bias(x, mask.as_tensor())


def _causal_without_mask(x: AttentionInputs, extras: Any) -> AttentionInputs:
    """As in a speech decoder, or in the only layer of its model that uses our name."""
    window, q_slot = extras.get("sliding_window"), 0
    if window is not None and x.key.shape[2] > window:
        raise ValueError(
            "block-sparse attention does not support a window without a mask, but the model "
            'passed sliding_window: use attn_implementation="eager"'
        )
    if x.query.shape[2] < x.key.shape[2]:
        q_slot = dynamo_disable(dense_mask.first_query_slot)(x, extras)
    return x._replace(q_slot=q_slot, window=Window(after=0))


@dynamo_disable
def _with_padding_of_tensor(x: AttentionInputs, mask: Tensor, extras: Any) -> AttentionInputs:
    source: Any = next(_introspection.arguments("attention_mask", Mask), None)
    # If the layer made the tensor from our mask, only that shows gaps, or how far a cache has slid.
    is_source = source is not None and source.shape[2:] == mask.shape[2:]
    if is_source and (source.positions.k_slot > 0 or source.positions.has_gaps):
        return x.with_positions_of(source.positions).simplified()
    return dense_mask.with_positions_of_mask(x, mask, extras)


@dynamo_disable
def _with_padding_of_indices(x: AttentionInputs, extras: Any) -> AttentionInputs:
    q_slot = dense_mask.first_query_slot(x, extras)
    # The layer's own argument, since gradient checkpointing reruns it without its callers.
    source = next(_introspection.arguments("attention_mask", Mask), None)
    if source is not None and source.key_mask is not None and source.shape[3] == x.key.shape[2]:
        return x.with_padding(source.key_mask.to(x.key.device), q_slot)
    return x.with_padding(dense_mask.real_keys(x, q_slot, extras), q_slot)


def _documents(
    layer: nn.Module, x: AttentionInputs, mask: Any, causal: bool, extras: Any
) -> Tensor | None:
    (batch, _, queries, _), ends = x.query.shape, extras.get("cu_seq_lens_q")
    if ends is not None and mask is None and not causal:
        return documents.of_both_sides((ends, ends), x.query, x.query)[0]
    if ends is not None:
        return documents.from_ends(ends, batch, queries, x.query.device)
    if queries == 1:
        return None
    if isinstance(mask, Mask):
        is_own = mask.shape[0] in (1, batch) and mask.shape[2] == queries
        return mask.documents(extras.get("position_ids")) if is_own else None
    if not causal:
        return None
    if not is_compiling() or documents.are_given("cu_seq_lens_q"):
        dropped = dynamo_disable(documents.of_callers_ends)(batch, queries, x.query.device)
        if dropped is not None and layer.training:  # checkpointing would rerun it without them
            raise ValueError(
                f"the model does not pass cu_seq_lens_q on to {type(layer).__name__}: for "
                "training, keep the documents apart in the attention_mask, or give one of two "
                "dimensions"
            )
        if dropped is not None:
            return dropped
    # A mask tensor itself says which tokens belong together.
    is_traced = torch.compiler.is_compiling()
    if x.documents is not None or (mask is not None and (x.indices is None or is_traced)):
        return None
    given = extras.get("position_ids")
    if given is None and x.indices is not None and not is_compiling():
        given = next(_introspection.arguments("position_ids"), None)
    return documents.from_positions(given, batch, queries, x.real_queries(queries))
