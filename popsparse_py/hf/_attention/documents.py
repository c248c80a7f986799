"""Finds packed documents, as `[B, L]` ids, from `cu_seq_lens_q` or from positions that restart."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._compat.custom_op import custom_op
from ..._compat.tracing import (
    assert_in_graph,
    assume_constant_result,
    is_compiling,
    is_exporting,
    require,
)
from .. import _introspection
from .dense_mask import MASKED, position_ids
from .inputs import AttentionInputs

_MIXED = (
    "this model selects or compresses keys across packed documents, so each would depend on its "
    "neighbours: pad the documents instead, or try marking them with cu_seq_lens_q"
)
_PACKED_LENGTHS: set[int] = set()  # of earlier calls, since a KV cache does not record documents


def from_ends(ends: Tensor, batch: int, length: int, device: Any) -> Tensor:
    """`ends` counts through all the rows in turn. Tokens after the last end form a document."""
    if not torch.compiler.is_compiling() and ends[-1] > batch * length:
        raise ValueError(
            f"cu_seq_lens_q counts {int(ends[-1])} tokens, but the layer has {batch * length}"
        )
    slots = torch.arange(batch * length, device=device)
    return torch.bucketize(slots, ends.to(slots), right=True).view(batch, length)


def of_both_sides(ends: Any, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """All zeros unless `ends` count these tokens: a model may pass its text's to every tower."""
    ids, are_meant = [], True
    for own, x in zip(ends, (query, key)):
        batch, _, length, _ = x.shape
        ids.append(from_ends(own.clamp(max=batch * length), batch, length, x.device))
        are_meant = (own[-1] == batch * length) & are_meant
    return ids[0] * are_meant, ids[1] * are_meant


def from_positions(given: Any, batch: int, length: int, real: Tensor | None) -> Tensor | None:
    """A document starts at each real token that has its row's lowest position.

    That is flash attention's rule. Positions that only skip or repeat start none.
    """
    positions = position_ids(given, batch, length)
    if positions is None or length == 1:
        return None
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    real = real.to(positions.device)
    lowest = positions.where(real, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    rises = ((positions > lowest) & real).any(1, keepdim=True)  # some models pass only zeros
    restarts = (positions == lowest) & real & (real.cumsum(1) > 1) & rises
    return restarts.cumsum(1) if torch.compiler.is_compiling() or restarts.any() else None


def of_callers(batch: int, length: int, real: Tensor | None, device: Any) -> Tensor | None:
    """The documents that the model was given, which it may not pass on to its layers."""
    if length == 1:
        return None
    if not is_compiling():
        positions = next(_introspection.forward_locals(), {}).get("position_ids")
        return _of_callers(positions, batch, length, real, device)
    if is_exporting() or not are_given("cu_seq_lens_q", "position_ids"):
        return None
    return _callers_documents_operator(torch.zeros(batch, length, device=device), real)


def _of_callers(positions: Any, batch: int, length: int, real: Any, device: Any) -> Tensor | None:
    documents = of_callers_ends(batch, length, device)
    return from_positions(positions, batch, length, real) if documents is None else documents


def of_callers_ends(batch: int, length: int, device: Any) -> Tensor | None:
    """None in a part of the model whose tokens are neither those counted nor the whole input."""
    ends = _introspection.keyword("cu_seq_lens_q")
    if ends is None:
        return None
    inputs = [*_introspection.arguments("input_ids")] or [
        *_introspection.arguments("inputs_embeds")
    ]
    given = inputs[-1] if inputs else _introspection.keyword("input_ids")
    is_whole_input = given is not None and given.shape[:2].numel() == batch * length
    if is_whole_input or ends[-1] == batch * length:
        return from_ends(ends, batch, length, device)
    return None


@assume_constant_result
def are_given(*names: str) -> bool:
    return any(_introspection.keyword(name) is not None for name in names)


@custom_op(lambda like, real: like.new_empty(like.shape, dtype=torch.int64))
def _callers_documents_operator(like: Tensor, real: Tensor | None) -> Tensor:
    """Runs with the compiled graph, when the caller's keywords are on the stack."""
    (batch, length), positions = like.shape, _introspection.keyword("position_ids")
    documents = _of_callers(positions, batch, length, real, like.device)
    return like.long() if documents is None else documents.contiguous()


def check(x: AttentionInputs) -> None:
    """Raises if the documents follow a KV cache, or the model selected keys across them."""
    if x.q_slot != 0:
        raise ValueError(
            "packed documents, which cu_seq_lens_q or restarting position_ids mark, need an "
            "empty cache"
        )
    if x.window.after == 0:
        _PACKED_LENGTHS.add(x.query.shape[2])
    if x.indices is not None:
        ids, keys = x.documents, x.indices.long() * x.index_width
        own, rows = ids[:, None, :, None], torch.arange(len(ids)).view(-1, 1, 1, 1)
        ends = keys, keys + x.index_width - 1
        first, last = (ids[rows, end.clamp(0, ids.shape[1] - 1)] for end in ends)
        require((x.indices < 0) | ((first <= own) & (own <= last)), _MIXED)


def require_unpacked_cache(x: AttentionInputs, shape: tuple[int, ...]) -> None:
    """Raises if a call continues the last document of a packed one, as its positions show."""
    if x.q_slot in _PACKED_LENGTHS:
        given = next(_introspection.forward_locals(), {}).get("position_ids")
        positions, real = position_ids(given, shape[0], shape[2]), x.key_mask
        cached = x.q_slot if x.starts is None else x.q_slot - x.starts
        if real is not None:
            cached = x.first_key() + real[:, : x.q_slot - x.k_slot].sum(1)
            cached = cached * x.real_queries(1)[:, 0]  # a padded query's position means nothing
        if positions is not None and (positions[:, 0] < cached).any():
            raise ValueError(
                "a KV cache does not record packed documents, so the next token would attend to "
                "all of them: to generate, pad the documents instead"
            )


def require_own_keys(ids: Tensor, bias: Tensor) -> None:
    """Raises if queries of two documents attend to one appended key, such as a compressed one."""
    kept, own = bias > MASKED, ids.unsqueeze(1).unsqueeze(3)
    is_own = ~kept | (own == own.where(kept, -1).amax(2, keepdim=True))
    if is_compiling():
        assert_in_graph(is_own.all(), _MIXED)
    else:
        require(is_own, _MIXED)
