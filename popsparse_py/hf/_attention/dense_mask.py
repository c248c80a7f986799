"""Finds the tokens' places for a layer that got its mask as a tensor, or got none."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from .. import _callers
from .inputs import Places

HIDES = -5000.0  # the mildest additive masks hold -10000


def additive(mask: Tensor, query: Tensor, keys: int) -> Tensor:
    """With four dimensions, as eager attention would broadcast it."""
    if mask.dtype == torch.bool:
        mask = query.new_zeros(()).where(mask, -torch.inf)
    elif not mask.is_floating_point():
        raise TypeError(
            "an attention_mask of four dimensions must be bool, True to keep, or floats to add to "
            f"the scores, got {mask.dtype}"
        )
    return mask[(None,) * (4 - mask.dim())][..., :keys]


def first_query_slot(query: Tensor, key: Tensor, extras: Mapping[str, Any]) -> int:
    """The queries are the last tokens, but a static cache has zeros after those."""
    queries, keys = query.shape[2], key.shape[2]
    if queries >= keys:
        return 0
    if extras.get("cache_position") is not None:
        return int(extras["cache_position"][0])
    if key[:, :, -1].any():
        return keys - queries
    filled = int(key.ne(0).any(3).flatten(0, 1).any(0).flip(0).cumsum(0).count_nonzero())
    positions = positions_of(query, extras.get("position_ids"))
    least = queries if positions is None else max(queries, int(positions.max()) + 1)
    return min(max(filled, least), keys) - queries


class Kept:
    """What an additive mask keeps."""

    def __init__(self, mask: Tensor, query: Tensor, key: Tensor) -> None:
        shape = len(query), query.shape[2], key.shape[2]
        self._kept = (mask.detach().amax(1) > HIDES).expand(shape)
        self._is_by_query = mask.shape[2] == query.shape[2]

    def is_causal(self, q_slot: int) -> bool:
        return self._is_by_query and not self._kept.triu(q_slot + 1).any()

    def keys(self) -> Tensor:
        return (self._kept if self._is_by_query else self._kept[:, :1]).any(1)

    def parts(self, documents: Tensor) -> bool:
        """Whether no query sees another document."""
        return not (self._kept & (documents[:, :, None] != documents[:, None])).any()


def places(query: Tensor, q_slot: int, kept: Kept, extras: Mapping[str, Any]) -> Places:
    """Left padding is what no query sees. Documents are where positions restart, if kept apart."""
    starts, documents = kept.keys().byte().argmax(1), None
    positions = positions_of(query, extras.get("position_ids"))
    if positions is not None and q_slot > 0 and extras.get("sliding_window") is not None:
        starts = _by_position(starts, positions, q_slot)
    elif positions is not None and kept.keys().shape[1] == query.shape[2]:
        numbers = (positions == 0).cumsum(1) * kept.keys()
        numbers = numbers.cummax(1).values.maximum(numbers.gather(1, starts[:, None]))
        if (numbers != numbers[:, :1]).any() and kept.parts(numbers):
            documents = numbers
    return Places(q_slot, 0, starts if starts.any() else None, documents)


def real_keys(
    query: Tensor, key: Tensor, q_slot: int, indices: Tensor, extras: Mapping[str, Any]
) -> Tensor:
    """Bool `[B, Lk]`, for a model that chooses its own keys and passes no padding on."""
    batch, keys, length = len(query), key.shape[2], q_slot + query.shape[2]
    for padding in _callers.arguments("attention_mask"):
        # A layer gets running counts of the real tokens, and checkpointing reruns it alone.
        if padding.shape == (batch, length + 1):
            padding = padding.diff()
        if padding.shape == (batch, length) and ((padding == 0) | (padding == 1)).all():
            return functional.pad(padding.to(key.device) != 0, (0, keys - length))
    # It lists nothing for a query in the left padding.
    is_real = (indices >= 0).any(3).any(1).expand(batch, -1)
    starts, known = q_slot + (is_real.cumsum(1) == 0).sum(1), 0
    for given in (extras.get("position_ids"), *_callers.arguments("position_ids")):
        positions = positions_of(query, given)
        if positions is not None and q_slot > 0:
            known = _by_position(starts, positions, q_slot)  # type: ignore[assignment]
            break
    return torch.arange(keys, device=key.device) >= starts.where(starts > q_slot, known)[:, None]


def _by_position(starts: Tensor, positions: Tensor, q_slot: int) -> Tensor:
    """Where the first token is out of sight, the query's position tells how far back it lies."""
    return starts.where(positions[:, 0] == 0, q_slot - positions[:, 0])


def positions_of(query: Tensor, given: Any) -> Tensor | None:
    shape = len(query), query.shape[2]
    if isinstance(given, Tensor) and given.shape in (shape, (1, shape[1])):
        return given.expand(shape)
    return None
