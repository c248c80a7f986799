"""Chooses blocks of keys by a rule. It has no derivative."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, TopKConfig, acc_dtype
from ..._backends.portable import topk
from ..._compat import autocast, tracing
from ..._compat.custom_op import custom_op
from ...layout import Layout
from ...patterns import Pattern
from .. import dispatch
from ..attention import checks, layout_cache, pattern_args
from ..attention import offsets as positions
from ..attention.offsets import Positions
from ..attention.pattern_args import PatternText
from ..export import keep_kernels
from . import document_ids
from .block_summaries import Summarised, whole_blocks


def choose(
    q: Tensor,
    k: Tensor,
    mask: Any,
    key_mask: Any,
    segment_ids: Any,
    q_offset: Any,
    k_offset: Any,
    rule: TopKConfig,
    summaries: Summarised | None,
) -> Tensor:
    """Checks the arguments as `attention` does."""
    sizes = checks.sizes(q, k, k, has_v=False)
    if summaries is not None and summaries.counts.shape[0] not in (1, sizes.batch):
        raise ValueError(
            f"summaries were made with a key_mask for {summaries.counts.shape[0]} samples, "
            f"but q has {sizes.batch}"
        )
    if autocast.is_on_anywhere():
        q, k = autocast.cast(q, k)
    checks.types(q, k, k)
    checked: Any = checks.mask(mask, sizes)
    starts = positions.check(q_offset, k_offset, q, sizes.queries, sizes.keys, checked, True, True)
    options = checks.options(q, k, sizes, starts, key_mask=key_mask, segment_ids=segment_ids)
    if not dispatch.custom_ops_unavailable():
        return _choose(q, k, checked, starts, options, rule, summaries)
    if tracing.is_exporting() and not isinstance(checked, Layout):
        checked = pattern_args.write(checked)
    return dispatch.call_outside_dynamo(_choose, q, k, checked, starts, options, rule, summaries)


def _choose(
    q: Tensor,
    k: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    starts: Positions,
    options: AttentionOptions,
    rule: TopKConfig,
    summaries: Summarised | None,
) -> Tensor:
    backend = _backends.name_for(q)
    if backend == "portable" and summaries is None and keep_kernels.covers(mask, options, rule):
        return keep_kernels.choose(q, k, mask, starts, options, rule)
    if isinstance(mask, Layout):
        layout = mask
    else:
        layout = layout_cache.lower(mask, q, k, starts, backend, True)
    return indices(q, k, mask, layout, starts, options, rule, summaries, backend)


def indices(
    q: Tensor,
    k: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    layout: Layout,
    starts: Positions,
    options: AttentionOptions,
    rule: TopKConfig,
    summaries: Summarised | None,
    backend: str,
) -> Tensor:
    """int64 `[B, H or Hkv, rows, K]`. Of the options, only the key mask and the segments count."""
    if isinstance(mask, PatternText):
        specs = pattern_args.read(mask)
    else:
        specs = [] if isinstance(mask, Layout) else [pattern._spec for pattern in mask]
    borders = document_ids.borders(specs)
    if borders is None:  # the keys that the layout keeps are at least of the query's own document
        borders, rule = document_ids.Borders([], []), TopKConfig(*rule[:-1], True)
    masks = options.key_mask, options.q_segments, options.k_segments
    numbers = [0 if isinstance(x, Tensor) else x for x in starts]
    tensors = [x if isinstance(x, Tensor) else None for x in starts]
    given: Any = (None, None, None)
    if summaries is not None:
        given = summaries.values, summaries.counts, summaries.kept
    arguments: Any = q.detach(), k.detach(), *masks, *numbers, *tensors, *borders, *given, *rule
    if tracing.is_compiling():
        return _choose_operator(layout._handle, backend, *arguments)
    return _run(layout, backend, *arguments)


def _run(
    layout: Layout,
    backend: str,
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
    q_offset: int,
    k_offset: int,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    places: list[int],
    periods: list[int],
    values: Tensor | None,
    counts: Tensor | None,
    kept: Tensor | None,
    *fields: Any,
) -> Tensor:
    rule = TopKConfig(*fields)
    starts = Positions(
        q_offset if q_offsets is None else q_offsets, k_offset if k_offsets is None else k_offsets
    )
    distance = starts.distance(q)
    options = AttentionOptions(
        key_mask=key_mask,
        q_segments=q_segments,
        k_segments=k_segments,
        distance=0 if isinstance(distance, Tensor) else distance,
        distances=distance if isinstance(distance, Tensor) else None,
    )
    if places or periods:
        borders = document_ids.Borders(places, periods)
        options = document_ids.as_segments(borders, q, layout._index, starts, options, rule.width)
    summaries = None
    if values is not None and counts is not None:
        values = values.to(acc_dtype(q.dtype))
        summaries = whole_blocks(values, counts, kept, key_mask, rule.width)
    kernels = _backends.load("cpu") if backend == "cpu" else topk
    return kernels.choose(q, k, layout._index, options, rule, summaries)


def _empty_indices(layout: Tensor, backend: str, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    rule = TopKConfig(*rest[-len(TopKConfig._fields) :])
    rows, blocks = (
        (q.shape[2] + rule.height - 1) // rule.height,
        (k.shape[2] + rule.width - 1) // rule.width,
    )
    shape = q.shape[0], (k if rule.shared else q).shape[1], rows, torch.sym_min(rule.blocks, blocks)
    return q.new_empty(shape, dtype=torch.int64)


@custom_op(_empty_indices, TopKConfig)
def _choose_operator(
    layout: Tensor,
    backend: str,
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
    q_offset: int,
    k_offset: int,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
    places: list[int],
    periods: list[int],
    values: Tensor | None,
    counts: Tensor | None,
    kept: Tensor | None,
    *fields: Any,
) -> Tensor:
    masks, offsets = (key_mask, q_segments, k_segments), (q_offset, k_offset, q_offsets, k_offsets)
    arguments: Any = q, k, *masks, *offsets, places, periods, values, counts, kept, *fields
    return _run(Layout._of_handle(layout), backend, *arguments).contiguous()
