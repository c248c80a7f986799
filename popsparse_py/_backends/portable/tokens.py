"""Masks with an element for each key, for a few queries at a time."""

from __future__ import annotations

from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..._layout.index import BlockIndex
from ..interface import AttentionOptions
from . import blocks, layout_lookup


def kept(index: BlockIndex, queries: slice, like: Tensor) -> Tensor:
    """Bool `[B or 1, H or 1, queries, Lk]`: what the layout keeps of these rows."""
    if blocks.is_export_or_ipu_trace():  # which has no `searchsorted`
        return _kept_as_constant(index, queries, like)
    count, (height, width) = queries.stop - queries.start, index.block
    if layout_lookup.keeps_all(index):
        return like.new_ones((1, 1, count, index.shape[1]), dtype=torch.bool)
    rows = blocks.arange(queries.start, queries.stop, like)[:, None]
    groups = range(index.samples), range(index.groups // index.samples)
    lines = layout_lookup.lines(index, *groups, rows // height)
    tiles = layout_lookup.tiles_at(index, lines, blocks.arange(0, index.grid[1], like))
    places = (rows % height).add(tiles, alpha=height)
    hidden = (
        layout_lookup.hidden_tiles(index, like).view(-1, width).index_select(0, places.flatten())
    )
    return ~hidden.view(*places.shape[:3], -1)[..., : index.shape[1]]


def _kept_as_constant(index: BlockIndex, queries: slice, like: Tensor) -> Tensor:
    (height, width), (rows, cols) = index.block, index.grid
    first, end = queries.start // height, -(-queries.stop // height)
    result = np.zeros((index.groups, end - first, height, cols, width), bool)
    for group, own in enumerate(result):
        offsets = index.row_offsets[group * rows + first : group * rows + end + 1]
        stored = slice(offsets[0], offsets[-1])
        own[np.repeat(np.arange(end - first), np.diff(offsets)), :, index.cols[stored]] = (
            index.kept(stored)
        )
    matrices = result.reshape(index.samples, -1, (end - first) * height, cols * width)
    top = queries.start - first * height
    own = matrices[:, :, top : top + queries.stop - queries.start, : index.shape[1]]
    return blocks.constant(np.ascontiguousarray(own), like)


def in_segment(options: AttentionOptions, queries: slice) -> Tensor:
    """Bool `[B, 1, queries, Lk]`. There must be segments."""
    of_queries, of_keys = cast(Tensor, options.q_segments), cast(Tensor, options.k_segments)
    return of_queries[:, None, queries, None] == of_keys[:, None, None, :]


def visible(index: BlockIndex, options: AttentionOptions, queries: slice, like: Tensor) -> Tensor:
    """As `kept`, with the key mask and the segments."""
    result = kept(index, queries, like)
    if options.key_mask is not None:
        result = result & options.key_mask[:, None, None, :]
    return result if options.k_segments is None else result & in_segment(options, queries)
