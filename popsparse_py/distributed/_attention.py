"""Context parallelism: each rank fetches the keys that its queries attend to."""

from __future__ import annotations

import functools
import hashlib
import itertools
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, distributed

from .._backends.interface import AttentionOptions
from .._compat.autograd import random_seed
from .._compat.tracing import dynamo_disable
from .._layout import bitmask
from .._ops.attention import checks
from .._ops.attention.api import attention as local_attention
from .._ops.attention.merge import merge_attention
from .._ops.attention.offsets import FROM_ZERO
from .._ops.attention.pattern_queries import calls_function, fingerprint
from ..layout import Layout
from ..patterns import Pattern
from ._collectives import AllToAllPlan, all_to_all, on_every_rank, require_alike

_BLOCK = 64


@dynamo_disable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pattern: Pattern | Sequence[Pattern],
    *,
    group: Any = None,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    scale: float | Tensor | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention over a sequence whose consecutive shards lie on the ranks of a process group.

    Every rank of `group` must call this, and then backward, in the same order. A rank receives only
    the keys and values that the pattern lets its queries attend to.

    Args:
        q: This rank's queries, `[B, H, L, D]`. `L` may differ between ranks.
        k: This rank's keys, `[B or 1, Hkv, L, D]`.
        v: This rank's values, `[B or 1, Hkv, L, Dv]`.
        pattern: A pattern over the whole sequence, or a list of `H` patterns.
        group: The process group. The default is the world.
        key_mask: This rank's shard of the key mask, `[B, L]`.
        segment_ids: This rank's shard of the segment ids, `[B, L]`.
        scale: As for `popsparse_py.attention`. A tensor gets the gradient from this rank's queries
            alone, so sum it over the ranks.
        dropout_p: The dropout probability. Ranks draw independent masks, even from one seed.
        softcap: As for `popsparse_py.attention`.
        relative_bias: As for `popsparse_py.attention`. Sum its gradient over the ranks.
        sinks: As for `popsparse_py.attention`. Sum its gradient over the ranks.
        return_lse: Whether to return the log-sum-exp of each row too.

    Returns:
        This rank's shard of the result, `[B, H, L, Dv]`, or `(out, lse)`.

    Raises:
        ValueError: On every rank, if the ranks disagree on an argument that is not a shard, or if
            another rank has a bad argument.

    Examples:
        >>> import torch.distributed as dist
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> x = torch.randn(1, 2, 100, 8)  # this rank's 100 tokens
        >>> ps.distributed.attention(x, x, x, P.sliding_window(16)).shape
        torch.Size([1, 2, 100, 8])
    """
    rank = distributed.get_rank(group)
    if rank < 0:
        raise ValueError("group must be one that this process belongs to")
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")

    def check() -> tuple[Any, tuple[int, dict[str, Any]]]:
        if isinstance(pattern, Layout):
            raise TypeError("pattern must be a Pattern or a list of them, got a Layout")
        operands = checks.operands(q, k, v)
        keywords = key_mask, segment_ids, None, scale, dropout_p, softcap, relative_bias, sinks
        options = checks.options(*operands[:2], FROM_ZERO, *keywords, return_lse)
        checked: Any = *operands, checks.mask(pattern, q, k), options
        if q.shape[2] != k.shape[2]:
            raise ValueError(
                f"q and k must be one shard of a sequence, got {q.shape[2]} and {k.shape[2]} tokens"
            )
        return checked, (q.shape[2], _what_must_agree(*checked))

    checked, reports = on_every_rank(check, group, device)
    require_alike([settings for _, settings in reports])
    q, k, v, patterns, options = checked
    starts = [0, *itertools.accumulate(length for length, _ in reports)]
    keys = _Keys(patterns, starts, group, device)
    k_spans, v_spans = keys.fetch_vectors(k, v)
    mask_spans = keys.fetch_labels(options.key_mask)
    segment_spans = keys.fetch_labels(options.k_segments)

    # Each call with dropout draws a seed. A rank skips the seeds of the others, so that generators
    # that start equal give independent masks, and stay equal.
    draws = keys.span_counts if options.dropout_p else ()
    for _ in range(sum(draws[:rank])):
        random_seed(device)
    is_whole = len(keys.spans) == 1
    parts = [
        local_attention(
            q,
            k_spans[n],
            v_spans[n],
            pattern,
            key_mask=mask_spans[n],
            segment_ids=None if segment_ids is None else (options.q_segments, segment_spans[n]),
            q_offset=starts[rank],
            k_offset=span.start,
            sinks=sinks if is_whole else None,
            return_lse=return_lse or not is_whole,
            scale=scale,
            dropout_p=dropout_p,
            softcap=softcap,
            relative_bias=relative_bias,
        )
        for n, span in enumerate(keys.spans)
    ]
    for _ in range(sum(draws[rank + 1 :])):
        random_seed(device)
    if is_whole:
        return parts[0]
    out, lse = merge_attention(*zip(*parts))
    if options.sinks is not None:  # a sink is one more part, whose values are zero
        of_sinks = options.sinks[:, None].expand_as(lse)
        out, _ = merge_attention([out, torch.zeros_like(out)], [lse, of_sinks])
    return (out, lse) if return_lse else out


def _digest(x: Tensor | None) -> str | None:
    if x is None:
        return None
    values = (x.detach().cpu().double() + 0.0).numpy().tobytes()  # adding turns -0.0 into 0.0
    return f"hash {hashlib.sha256(values).hexdigest()[:12]}"


def _what_must_agree(
    q: Tensor, k: Tensor, v: Tensor, patterns: Sequence[Pattern], options: AttentionOptions
) -> dict[str, Any]:
    def shape(x: Tensor) -> str:
        return f"[{x.shape[0]}, {x.shape[1]}, length, {x.shape[3]}]"

    scale = options.scale if options.scale_tensor is None else options.scale_tensor.item()
    table, segments = options.relative_bias, options.k_segments
    needs_grad = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    return {
        "the shape of q": shape(q),
        "the shape of k": shape(k),
        "the shape of v": shape(v),
        "the dtype": str(q.dtype),
        "the pattern": fingerprint(patterns),
        "scale": f"{scale:.6g}",  # a number and a float32 tensor of it agree
        "softcap": options.softcap or None,
        "dropout_p": options.dropout_p,
        "the shape of relative_bias": None if table is None else tuple(table.shape),
        "whether there are sinks": options.sinks is not None,
        "the values of relative_bias": _digest(table),
        "the values of sinks": _digest(options.sinks),
        "whether there is a key_mask": options.key_mask is not None,
        "the dtype of segment_ids": None if segments is None else segments.dtype,
        "whether k or v needs a gradient": needs_grad,
    }


class _Keys:
    """The spans of keys that this rank attends to, and the exchanges that fill them."""

    def __init__(
        self, patterns: Sequence[Pattern], starts: list[int], group: Any, device: torch.device
    ) -> None:
        """`starts` has the first position of each rank, and then the length of the sequence."""
        rank = distributed.get_rank(group)
        self._own = range(starts[rank], starts[rank + 1])

        def search() -> tuple[Any, tuple[list[int], int, dict[str, Any]]]:
            # A function may answer differently next time, and cannot be compared but by its values.
            has_function = any(map(calls_function, patterns))
            find = _visible_keys if has_function else _cached_visible_keys
            remote, spans = find(tuple(patterns), self._own, starts[-1])
            rows = _sample_rows(patterns, starts[-1]) if has_function else None
            counts = np.diff(remote.searchsorted(starts)).tolist()
            return (remote, spans), (counts, len(spans), {"the pattern's function": rows})

        (self._remote, self.spans), reports = on_every_rank(search, group, device)
        requests, self.span_counts, settings = zip(*reports)
        require_alike(settings)
        self._plan = AllToAllPlan([counts[rank] for counts in requests], requests[rank], group)
        self._positions = torch.from_numpy(self._remote).to(device)
        asked = all_to_all(self._positions[:, None], self._plan.reversed())
        self._asked = asked[:, 0] - self._own.start

    def fetch_vectors(self, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each span's keys and values. They travel together, so backward has one exchange."""
        sent = torch.cat([x.index_select(2, self._asked) for x in (k, v)], dim=3)
        keys, values = self._exchange(sent).split([k.shape[3], v.shape[3]], dim=3)
        return self._in_spans(k, keys), self._in_spans(v, values)

    def fetch_labels(self, labels: Tensor | None) -> Sequence[Any]:
        """Returns each span's part of a key mask or of segment ids, `[B, L]`."""
        if labels is None:
            return [None] * len(self.spans)
        own = labels[:, None, :, None]
        spans = self._in_spans(own, self._exchange(own.index_select(2, self._asked)))
        return [span[:, 0, :, 0] for span in spans]

    def _exchange(self, sent: Tensor) -> Tensor:
        """`sent` and the result are `[B, H, keys, dim]`."""
        batch, heads, count, dim = sent.shape
        rows = all_to_all(sent.movedim(2, 0).reshape(count, batch * heads * dim), self._plan)
        return rows.view(len(rows), batch, heads, dim).movedim(0, 2)

    def _in_spans(self, own: Tensor, received: Tensor) -> list[Tensor]:
        """Every span depends on `received`, even if unused, or backward would skip the exchange."""
        results = []
        for span in self.spans:
            first, end = self._remote.searchsorted([span.start, span.stop])
            result = own.new_zeros(*own.shape[:2], len(span), own.shape[3])
            result.index_copy_(
                2, self._positions[first:end] - span.start, received[:, :, first:end]
            )
            first, end = max(span.start, self._own.start), min(span.stop, self._own.stop)
            if first < end:
                mine = own.narrow(2, first - self._own.start, end - first)
                result.narrow(2, first - span.start, end - first).copy_(mine)
            results.append(result)
        return results


def _visible_keys(
    patterns: tuple[Pattern, ...], own: range, length: int
) -> tuple[np.ndarray, list[range]]:
    """Returns the other ranks' keys that the queries `own` attend to, and spans that hold all."""
    index = Layout.from_pattern(patterns, (len(own), length), _BLOCK, row_offset=own.start)._index
    is_full = index.tile_ids == bitmask.FULL
    kept = np.zeros((index.grid[1], _BLOCK), bool)
    kept[index.cols[is_full]] = True
    of_tiles = np.asarray(bitmask.unpack(index.tiles, index.block).any(axis=1))
    np.logical_or.at(kept, index.cols[~is_full], of_tiles[index.tile_ids[~is_full]])
    seen = np.flatnonzero(kept)
    remote = seen[(seen < own.start) | (seen >= own.stop)]
    if not len(seen):
        return remote, [range(own.start, own.start)]
    # A gap within a span is filled with zeros, which costs less than one more call and merge
    # unless it is longer than the shard.
    cuts = np.flatnonzero(np.diff(seen) > len(own) + _BLOCK) + 1
    return remote, [range(int(run[0]), int(run[-1]) + 1) for run in np.split(seen, cuts)]


_cached_visible_keys = functools.lru_cache(16)(_visible_keys)


def _sample_rows(patterns: Sequence[Pattern], length: int) -> list[str]:
    """Returns hashes of the mask's first, middle and last rows."""
    return [
        Layout.from_pattern(patterns, (1, length), (1, _BLOCK), row_offset=row)._index.digest[:8]
        for row in (0, length // 2, length - 1)
        if length
    ]
