"""Summarises a growing cache of keys, for choosing among its blocks. It has no derivative."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _backends
from .._backends.interface import accumulator
from .._backends.portable import choice
from .._common import checks
from .._torch import autocast, tracing
from .._torch.library import operator
from . import attention_checks, routing


class Summarised(NamedTuple):
    """The fields of `BlockSummaries` for the whole blocks, and a copy of the keys after those."""

    values: Tensor
    counts: Tensor
    rest: Tensor  # [B or 1, Hkv, fewer than a block, D]
    kept: Tensor | None  # bool [B, as many]: their part of the key mask, if there has been one


def checked_cache(k: Any, key_mask: Any) -> tuple[Tensor, Tensor | None]:
    """`k` with no gradient, and a bool `[B, Lk]` if there is a mask."""
    checks.tensor("k", k)
    if k.dim() != 4 or k.shape[1] == 0:
        raise ValueError(f"k must be [batch, heads, length, depth], got shape {tuple(k.shape)}")
    checks.floating("k", k)
    if autocast.is_on_anywhere():
        (k,) = autocast.cast(k)
    if key_mask is None:
        return k.detach(), None
    checks.tensor("key_mask", key_mask)
    samples = k.expand(key_mask.shape[0], -1, -1, -1) if k.shape[0] == 1 and key_mask.dim() else k
    return k.detach(), attention_checks.bool_key_mask(key_mask, samples, k)


def summarise(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, previous: Summarised | None
) -> Summarised:
    """`k` and `kept` are the whole cache or, if shorter than what `previous` covers, the rest."""
    if routing.needs_detour():
        return Summarised(*routing.detour(summarise, k, kept, width, bounds, previous))
    backend = _backends.name_for(k)
    if not tracing.is_compiling():
        return _extend(k, kept, width, bounds, backend, previous)
    fields: Any = (None, None, None, None) if previous is None else previous
    values, counts, rest, *masks = _summarise_operator(k, kept, width, bounds, backend, *fields)
    return Summarised(values, counts, rest, masks[0] if masks else None)


def _extend(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str, old: Summarised | None
) -> Summarised:
    if old is not None:
        start = _first_new(k, old.values.shape[2] * width + old.rest.shape[2])
        k, kept = k[:, :, start:], None if kept is None else kept[:, start:]
        if kept is not None or old.kept is not None:
            kept = _joined(_or_all(old.kept, old.rest), _or_all(kept, k), 1)
        k = torch.cat([old.rest, k], 2)
        if k.shape[2] < width and (kept is None or len(kept) == len(old.counts)):
            return Summarised(old.values, old.counts, k, kept)
    kernels = _backends.load("cpu") if backend == "cpu" else choice
    values, counts = kernels.summarise(k, kept, width, bounds)
    end = values.shape[2] * width
    if old is not None:
        values, counts = _joined(old.values, values, 2), _joined(old.counts, counts, 1)
    # Copies, since the cache may be changed in place.
    kept = None if kept is None else kept[:, end:].clone()
    return Summarised(values, counts, k[:, :, end:].clone(), kept)


def _first_new(k: Tensor, covered: int) -> int:
    return covered if k.shape[2] >= covered else 0


def _or_all(kept: Tensor | None, k: Tensor) -> Tensor:
    return k.new_ones((k.shape[0], k.shape[2]), dtype=torch.bool) if kept is None else kept


def _joined(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """`cat`, for parts of which one may have a batch of 1 for all samples."""
    batch = max(len(first), len(second))
    return torch.cat([x.expand(batch, *x.shape[1:]) for x in (first, second)], dim)


def _empty_results(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str, *old: Any
) -> list[Tensor]:
    (_, heads, length, depth), (old_values, _, old_rest, old_kept) = k.shape, old
    if old_values is not None:
        covered = old_values.shape[2] * width + old_rest.shape[2]
        length = length if _first_new(k, covered) else covered + length
    masks = [x for x in (kept, old_kept) if x is not None]
    batch, blocks = max(x.shape[0] for x in [k, *masks]), length // width
    return [
        k.new_empty((batch, heads, blocks, depth * (1 + bounds)), dtype=accumulator(k.dtype)),
        k.new_empty((batch, blocks), dtype=torch.int64),
        k.new_empty((k.shape[0], heads, length % width, depth)),
        *(x.new_empty((batch, length % width)) for x in masks[:1]),
    ]


@operator(_empty_results)
def _summarise_operator(
    k: Tensor,
    kept: Tensor | None,
    width: int,
    bounds: bool,
    backend: str,
    old_values: Tensor | None,
    old_counts: Tensor | None,
    old_rest: Tensor | None,
    old_kept: Tensor | None,
) -> list[Tensor]:
    """The fields of `Summarised`, without `kept` if there is none."""
    fields: Any = old_values, old_counts, old_rest, old_kept
    results = _extend(
        k, kept, width, bounds, backend, None if old_values is None else Summarised(*fields)
    )
    return [x.clone(memory_format=torch.contiguous_format) for x in results if x is not None]
