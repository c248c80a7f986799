"""Pools the keys of a growing KV cache by block, for top-k selection. It has no derivative."""

from __future__ import annotations

import weakref
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, BlockSummaries, TopKConfig, acc_dtype
from ..._backends.portable import blocks, topk
from ..._compat import tracing
from ..._compat.custom_op import custom_op
from .. import dispatch

# Dynamo specializes on sizes of 0 and 1, so each growing dimension starts with unused entries.
_PADDING = 2
# In a cache of over `_LONG` keys, a check for stale pooled keys reads only a sample of the blocks.
_LONG, _SAMPLED_KEYS, _CHECKED_FEATURES = 2048, 128, 16
_ENOUGH_EQUAL = 4  # if so many of the newest keys are unchanged, a decoding step reads no block
_STALE = (
    "the pooled keys are stale, as keys that they cover have changed: after a beam search, call "
    "summaries.reorder(beams); after any other change to the cache, summarise it without previous"
)

# The last pooled keys that `summarise` found current, their `k`, and its version counter.
_verified: tuple[Callable[[], Any], Callable[[], Any], int] | None = None


class PooledKeys(NamedTuple):
    """`BlockSummaries` of the whole blocks, and a copy of the other keys, each after `_PADDING`."""

    values: Tensor
    counts: Tensor
    rest: Tensor  # [B or 1, Hkv, fewer keys than a block, D], padded with the keys before them
    kept: Tensor | None = None  # bool [B, Lk], unpadded: the key mask that they were pooled under

    def length(self, width: int) -> int:
        return (self.values.shape[2] - _PADDING) * width + self.rest.shape[2] - _PADDING


def summarise(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, previous: PooledKeys | None
) -> PooledKeys:
    """`k` and `kept` are the whole cache or, if shorter than `previous`, only its new part."""
    if dispatch.custom_ops_unavailable():
        found = dispatch.call_outside_dynamo(summarise, k, kept, width, bounds, previous)
        return PooledKeys(*found)
    backend = _backends.name_for(k)
    if not tracing.is_compiling():
        return _extend(k, kept, width, bounds, backend, previous)
    found = _summarise_operator(k, kept, width, bounds, backend, to_list(previous))
    fields: Any = [*found, None][:4]
    return PooledKeys(*fields)


def to_list(pooled: PooledKeys | None) -> list[Tensor]:
    """The form that custom ops take and return."""
    return [] if pooled is None else [x for x in pooled if x is not None]


def for_selection(
    pooled: PooledKeys, k: Tensor, options: AttentionOptions, config: TopKConfig, backend: str
) -> BlockSummaries | None:
    """Checks `pooled` against `k`. A block that was pooled under another mask gets a count of -1.

    Returns None where only a synchronization with the device could compare the masks.
    """
    (values, counts, rest, kept), width, last = pooled, config.width, _verified
    key_mask: Any = options.key_mask
    if kept is not None and not (key_mask is not None and _is_on_host(key_mask)):
        return None
    if not (last and last[0]() is rest and last[1]() is k and last[2] == tracing.write_count(k)):
        # In a preallocated cache, the newest keys lie at the queries' position.
        distances = options.distances
        starts = (-distances).tolist() if distances is not None and _is_on_host(distances) else []
        _require_current(pooled, k, width, config.bounds, backend, starts or [-options.distance])
    count = counts.shape[1] - _PADDING
    values, counts = values.narrow(2, _PADDING, count), counts.narrow(1, _PADDING, count)
    values = values if values.dtype is acc_dtype(k.dtype) else values.to(acc_dtype(k.dtype))
    # With no mask then, any key that is masked now shows in its block's count.
    if kept is None or (kept.numpy() == key_mask.numpy()).all():  # NumPy is faster for bools
        return BlockSummaries(values, counts)
    changed = (kept != key_mask)[:, : count * width]
    counts = torch.where(changed.reshape(len(changed), count, width).any(-1), -1, counts)
    return BlockSummaries(values.expand(len(counts), -1, -1, -1), counts)


def _extend(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str, old: PooledKeys | None
) -> PooledKeys:
    global _verified
    if old is None:
        values, counts = _pool(k, kept, width, bounds, backend)
        count = _PADDING + k.shape[2] % width
        rest = _padded(k[:, :, -count:], 2)[:, :, -count:].clone()
        kept = None if kept is None else kept.clone()  # the caller may write to it
        return PooledKeys(_padded(values, 2), _padded(counts, 1), rest, kept)
    length, cache = old.length(width), k
    if k.shape[2] >= length:
        _require_current(old, k, width, bounds, backend, [length - 1])
        k = k.narrow(2, length, k.shape[2] - length)
        kept = None if kept is None else kept[:, length:]
    if kept is not None or old.kept is not None:
        kept = _cat(_or_ones(old.kept, k, length), _or_ones(kept, k, k.shape[2]), 1)
    values, counts, rest = old.values, old.counts, torch.cat([old.rest, k], 2)
    if rest.shape[2] - _PADDING >= width or (kept is not None and len(kept) != len(counts)):
        keys, done = rest[:, :, _PADDING:], length // width * width
        new = _pool(keys, None if kept is None else kept[:, done:], width, bounds, backend)
        values, counts = _cat(values, new.values, 2), _cat(counts, new.counts, 1)
        rest = rest[:, :, keys.shape[2] // width * width :].clone()
    if cache.shape[2] > length and not cache.is_inference():  # which has no version counter
        _verified = weakref.ref(rest), weakref.ref(cache), tracing.write_count(cache)
    return PooledKeys(values, counts, rest, kept)


def _require_current(
    pooled: PooledKeys, k: Tensor, width: int, bounds: bool, backend: str, recent: list[int]
) -> None:
    """Raises if a sample of `k` differs from the keys that were pooled.

    The sample is the keys after the whole blocks, the blocks at the `recent` positions, and blocks
    spread over the cache. Those move as it grows, so an edit that one step misses is found later.
    """
    values, counts, rest, kept = pooled
    is_on_host, count = backend == "cpu" or _is_on_host(k), values.shape[2] - _PADDING
    if not is_on_host and (kept is not None or blocks.is_export_or_ipu_trace()):
        return  # selection then pools `k` itself
    done, extra = count * width, rest.shape[2] - _PADDING
    is_step = kept is None and recent == [done + extra - 1] and k.shape[2] <= done + extra + 1
    is_quick = is_step and done > _LONG and k.dtype is rest.dtype
    may_suffice = is_quick and is_on_host and _PADDING + extra >= _ENOUGH_EQUAL
    if may_suffice and torch.equal(k.narrow(2, done - _PADDING, _PADDING + extra), rest):
        return
    now, then = k.narrow(2, done, extra), rest.narrow(2, _PADDING, extra)
    if kept is not None:  # a masked slot may have been filled since
        now, then = (torch.where(kept[:, None, done:, None], x, 0) for x in (now, then))
    _require_equal(now, then, k.dtype != rest.dtype, is_on_host)
    if (is_quick and extra >= _ENOUGH_EQUAL) or not (count and k.numel()):
        return
    anchors = {min(max(position // width, 0), count - 1) for position in recent}
    step = -(-count // max(2, _SAMPLED_KEYS // width)) if done > _LONG else 1
    picks: Any = slice(max(anchors) % step, count, step)
    if kept is not None:  # the last block of each sequence, before any padding
        anchors.update(counts[:, _PADDING:].cumsum(1).argmax(1).tolist())
    if step > 1 and is_on_host and (len(anchors) > 1 or width < 16):
        near = {max(n - back, 0) for n in anchors for back in range(-(-16 // width))}
        picks = sorted(near.union(range(count)[picks]))
    features = min(_CHECKED_FEATURES, k.shape[3])
    keys = k[:, :, :done, :features].unflatten(2, (count, width))[:, :, picks].flatten(2, 3)
    if kept is not None:
        kept = kept[:, :done].unflatten(1, (count, width))[:, picks].flatten(1)
    then = values.narrow(2, _PADDING, count)[:, :, picks]
    then = then.unflatten(3, (2, -1))[..., :features].flatten(3) if bounds else then[..., :features]
    now = _pool(keys, kept, width, bounds, backend).values
    _require_equal(now, then, k.dtype != rest.dtype, is_on_host)


def _require_equal(now: Tensor, then: Tensor, was_cast: bool, is_on_host: bool) -> None:
    """Up to rounding. A NaN in `now` says nothing of the key that was there."""
    if now.numel() and (was_cast or not is_on_host or not torch.equal(now, then)):
        scale = then.nan_to_num(0, 0, 0).abs().amax((2, 3), keepdim=True)
        is_close = (now - then).abs() <= scale * (2**-5 if was_cast else 1e-4)
        tracing.require(is_close | (now == then) | now.isnan(), _STALE)


def _is_on_host(x: Tensor) -> bool:
    return x.is_cpu and tracing.may_branch_on(x)


def _pool(k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str) -> BlockSummaries:
    return (_backends.load("cpu") if backend == "cpu" else topk).summarise(k, kept, width, bounds)


def _padded(x: Tensor, dim: int) -> Tensor:
    return torch.cat([x.new_zeros((*x.shape[:dim], _PADDING, *x.shape[dim + 1 :])), x], dim)


def _or_ones(kept: Tensor | None, k: Tensor, length: int) -> Tensor:
    return k.new_ones((k.shape[0], length), dtype=torch.bool) if kept is None else kept


def _cat(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """`torch.cat`, which also broadcasts a batch of 1."""
    if first.shape[0] == second.shape[0]:
        return torch.cat([first, second], dim)
    batch = max(len(first), len(second))
    return torch.cat([x.expand(batch, *x.shape[1:]) for x in (first, second)], dim)


def _fake(k: Tensor, kept: Any, width: int, bounds: bool, backend: str, old: Any) -> list[Tensor]:
    _, heads, length, head_dim = k.shape
    if old and length < PooledKeys(*old).length(width):
        length += PooledKeys(*old).length(width)
    masks = [x for x in (kept, *old[3:]) if x is not None]
    batch, count = max(x.shape[0] for x in [k, *masks]), _PADDING + length // width
    return [
        k.new_empty((batch, heads, count, head_dim * (1 + bounds)), dtype=acc_dtype(k.dtype)),
        k.new_empty((batch, count), dtype=torch.int64),
        k.new_empty((k.shape[0], heads, _PADDING + length % width, head_dim)),
        *(x.new_empty((batch, length)) for x in masks[:1]),
    ]


@custom_op(_fake)
def _summarise_operator(
    k: Tensor, kept: Tensor | None, width: int, bounds: bool, backend: str, old: list[Tensor]
) -> list[Tensor]:
    results = _extend(k, kept, width, bounds, backend, PooledKeys(*old) if old else None)
    return [x.clone(memory_format=torch.contiguous_format) for x in to_list(results)]
