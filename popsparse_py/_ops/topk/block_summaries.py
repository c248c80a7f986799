"""Summarises a growing cache of keys, for choosing among its blocks. It has no derivative."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import BlockSummaries, acc_dtype
from ..._backends.portable import topk
from ..._compat import autocast, tracing
from ..._compat.custom_op import custom_op
from ..._utils import checks
from .. import dispatch
from ..attention import checks as attention_checks

# The compiler makes a graph of its own for a size of 0 or 1, so no growing dimension has those.
_SPARE = 2


class Summarised(NamedTuple):
    """The fields of `BlockSummaries` for the whole blocks, and a copy of the keys after those.

    Each of those three starts with `_SPARE` entries that mean nothing.
    """

    values: Tensor
    counts: Tensor
    rest: Tensor  # [B or 1, Hkv, fewer than a block, D]
    kept: Tensor | None  # bool [B, Lk]: the key mask that they were made with, if any


def covered(values: Tensor, rest: Tensor, width: int) -> int:
    """How many keys these fields of a `Summarised` stand for."""
    return (values.shape[2] - _SPARE) * width + rest.shape[2] - _SPARE


def whole_blocks(
    values: Tensor, counts: Tensor, kept: Tensor | None, key_mask: Tensor | None, width: int
) -> BlockSummaries | None:
    """For choosing under `key_mask`. A block made under another mask gets a count of -1."""
    blocks = counts.shape[1] - _SPARE
    values, counts = values.narrow(2, _SPARE, blocks), counts.narrow(1, _SPARE, blocks)
    if kept is None:  # any key that is hidden now shows in its block's count
        return BlockSummaries(values, counts)
    # The host would have to wait for a device to learn whether the masks are equal.
    if key_mask is None or not (key_mask.is_cpu and tracing.may_branch_on(key_mask)):
        return None
    if (kept.numpy() == key_mask.numpy()).all():  # many times as fast as torch, for bools
        return BlockSummaries(values, counts)
    changed = (kept != key_mask)[:, : blocks * width]
    counts = torch.where(changed.reshape(len(changed), blocks, width).any(-1), -1, counts)
    return BlockSummaries(values.expand(len(counts), -1, -1, -1), counts)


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
    if dispatch.custom_ops_unavailable():
        return Summarised(
            *dispatch.call_outside_dynamo(summarise, k, kept, width, bounds, previous)
        )
    backend = _backends.name_for(k)
    if not tracing.is_compiling():
        return _extend(k, kept, width, bounds, backend, previous)
    fields: Any = (None, None, None, None) if previous is None else previous
    values, counts, rest, *masks = _summarise_operator(k, kept, width, bounds, backend, *fields)
    return Summarised(values, counts, rest, masks[0] if masks else None)


def _extend(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str, old: Summarised | None
) -> Summarised:
    if old is None:
        done, rest = 0, _with_spare(k, 2, k.shape[2] // width * width)
    else:
        length = covered(old.values, old.rest, width)
        start, done = _first_new(k, length), length // width * width
        k, kept = k[:, :, start:], None if kept is None else kept[:, start:]
        if kept is not None or old.kept is not None:
            kept = _joined(_or_all(old.kept, k, length), _or_all(kept, k, k.shape[2]), 1)
        rest = torch.cat([old.rest, k], 2)
        if rest.shape[2] - _SPARE < width and (kept is None or len(kept) == len(old.counts)):
            return Summarised(old.values, old.counts, rest, kept)
        k = rest[:, :, _SPARE:]
        rest = _with_spare(k, 2, k.shape[2] // width * width)
    kernels = _backends.load("cpu") if backend == "cpu" else topk
    values, counts = kernels.summarise(k, None if kept is None else kept[:, done:], width, bounds)
    if old is not None:
        return Summarised(
            _joined(old.values, values, 2), _joined(old.counts, counts, 1), rest, kept
        )
    kept = None if kept is None else kept.clone()  # the caller's may be changed in place
    return Summarised(_with_spare(values, 2), _with_spare(counts, 1), rest, kept)


def _with_spare(x: Tensor, dim: int, start: int = 0) -> Tensor:
    """A copy of `x` from `start` on, behind the spare entries."""
    spare = x.new_zeros((*x.shape[:dim], _SPARE, *x.shape[dim + 1 :]))
    return torch.cat([spare, x.narrow(dim, start, x.shape[dim] - start)], dim)


def _first_new(k: Tensor, length: int) -> int:
    return length if k.shape[2] >= length else 0


def _or_all(kept: Tensor | None, k: Tensor, length: int) -> Tensor:
    return k.new_ones((k.shape[0], length), dtype=torch.bool) if kept is None else kept


def _joined(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """`cat`, for parts of which one may have a batch of 1 for all samples."""
    if first.shape[0] == second.shape[0]:
        return torch.cat([first, second], dim)
    batch = max(len(first), len(second))
    return torch.cat([x.expand(batch, *x.shape[1:]) for x in (first, second)], dim)


def _empty_results(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str, *old: Any
) -> list[Tensor]:
    (_, heads, length, depth), (old_values, _, old_rest, old_kept) = k.shape, old
    if old_values is not None:
        earlier = covered(old_values, old_rest, width)
        length = length if _first_new(k, earlier) else earlier + length
    masks = [x for x in (kept, old_kept) if x is not None]
    batch, blocks = max(x.shape[0] for x in [k, *masks]), _SPARE + length // width
    return [
        k.new_empty((batch, heads, blocks, depth * (1 + bounds)), dtype=acc_dtype(k.dtype)),
        k.new_empty((batch, blocks), dtype=torch.int64),
        k.new_empty((k.shape[0], heads, _SPARE + length % width, depth)),
        *(x.new_empty((batch, length)) for x in masks[:1]),
    ]


@custom_op(_empty_results)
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
