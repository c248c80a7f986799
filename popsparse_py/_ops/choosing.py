"""Chooses blocks of keys by a rule. It has no derivative."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _backends
from .._backends.interface import AttentionOptions, BlockSummaries, Rule, accumulator
from .._backends.portable import choice
from .._index.lowering import Spec
from .._torch import autocast, tracing
from .._torch.library import operator
from ..layout import Layout
from ..patterns import Pattern
from . import attention_checks, pattern_layouts, pattern_text, positions, routing
from .pattern_text import PatternText
from .positions import Positions


def choose(
    q: Tensor,
    k: Tensor,
    mask: Any,
    key_mask: Any,
    segment_ids: Any,
    q_offset: Any,
    k_offset: Any,
    rule: Rule,
    summaries: BlockSummaries | None,
) -> Tensor:
    """Checks the arguments as `attention` does."""
    sizes = attention_checks.sizes(q, k, k)
    if autocast.is_on_anywhere():
        q, k = autocast.cast(q, k)
    attention_checks.types(q, k, k)
    checked: Any = attention_checks.mask(mask, sizes)
    starts = positions.check(q_offset, k_offset, q, sizes.queries, sizes.keys, checked, True, True)
    options = attention_checks.options(
        q, k, sizes, starts, key_mask=key_mask, segment_ids=segment_ids
    )
    rule = for_mask(rule, checked)
    if not routing.needs_detour():
        return _choose(q, k, checked, starts, options, rule, summaries)
    if tracing.is_exporting() and not isinstance(checked, Layout):
        checked = pattern_text.write(checked)
    return routing.detour(_choose, q, k, checked, starts, options, rule, summaries)


def for_mask(rule: Rule, mask: Layout | Sequence[Pattern]) -> Rule:
    """Documents that a pattern parts must not sway each other's choices, as with `segment_ids`."""
    if isinstance(mask, Layout) or not any(_has_documents(pattern._spec) for pattern in mask):
        return rule
    return Rule(*rule[:-1], True)


def _has_documents(spec: Spec) -> bool:
    return spec.name in ("documents", "block_diagonal") or any(map(_has_documents, spec.parts))


def _choose(
    q: Tensor,
    k: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    starts: Positions,
    options: AttentionOptions,
    rule: Rule,
    summaries: BlockSummaries | None,
) -> Tensor:
    backend = _backends.name_for(q)
    if not isinstance(mask, Layout):
        mask = pattern_layouts.lower(mask, q, k, starts, backend, True)
    return indices(q, k, mask, starts, options, rule, summaries, backend)


def indices(
    q: Tensor,
    k: Tensor,
    layout: Layout,
    starts: Positions,
    options: AttentionOptions,
    rule: Rule,
    summaries: BlockSummaries | None,
    backend: str,
) -> Tensor:
    """int64 `[B, H or Hkv, rows, K]`. Of the options, only the key mask and the segments count."""
    distance = starts.keys - starts.queries
    distances: Any = (0, distance) if isinstance(distance, Tensor) else (distance, None)
    masks = options.key_mask, options.q_segments, options.k_segments
    given: Any = (None, None) if summaries is None else summaries
    arguments: Any = backend, q.detach(), k.detach(), *masks, *distances, *given, *rule
    if tracing.is_compiling():
        return _choose_operator(layout._handle, *arguments)
    return _run(layout, *arguments)


def _run(
    layout: Layout,
    backend: str,
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
    distance: int,
    distances: Tensor | None,
    values: Tensor | None,
    counts: Tensor | None,
    *fields: Any,
) -> Tensor:
    options = AttentionOptions(
        key_mask=key_mask,
        q_segments=q_segments,
        k_segments=k_segments,
        distance=distance,
        distances=distances,
    )
    summaries = None
    if values is not None and counts is not None:
        summaries = BlockSummaries(values.to(accumulator(q.dtype)), counts)
    kernels = _backends.load("cpu") if backend == "cpu" else choice
    return kernels.choose(q, k, layout._index, options, Rule(*fields), summaries)


def _empty_indices(layout: Tensor, backend: str, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    rule = Rule(*rest[-len(Rule._fields) :])
    rows, blocks = (
        (q.shape[2] + rule.height - 1) // rule.height,
        (k.shape[2] + rule.width - 1) // rule.width,
    )
    shape = q.shape[0], (k if rule.shared else q).shape[1], rows, torch.sym_min(rule.blocks, blocks)
    return q.new_empty(shape, dtype=torch.int64)


@operator(_empty_indices, Rule)
def _choose_operator(
    layout: Tensor,
    backend: str,
    q: Tensor,
    k: Tensor,
    key_mask: Tensor | None,
    q_segments: Tensor | None,
    k_segments: Tensor | None,
    distance: int,
    distances: Tensor | None,
    values: Tensor | None,
    counts: Tensor | None,
    *fields: Any,
) -> Tensor:
    masks = key_mask, q_segments, k_segments
    arguments: Any = backend, q, k, *masks, distance, distances, values, counts, *fields
    return _run(Layout._of_handle(layout), *arguments).contiguous()
