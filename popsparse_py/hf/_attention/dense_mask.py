"""Finds padding and positions for a layer that got its mask as a 4-D tensor, or got none."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.tracing import is_exporting
from ...layout import Layout
from .. import _introspection
from .inputs import AttentionInputs, Window
from .registry import Sparsity

MASKED = -5000.0  # the mildest additive masks hold -10000
_BLOCK = 256  # TopK only looks a layout's blocks up, so the fewer the better


def additive(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """Returns floats with four dimensions, as eager attention would broadcast them."""
    mask = mask.to(query.device)
    if mask.dtype == torch.bool:
        mask = query.new_zeros(()).where(mask, -torch.inf)
    elif not mask.is_floating_point():
        raise TypeError(
            "an attention_mask of four dimensions must be bool, True to keep, or floats to add to "
            f"the scores, got {mask.dtype}"
        )
    return mask[(None,) * (4 - mask.dim())][..., :keys]


def add_to_bias(x: AttentionInputs, mask: Tensor) -> AttentionInputs:
    bias = additive(mask, x.query, x.key.shape[2])
    return x._replace(bias=bias if x.bias is None else x.bias + bias)


def position_ids(given: Any, batch: int, length: int) -> Tensor | None:
    """`[batch, length]`, or None if `given` is not one position for each of these tokens."""
    if isinstance(given, Tensor) and given.dim() == 2 and given.shape[1] == length:
        return given.expand(batch, length) if given.shape[0] in (1, batch) else None
    return None


def first_query_slot(x: AttentionInputs, extras: Mapping[str, Any]) -> int:
    """The queries are the last tokens, but a static cache has zeros after those."""
    queries, keys = x.query.shape[2], x.key.shape[2]
    if queries >= keys:
        return 0
    if extras.get("cache_position") is not None:
        return int(extras["cache_position"][0])
    if x.key[:, :, -1].any():
        return keys - queries
    filled = int(x.key.ne(0).any(3).flatten(0, 1).any(0).flip(0).cumsum(0).count_nonzero())
    positions = position_ids(extras.get("position_ids"), len(x.query), queries)
    least = queries if positions is None else max(queries, int(positions.max()) + 1)
    return min(max(filled, least), keys) - queries


def with_positions_of_mask(
    x: AttentionInputs, mask: Tensor, extras: Mapping[str, Any]
) -> AttentionInputs:
    """Padding is what no query attends to. Documents start at position 0, if masked apart."""
    (batch, _, queries, _), keys = x.query.shape, x.key.shape[2]
    mask = additive(mask, x.query, keys).detach()
    kept = (mask.amax(1) > MASKED).expand(batch, -1, keys)
    seen, q_slot = kept.any(1), first_query_slot(x, extras)
    # An unseen key between seen ones is padding only if the model's positions skip it too.
    real = (seen.cumsum(1) > 0) & (seen.flip(1).cumsum(1) > 0).flip(1)
    positions = position_ids(extras.get("position_ids"), batch, queries)
    if positions is not None and q_slot + queries <= keys:
        is_counted = seen.cumsum(1).narrow(1, q_slot, queries) == positions + 1
        real = seen.where((is_counted | ~seen.narrow(1, q_slot, queries)).all(1, True), real)
    x = x._replace(key_mask=real, starts=seen.byte().argmax(1), q_slot=q_slot)
    if is_exporting():
        return x.simplified()
    if positions is not None and q_slot > 0 and extras.get("sliding_window") is not None:
        x = x._replace(starts=_starts_by_position(x.starts, positions, q_slot))
    elif positions is not None and queries == keys:
        ids = ((positions == 0).cumsum(1) * seen).cummax(1).values
        ids = ids.maximum(ids.gather(1, x.starts[:, None]))
        if (ids != ids[:, :1]).any() and not (kept & (ids[:, :, None] != ids[:, None])).any():
            x = x._replace(documents=ids, key_mask=seen)
    is_causal = mask.shape[2] == queries and not kept.triu(q_slot + 1).any()
    return x._replace(window=Window(after=0) if is_causal else Window()).simplified()


def real_keys(x: AttentionInputs, q_slot: int, extras: Mapping[str, Any]) -> Tensor:
    """Bool `[B, Lk]`, for a model that selects its own keys and passes no padding on."""
    (batch, _, queries, _), keys, device = x.query.shape, x.key.shape[2], x.key.device
    length = q_slot + queries
    for padding in _introspection.arguments("attention_mask"):
        # A layer gets running counts of the real tokens, and checkpointing reruns it alone.
        if padding.shape == (batch, length + 1):
            padding = padding.diff()
        if padding.shape == (batch, length) and ((padding == 0) | (padding == 1)).all():
            return functional.pad(padding.to(device) != 0, (0, keys - length))
    # The model selects nothing for a query in the left padding.
    is_real = (x.indices >= 0).any(3).any(1).expand(batch, -1)
    starts, known = q_slot + (is_real.cumsum(1) == 0).sum(1), 0
    for given in (extras.get("position_ids"), *_introspection.arguments("position_ids")):
        positions = position_ids(given, batch, queries)
        if positions is not None and q_slot > 0:
            known = _starts_by_position(starts, positions, q_slot)  # type: ignore[assignment]
            break
    return torch.arange(keys, device=device) >= starts.where(starts > q_slot, known)[:, None]


def _starts_by_position(starts: Tensor, positions: Tensor, q_slot: int) -> Tensor:
    """Where the first token is masked or dropped, the query's position tells how far back it is."""
    return starts.where(positions[:, 0] == 0, q_slot - positions[:, 0])


def masks_through_bias(x: AttentionInputs, sparsity: Sparsity) -> bool:
    """TopK ignores the bias, so keys that the bias masks must be taken out of its layout."""
    if sparsity.select is None or x.bias is None or is_exporting():
        return False
    return bool((x.bias <= MASKED).any())


def narrowed(patterns: Any, x: AttentionInputs, q_offset: int, k_offset: int) -> Any:
    """For one batch element: `patterns`, or a layout if the bias masks some of what they keep."""
    shape = x.query.shape[2], x.key.shape[2]
    layout = Layout.from_pattern(patterns, shape, _BLOCK, row_offset=q_offset, col_offset=k_offset)
    kept = layout.to_dense_mask()
    if x.key_mask is not None:
        kept &= x.key_mask.cpu()
    both = kept & (x.bias[0] > MASKED).cpu()
    if torch.equal(both, kept.expand_as(both)):
        return patterns
    return Layout.from_dense_mask(both.squeeze(0), _BLOCK)
