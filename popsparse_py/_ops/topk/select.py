"""Top-k block selection: its checks, its choice of backend and its custom op."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, TopKConfig
from ..._backends.portable import blocks, topk, topk_contiguous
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
from . import block_summaries, document_ids
from .block_summaries import PooledKeys


def choose(
    q: Tensor,
    k: Tensor,
    mask: Any,
    key_mask: Any,
    segment_ids: Any,
    q_offset: Any,
    k_offset: Any,
    config: TopKConfig,
    pooled: PooledKeys | None,
) -> Tensor:
    """`TopK.choose`. It checks the arguments as `attention` does."""
    sizes = checks.sizes(q, k, k, has_v=False)
    if pooled is not None and pooled.counts.shape[0] not in (1, sizes.batch):
        raise ValueError(
            f"summaries were made with a key_mask for a batch of {pooled.counts.shape[0]}, "
            f"but q has {sizes.batch}"
        )
    if autocast.is_on_anywhere():
        q, k = autocast.cast(q, k)
    checks.types(q, k, k)
    checked: Any = checks.mask(mask, sizes)
    starts = positions.check(q_offset, k_offset, q, sizes.queries, sizes.keys, checked, True, True)
    options = checks.options(q, k, sizes, starts, key_mask=key_mask, segment_ids=segment_ids)
    if not dispatch.custom_ops_unavailable():
        return _choose(q, k, checked, starts, options, config, pooled)
    if tracing.is_exporting() and not isinstance(checked, Layout):
        checked = pattern_args.write(checked)
    return dispatch.call_outside_dynamo(_choose, q, k, checked, starts, options, config, pooled)


def _choose(
    q: Tensor,
    k: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    starts: Positions,
    options: AttentionOptions,
    config: TopKConfig,
    pooled: PooledKeys | None,
) -> Tensor:
    backend = _backends.name_for(q)
    if pooled is not None and blocks.is_export_or_ipu_trace():  # which may not raise if stale
        pooled = None
    if backend == "portable" and pooled is None and keep_kernels.covers(mask, options, config):
        return keep_kernels.choose(q, k, mask, starts, options, config)
    if isinstance(mask, Layout):
        layout = mask
    else:
        layout = layout_cache.lower(mask, q, k, starts, backend, True)
    return indices(q, k, mask, layout, starts, options, config, pooled, backend)


def indices(
    q: Tensor,
    k: Tensor,
    mask: Layout | Sequence[Pattern] | PatternText,
    layout: Layout,
    starts: Positions,
    options: AttentionOptions,
    config: TopKConfig,
    pooled: PooledKeys | None,
    backend: str,
) -> Tensor:
    """Returns int64 `[B, H or Hkv, rows, K]`. Of `options`, it reads only the masks."""
    if isinstance(mask, PatternText):
        specs = pattern_args.read(mask)
    else:
        specs = [] if isinstance(mask, Layout) else [pattern._spec for pattern in mask]
    borders = document_ids.borders(specs)
    if borders is None:  # pool only the keys that the layout keeps, which are of one document
        borders, config = document_ids.Borders([], []), TopKConfig(*config[:-1], True)
    masks = options.key_mask, options.q_segments, options.k_segments
    if tracing.running_on_ipu() and any(x is not None for x in masks):
        _require_safe_budget(config, k.shape[2])
    q, k = (x.detach() if x.requires_grad else x for x in (q, k))
    if not tracing.is_compiling():
        return _run(layout, backend, q, k, masks, starts, borders, pooled, config)
    numbers = [0 if isinstance(x, Tensor) else x for x in starts]
    tensors = [x if isinstance(x, Tensor) else None for x in starts]
    fields = (None, None, None, None) if pooled is None else pooled
    arguments: Any = q, k, *masks, *numbers, *tensors, *borders, *fields, *config
    return _choose_operator(layout._handle, backend, *arguments)


def _require_safe_budget(config: TopKConfig, keys: int) -> None:
    """An IPU cannot raise when a mask arrives, so the budget must hold for any padding."""
    needed = min(config.safe_blocks(), -(-keys // config.width))
    if config.blocks < needed:
        raise ValueError(
            "under PopTorch, the TopK budget must hold the first and local keys wherever key_mask "
            f"or segment_ids put them: raise keys to {needed * config.width}, or lower first or "
            "local"
        )


def _run(
    layout: Layout,
    backend: str,
    q: Tensor,
    k: Tensor,
    masks: tuple[Tensor | None, Tensor | None, Tensor | None],
    starts: Positions,
    borders: document_ids.Borders,
    pooled: PooledKeys | None,
    config: TopKConfig,
) -> Tensor:
    distance, index = starts.distance(q), layout._index
    options = AttentionOptions(
        key_mask=masks[0],
        q_segments=masks[1],
        k_segments=masks[2],
        distance=0 if isinstance(distance, Tensor) else distance,
        distances=distance if isinstance(distance, Tensor) else None,
    )
    if borders.places or borders.periods:
        options = document_ids.as_segments(borders, q, index, starts, options, config.width)
    known = None
    if pooled is not None:
        known = block_summaries.for_selection(pooled, k, options, config, backend)
    if backend == "cpu":
        return _backends.load("cpu").choose(q, k, index, options, config, known)
    is_contiguous = q.numel() and topk_contiguous.applies(index, options, config)
    return (topk_contiguous if is_contiguous else topk).choose(q, k, index, options, config, known)


def _fake(layout: Tensor, backend: str, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    config = TopKConfig(*rest[-len(TopKConfig._fields) :])
    rows = (q.shape[2] + config.height - 1) // config.height
    count = (k.shape[2] + config.width - 1) // config.width
    groups, budget = (k if config.shared else q).shape[1], torch.sym_min(config.blocks, count)
    return q.new_empty((q.shape[0], groups, rows, budget), dtype=torch.int64)


@custom_op(_fake, TopKConfig)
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
    rest: Tensor | None,
    kept: Tensor | None,
    *fields: Any,
) -> Tensor:
    starts = Positions(
        q_offset if q_offsets is None else q_offsets, k_offset if k_offsets is None else k_offsets
    )
    parts: Any = values, counts, rest, kept
    pooled = None if values is None else PooledKeys(*parts)
    masks, borders = (key_mask, q_segments, k_segments), document_ids.Borders(places, periods)
    arguments: Any = q, k, masks, starts, borders, pooled, TopKConfig(*fields)
    return _run(Layout._of_handle(layout), backend, *arguments).contiguous()
