"""Top-k block selection: its choice of backend and its custom op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, TopKConfig
from ..._backends.portable import blocks, topk, topk_contiguous
from ..._compat import handles, tracing
from ..._compat.custom_op import custom_op
from ...layout import Layout
from .. import dispatch
from ..attention import layout_cache
from ..attention.checks import Masks
from ..attention.offsets import Offsets
from ..export import keep_kernels
from . import block_summaries, document_ids
from .block_summaries import PooledKeys
from .document_ids import Borders


def choose(
    q: Tensor, k: Tensor, mask: Any, masks: Masks, starts: Offsets, config: TopKConfig, pooled: Any
) -> Tensor:
    """`TopK.choose`, after its checks. `mask` is a layout or patterns."""
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(choose, q, k, mask, masks, starts, config, pooled)
    backend = _backends.name_for(q)
    if backend != "cpu":
        if blocks.is_export_or_ipu_trace():  # which may be unable to raise if they are stale
            pooled = None
        if keep_kernels.is_on() and not keep_kernels.calls_function(mask):
            return keep_kernels.choose(q, k, mask, starts, masks, config)
    layout = layout_cache.lower(mask, q, k, starts, backend, True)
    return block_indices(layout, backend, q, k, mask, masks, starts, config, pooled)


def block_indices(
    layout: Layout,
    backend: str,
    q: Tensor,
    k: Tensor,
    mask: Any,
    masks: Masks,
    starts: Offsets,
    config: TopKConfig,
    pooled: PooledKeys | None,
) -> Tensor:
    """Returns int64 `[B, H or Hkv, rows, K]`. `layout` is `mask`, lowered."""
    borders = document_ids.borders([] if isinstance(mask, Layout) else [x._spec for x in mask])
    if borders is None:  # pool only the keys that the layout keeps, which are of one document
        borders, config = Borders([], []), TopKConfig(*config[:-1], True)
    if tracing.running_on_ipu() and any(x is not None for x in masks):
        # An IPU cannot raise when a mask arrives, so the budget must hold for any padding.
        needed = min(config.safe_blocks(), -(-k.shape[2] // config.width))
        if config.blocks < needed:
            raise ValueError(
                "under PopTorch, the TopK budget must hold the first and local keys wherever "
                f"key_mask or segment_ids put them: raise keys to {needed * config.width}, or "
                "lower first or local"
            )
    q, k = q.detach() if q.requires_grad else q, k.detach() if k.requires_grad else k
    if not tracing.is_compiling():
        return _run(layout._index, backend, q, k, pooled, (masks, starts, borders, config))
    arguments = block_summaries.to_list(pooled), *masks, *starts, *borders, *config
    return _choose_operator(layout._handle, backend, q, k, *arguments)


def _run(index: Any, backend: str, q: Tensor, k: Tensor, pooled: Any, records: Any) -> Tensor:
    masks, starts, borders, config = records
    if borders.places or borders.periods:
        masks = document_ids.as_segments(borders, q, index, starts, masks, config.width)
    distance, distances = starts.distance(q)
    options = AttentionOptions(distance=distance, distances=distances, **masks._asdict())
    if pooled is not None:
        pooled = block_summaries.for_selection(pooled, k, options, config, backend)
    if backend == "cpu":
        return _backends.load("cpu").choose(q, k, index, options, config, pooled)
    is_contiguous = q.numel() and topk_contiguous.applies(index, options, config)
    module = topk_contiguous if is_contiguous else topk
    return module.choose(q, k, index, options, config, pooled)


def fake_indices(q: Tensor, k: Tensor, config: TopKConfig) -> Tensor:
    rows = (q.shape[2] + config.height - 1) // config.height
    count = (k.shape[2] + config.width - 1) // config.width
    groups, budget = (k if config.shared else q).shape[1], torch.sym_min(config.blocks, count)
    return q.new_empty((q.shape[0], groups, rows, budget), dtype=torch.int64)


@custom_op(lambda layout, backend, q, k, *rest: fake_indices(q, k, rest[-1]))
def _choose_operator(
    layout: Tensor,
    backend: str,
    q: Tensor,
    k: Tensor,
    pooled: list[Tensor],
    masks: Masks,
    starts: Offsets,
    borders: Borders,
    config: TopKConfig,
) -> Tensor:
    known, records = PooledKeys(*pooled) if pooled else None, (masks, starts, borders, config)
    return _run(handles.resolve(layout), backend, q, k, known, records).contiguous()
