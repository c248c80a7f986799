"""`distributed.attention`: fetches the keys that a rank sees, and attends to them there."""

from __future__ import annotations

import itertools
from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor, distributed

from .._backends.interface import AttentionOptions
from .._compat.tracing import dynamo_disable
from .._ops.attention.api import attention as local_attention
from .._ops.attention.checks import without_positions as check_attention
from .._ops.attention.merge import merge_attention
from .._ops.attention.pattern_queries import fingerprint
from ..layout import Layout
from ..patterns import Pattern
from . import _collectives, _visibility
from ._collectives import Route, exchange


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
    """This rank's piece of `attention` over a sequence that is cut into consecutive pieces.

    Every rank of `group` must call this, and then backward, in the same order. `q`, `k`, `v`,
    `key_mask` and `segment_ids` are the rank's own piece, of any length. `scale`, `relative_bias`
    and `sinks` get the gradient from this rank's queries, so sum theirs over the ranks.
    """
    rank = distributed.get_rank(group)
    if rank < 0:
        raise ValueError("group must be one that this process belongs to")
    device = q.device if isinstance(q, Tensor) else torch.device("cpu")
    scoring: Any = {"scale": scale, "softcap": softcap, "relative_bias": relative_bias}
    scoring["dropout_p"] = dropout_p

    def check() -> tuple[Any, tuple[int, dict[str, Any]]]:
        if isinstance(pattern, Layout):
            raise TypeError("pattern must be a Pattern or a list of them, got a Layout")
        masks = {"key_mask": key_mask, "segment_ids": segment_ids}
        checked = check_attention(
            q, k, v, pattern, **masks, **scoring, sinks=sinks, return_lse=return_lse
        )
        if q.shape[2] != k.shape[2]:
            raise ValueError(
                f"q and k must be one piece of a sequence, got {q.shape[2]} and {k.shape[2]} tokens"
            )
        return checked, (q.shape[2], _what_must_agree(*checked))

    checked, reports = _collectives.on_every_rank(check, group, device)
    _collectives.require_alike([settings for _, settings in reports])
    q, k, v, patterns, options = checked
    starts = [0, *itertools.accumulate(length for length, _ in reports)]
    keys = _Keys(patterns, starts, group, device)
    k_spans, v_spans = keys.fetch_vectors(k, v)
    mask_spans = keys.fetch_labels(options.key_mask)
    segment_spans = keys.fetch_labels(options.k_segments)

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
            **scoring,
        )
        for n, span in enumerate(keys.spans)
    ]
    if is_whole:
        return parts[0]
    out, lse = merge_attention(*zip(*parts))
    if options.sinks is not None:  # a sink is one more part, whose values are zero
        of_sinks = options.sinks[:, None].expand_as(lse)
        out, _ = merge_attention([out, torch.zeros_like(out)], [lse, of_sinks])
    return (out, lse) if return_lse else out


def _what_must_agree(
    q: Tensor, k: Tensor, v: Tensor, patterns: Sequence[Pattern], options: AttentionOptions
) -> dict[str, Any]:
    def shape(x: Tensor) -> str:
        return f"[{x.shape[0]}, {x.shape[1]}, length, {x.shape[3]}]"

    scale = options.scale if options.scale_tensor is None else options.scale_tensor.item()
    table = options.relative_bias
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
        "whether there is a key_mask": options.key_mask is not None,
        "the dtype of segment_ids": None
        if options.k_segments is None
        else options.k_segments.dtype,
        "whether k or v needs a gradient": torch.is_grad_enabled()
        and (k.requires_grad or v.requires_grad),
    }


class _Keys:
    """The spans of keys that this rank attends to, and the traffic that fills them."""

    def __init__(
        self, patterns: Sequence[Pattern], starts: list[int], group: Any, device: torch.device
    ) -> None:
        """`starts` has the first position of each rank, and then the length of the sequence."""
        rank = distributed.get_rank(group)
        self._own = range(starts[rank], starts[rank + 1])

        def search() -> tuple[_visibility.Visible, list[int]]:
            visible = _visibility.find(patterns, self._own, starts[-1])
            return visible, np.diff(visible.foreign.searchsorted(starts)).tolist()

        visible, wishes = _collectives.on_every_rank(search, group, device)
        self._foreign, self.spans = visible.foreign, visible.spans
        self._route = Route([counts[rank] for counts in wishes], wishes[rank], group)
        self._positions = torch.from_numpy(self._foreign).to(device)
        asked = exchange(self._positions[:, None], self._route.reversed())
        self._asked = asked[:, 0] - self._own.start

    def fetch_vectors(self, k: Tensor, v: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """They travel together, so that backward has one exchange, on every rank."""
        sent = torch.cat([x.index_select(2, self._asked) for x in (k, v)], dim=3)
        keys, values = self._exchange(sent).split([k.shape[3], v.shape[3]], dim=3)
        return self._in_spans(k, keys), self._in_spans(v, values)

    def fetch_labels(self, labels: Tensor | None) -> Sequence[Any]:
        """Each span's part of a `[B, L]`."""
        if labels is None:
            return [None] * len(self.spans)
        own = labels[:, None, :, None]
        spans = self._in_spans(own, self._exchange(own.index_select(2, self._asked)))
        return [span[:, 0, :, 0] for span in spans]

    def _exchange(self, sent: Tensor) -> Tensor:
        """Both are `[B, H, keys, depth]`."""
        batch, heads, count, depth = sent.shape
        rows = exchange(sent.movedim(2, 0).reshape(count, batch * heads * depth), self._route)
        return rows.view(len(rows), batch, heads, depth).movedim(0, 2)

    def _in_spans(self, own: Tensor, received: Tensor) -> list[Tensor]:
        """Each depends on `received` even if it takes none, or backward would skip the exchange."""
        results = []
        for span in self.spans:
            first, end = self._foreign.searchsorted([span.start, span.stop])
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
