"""The function that `AttentionInterface` calls in each layer, which normalises its arguments."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._compat.tracing import dynamo_disable, is_compiling, is_exporting
from ..._ops.attention.pattern_queries import looks_back
from .. import _eviction, _introspection, _layer_roles, _speculation
from . import custom_op, decoding, dense_mask, documents, run
from .inputs import AttentionInputs, CachePositions, Operands, Scoring, Window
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
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Returns `[B, Lq, H, Dv]`, and None for the attention weights."""
    is_plain = type(attention_mask) is Mask and not (is_compiling() or dropout)
    if is_plain and query.shape[2] == 1 and hasattr(key, decoding.POOLED):
        out = decoding.step(settings.uniform, query, key, value, attention_mask, scaling, extras)
        if out is not None:
            return out, None
    role, mask = _layer_roles.role_of(module), attention_mask
    handle = getattr(key, _eviction.HANDLE, None)
    inputs = _without_mask(module, query, key, value, dropout, scaling, extras)
    x, appended = inputs.operands, None
    if isinstance(mask, LazyTensor) and mask.is_edited:
        mask = mask.as_tensor()
    elif isinstance(mask, ConcatMask) and (x.bias is not None or x.indices is not None):
        mask = mask.as_tensor()  # those span the appended keys too
    elif isinstance(mask, ConcatMask):
        x, others = x.split("keys", [mask.first.shape[3], mask.rest.shape[3]])
        appended = _as_cross_attention(inputs._replace(operands=others), mask.rest, extras)
        inputs, mask = inputs._replace(operands=x), mask.first

    causal = _is_causal(module, role, mask, x, extras)
    if not (causal and isinstance(mask, Mask)):
        # Eager attention gets no mask that masks nothing, so a model may ask for one of any size.
        is_misfit = isinstance(mask, Mask) and handle is None and mask.shape[3] != key.shape[2]
        if is_misfit and mask.is_omitted_by_eager():  # type: ignore[union-attr]
            mask = None
        is_cross = role.is_cross or _was_given_other_tokens(module)
        if not is_cross and not causal and not _shares_positions(x, mask):
            reason = "whose queries and keys have no positions in common"
            warn(settings.name, f"is ignored by {type(module).__name__}, {reason}")
            is_cross = True
        if is_cross:
            inputs = _as_cross_attention(inputs, mask, extras)
            return run.attend_batch(inputs, DENSE).contiguous(), None

    if settings.uniform is None and role.number is None:
        raise ValueError(
            f"{settings.name!r} has a setting for each layer, but this {type(module).__name__} "
            "has no layer_idx, and is in no list of layers"
        )
    number = role.number or 0 if settings.uniform is None else 0
    sparsity = settings.of_layer(number) if settings.uniform is None else settings.uniform
    if causal and x.query.shape[2] > 1 and sparsity.depends_on_call():
        drafts = _speculation.drafts.count
        inputs = inputs._replace(scoring=inputs.scoring._replace(drafts=drafts))
    if handle is not None:
        out = _attend_evicting(module, inputs, mask, causal, sparsity, extras, handle)
        return out.contiguous(), None
    inputs = _as_self_attention(module, inputs, mask, causal, sparsity, extras)
    is_bidirectional = not causal and inputs.window.after != 0
    if is_bidirectional and isinstance(mask, Mask) and not mask.own.is_understood:
        is_bidirectional = not _is_causal(module, role, mask.as_tensor(), x, extras)
    if is_bidirectional and any(map(looks_back, sparsity.patterns)):
        _layer_roles.require_decoder(module, settings.name)
        sparsity, number = DENSE, custom_op.DENSE_LAYER  # the pattern is meant for that decoder
    if appended is not None and appended.operands.key.shape[2] > 0:
        sinks, values = run.as_sinks(appended)
        inputs = inputs._replace(operands=inputs.operands._replace(sinks=sinks, sink_values=values))
        if inputs.positions.documents is not None and appended.operands.bias is not None:
            documents.require_own_keys(inputs.positions.documents, appended.operands.bias)

    if is_exporting():
        out = run.attend_in_export(inputs, sparsity)
    elif not is_compiling():
        out = _eviction.attend_checked(inputs, sparsity)
    elif run.is_traceable(inputs, sparsity) and not _eviction.may_lack_keys(inputs, sparsity):
        out = run.attend_batch(inputs, sparsity)
    else:
        out = custom_op.attend(inputs, settings.name, number)
    return out.contiguous(), None


@dynamo_disable
def _attend_evicting(
    layer: nn.Module,
    inputs: AttentionInputs,
    mask: Any,
    causal: bool,
    sparsity: Sparsity,
    extras: dict[str, Any],
    handle: _eviction.EvictionHandle,
) -> Tensor:
    x = inputs.operands
    # The mask is made for an ordinary cache, so read it beside a stand-in of that length.
    stand_in = x.key[:, :, -1:].expand(-1, -1, handle.length, -1)
    inputs = inputs._replace(operands=x._replace(key=stand_in))
    inputs = _as_self_attention(layer, inputs, mask, causal, sparsity, extras)
    memo = mask.memo if isinstance(mask, Mask) else {}
    out = handle.attend(inputs, x.key, sparsity, memo)
    # Indices and position biases count slots, and a tensor does not show what later queries need.
    if isinstance(mask, Mask) and causal and x.indices is None and x.bias is None:
        handle.evict(inputs, sparsity, memo)
    return out


def _without_mask(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    scale: Any,
    extras: dict[str, Any],
) -> AttentionInputs:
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
    if indices is not None and indices.dim() == 3:
        indices = indices.unsqueeze(1)
    sinks = extras.get("sinks") if extras.get("s_aux") is None else extras["s_aux"]
    if sinks is not None:
        sinks = sinks[..., 0] if sinks.dim() == 4 else sinks.reshape(-1, 1)
        sinks = sinks.expand(query.shape[:3])
    bias = extras.get("position_bias")
    if bias is not None:
        bias = bias[(None,) * (4 - bias.dim())]
    if scale is None:
        scale = query.shape[3] ** -0.5
    elif isinstance(scale, Tensor):
        query, scale = query * scale, 1.0
    operands = Operands(query, key, value, None, bias, sinks, None, indices)
    scoring = Scoring(scale, extras.get("softcap") or 0.0, dropout, width, 0)
    return AttentionInputs(operands, CachePositions(), Window(), scoring)


def _is_causal(
    layer: nn.Module, role: _layer_roles.Role, mask: Any, x: Operands, extras: dict[str, Any]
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


def _shares_positions(x: Operands, mask: Any) -> bool:
    """For a bidirectional layer: whether its keys are its queries, after those of any cache."""
    cached = mask.positions.q_slot - mask.positions.k_slot if isinstance(mask, Mask) else 0
    return isinstance(cached, Tensor) or cached + x.query.shape[2] == x.key.shape[2]


def _as_cross_attention(
    inputs: AttentionInputs, mask: Any, extras: dict[str, Any]
) -> AttentionInputs:
    if isinstance(mask, Mask):
        inputs = _with_lazy_mask(inputs, mask)
    elif mask is not None:
        mask = mask.as_tensor() if isinstance(mask, LazyTensor) else mask
        inputs = inputs._replace(operands=run.with_mask(inputs.operands, mask))
    ends = extras.get("cu_seq_lens_q"), extras.get("cu_seq_lens_k")
    if ends[0] is None or ends[1] is None:
        return inputs
    ids = documents.of_both_sides(ends, inputs.operands.query, inputs.operands.key)
    return inputs._replace(positions=inputs.positions._replace(documents=ids))


def _as_self_attention(
    layer: nn.Module,
    inputs: AttentionInputs,
    mask: Any,
    causal: bool,
    sparsity: Sparsity,
    extras: dict[str, Any],
) -> AttentionInputs:
    x = inputs.operands
    if x.indices is not None and sparsity.select is not None:
        raise ValueError(
            f"{type(layer).__name__} selects its own keys, so select must be None for that layer"
        )
    if not isinstance(mask, Mask):
        if mask is None:
            inputs = _with_no_mask(inputs, causal, extras)
        else:
            inputs = inputs._replace(operands=run.with_mask(x, mask))
        if x.indices is not None:
            may_be_packed = x.query.shape[2] > 1 and not torch.compiler.is_compiling()
            if mask is None or may_be_packed or not sparsity.is_dense():
                inputs = _with_padding_of_indices(inputs, extras)
        elif mask is not None and not (sparsity.is_dense() and torch.compiler.is_compiling()):
            read = dense_mask.with_positions_of_mask if is_exporting() else _with_padding_of_tensor
            inputs = read(inputs, mask, extras)
    elif mask.shape[3] != x.key.shape[2] and _takes_any_cache(x, mask, sparsity):
        positions = CachePositions(x.key.shape[2] - x.query.shape[2])
        inputs = AttentionInputs(x, positions, Window(after=0), inputs.scoring)
    else:
        inputs = _with_lazy_mask(inputs, mask)
    ids = _documents(layer, inputs, mask, causal, extras)
    if ids is None:
        return inputs
    return inputs._replace(positions=inputs.positions._replace(documents=_beside(ids, x.query)))


def _takes_any_cache(x: Operands, mask: Mask, sparsity: Sparsity) -> bool:
    """Whether the keys' positions do not matter, so that a layer's cache may have been thinned."""
    queries = x.query.shape[2]
    is_whole = not sparsity.has_pattern or queries <= sparsity.dense_tail
    return is_whole and mask.shape[2] == queries <= x.key.shape[2] and mask.is_plain_causal()


def _with_lazy_mask(inputs: AttentionInputs, mask: Mask) -> AttentionInputs:
    x, (_, _, queries, keys), positions = inputs.operands, mask.shape, mask.positions
    # One row of a bidirectional mask serves all queries, so some models make no more.
    if keys != x.key.shape[2] or (queries != x.query.shape[2] and not mask.masks_only_padding()):
        raise ValueError(
            f"the layer has {x.query.shape[2]} queries and {x.key.shape[2]} keys, but its mask was "
            f"made for {queries} and {keys}, so their positions are unknown. A cache that was "
            "thinned by layer works only under full(), with or without a TopK, and with no padding"
        )
    if mask.key_mask is not None:
        x = x._replace(key_mask=_beside(mask.key_mask, x.query))
    if positions.starts is not None:
        positions = positions._replace(starts=_beside(positions.starts, x.query))
    if not mask.own.is_understood:
        x = run.with_mask(x, mask.as_tensor())
    return AttentionInputs(x, positions, mask.own.window, inputs.scoring)


def _beside(x: Tensor, query: Tensor) -> Tensor:
    """On the queries' device, and with their batch size."""
    x = x.to(query.device)
    return x if x.shape[0] == query.shape[0] else x.expand(query.shape[0], *x.shape[1:])


def _with_no_mask(inputs: AttentionInputs, causal: bool, extras: dict[str, Any]) -> AttentionInputs:
    """As in a vision or speech encoder, or in the only layer of its model that uses our name."""
    if not causal:
        return inputs
    x, window, q_slot = inputs.operands, extras.get("sliding_window"), 0
    if window is not None and x.key.shape[2] > window:
        raise ValueError(
            "block-sparse attention does not support a window without a mask, but the model "
            'passed sliding_window: use attn_implementation="eager"'
        )
    if x.query.shape[2] < x.key.shape[2]:
        q_slot = dynamo_disable(dense_mask.first_query_slot)(x.query, x.key, extras)
    return AttentionInputs(x, CachePositions(q_slot), Window(after=0), inputs.scoring)


@dynamo_disable
def _with_padding_of_tensor(
    inputs: AttentionInputs, mask: Tensor, extras: dict[str, Any]
) -> AttentionInputs:
    source = next(_introspection.arguments("attention_mask", Mask), None)
    # If the layer made the tensor from our mask, only that shows gaps, or how far a cache has slid.
    is_telling = source is not None and (source.positions.k_slot > 0 or source.positions.has_gaps)
    if source is not None and is_telling and source.shape[2:] == mask.shape[2:]:
        return inputs._replace(window=source.own.window).with_padding(
            source.positions, source.key_mask
        )
    return dense_mask.with_positions_of_mask(inputs, mask, extras)


@dynamo_disable
def _with_padding_of_indices(inputs: AttentionInputs, extras: dict[str, Any]) -> AttentionInputs:
    x = inputs.operands
    q_slot = dense_mask.first_query_slot(x.query, x.key, extras)
    # The layer's own argument, since gradient checkpointing reruns it without its callers.
    source = next(_introspection.arguments("attention_mask", Mask), None)
    if source is not None and source.key_mask is not None and source.shape[3] == x.key.shape[2]:
        real = source.key_mask.to(x.key.device)
    else:
        real = dense_mask.real_keys(x, q_slot, extras)
    return inputs.with_padding(CachePositions(q_slot, 0, real.byte().argmax(1)), real)


def _documents(
    layer: nn.Module, inputs: AttentionInputs, mask: Any, causal: bool, extras: dict[str, Any]
) -> Tensor | None:
    x, ends = inputs.operands, extras.get("cu_seq_lens_q")
    batch, _, queries, _ = x.query.shape
    if ends is not None and mask is None and not causal:
        return documents.of_both_sides((ends, ends), x.query, x.query)[0]
    if ends is not None:
        return documents.from_ends(ends, batch, queries, x.query.device)
    if isinstance(mask, Mask):
        is_own = mask.shape[0] in (1, batch) and mask.shape[2] == queries
        return mask.documents(extras.get("position_ids")) if is_own else None
    ids = inputs.positions.documents
    if not causal or queries == 1:
        return ids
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
    is_traced = torch.compiler.is_compiling()
    # A mask tensor is the user's own word on which tokens belong together.
    if ids is not None or (mask is not None and (x.indices is None or is_traced)):
        return ids
    real = None if x.key_mask is None else inputs.positions.real_queries(x.key_mask, queries)
    given = extras.get("position_ids")
    if given is None and x.indices is not None and not is_compiling():
        given = next(_introspection.arguments("position_ids"), None)
    return documents.from_positions(given, batch, queries, real)
