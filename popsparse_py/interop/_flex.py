"""Conversions between a layout and FlexAttention's `BlockMask`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat import versions
from .._compat.tracing import dynamo_disable
from .._layout import bitmask, limits
from .._layout.builder import reblocked
from .._layout.index import Geometry
from .._ops.attention.score_mod import trace
from .._utils import checks
from ..layout import Layout, _check_layout
from . import _block_mask


@dynamo_disable
def from_flex(block_mask: Any, *, batch: int | None = None) -> Layout:
    """Converts a FlexAttention `BlockMask` to a layout. Needs torch 2.6 or later.

    Args:
        block_mask: Its `mask_mod` is evaluated only inside partial blocks.
        batch: The batch element to read. Required if the elements differ.

    Returns:
        A layout that keeps the same elements in the same blocks, with a group for each head if
        there are several.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.causal(), (256, 256), 128)
        >>> ps.interop.from_flex(ps.interop.to_flex(layout)) == layout
        True
    """
    if not isinstance(block_mask, flex_module().BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    if len(block_mask.shape) > 4:
        raise ValueError(f"block_mask must be [B, H, Lq, Lk], got shape {block_mask.shape}")
    batch_size, heads, rows, cols = (1, 1, *block_mask.shape)[-4:]
    geometry = Geometry((rows, cols), checks.block(block_mask.BLOCK_SIZE), heads, heads > 1)
    geometry.check()
    first = 0 if batch is None else checks.integer("batch", batch, 0, batch_size - 1)
    lists, like = _block_mask.as_arrays(_block_mask.lists_of(block_mask)), block_mask.kv_indices
    program = trace.unpacked(trace.mask_mod(block_mask.mask_mod, like))

    def read(element: int) -> Layout:
        own, block = range(element, element + 1), geometry.block
        return Layout(_block_mask.to_index(lists, block, program, own, geometry, like.device))

    layout = read(first)
    for element in range(1, batch_size if batch is None else 0):
        if read(element) != layout:
            raise ValueError(
                f"a layout serves a whole batch, but element {element} of block_mask differs "
                "from element 0: choose one with batch="
            )
    return layout


@dynamo_disable
def to_flex(
    layout: Layout, *, block: checks.Block | None = None, device: torch.device | str = "cpu"
) -> Any:
    """Converts a layout to a FlexAttention `BlockMask`. Needs torch 2.6 or later.

    Args:
        layout: Its groups become heads.
        block: The mask's block size; by default the layout's. A `BlockMask` lists the empty
            blocks too, so pass 128, FlexAttention's default, for a layout with small blocks.
        device: Where the mask's tensors go.

    Returns:
        A `BlockMask` that keeps the same elements, for any batch size.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.causal(), (256, 256), 64)
        >>> ps.interop.to_flex(layout, block=128).to_dense().tolist()
        [[[[1, 0], [1, 1]]]]
    """
    flex = flex_module()
    _check_layout(layout)
    index = layout._index
    geometry = index.geometry._replace(block=checks.block(layout.block if block is None else block))
    geometry.check()
    limits.check(
        "the blocks of a BlockMask, which lists the empty ones too,",
        geometry.grid_blocks,
        limits.MAX_BLOCKS,
        "; pass a larger block",
    )
    if geometry != index.geometry:
        index = reblocked(index, geometry.block)

    empty, full = 0, 1  # rows of the pool below, ahead of the partial tiles
    height, width = geometry.block
    tile_of_block = np.full((geometry.groups, *geometry.grid), empty, np.int32)
    tile_of_block[index.coordinates()] = index.tile_ids + (full - bitmask.FULL)
    whole = bitmask.full(geometry.block)
    pool = bitmask.unpack(
        np.concatenate([np.zeros_like(whole), whole, index.tiles]), geometry.block
    )
    ids, tiles = torch.from_numpy(tile_of_block).to(device), torch.from_numpy(pool).to(device)
    shared = geometry.groups == 1

    def mask_mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        # Valid outside the partial blocks too, since eager FlexAttention reads only `mask_mod`.
        return tiles[ids[h * 0 if shared else h, i // height, j // width], i % height, j % width]

    return flex.BlockMask.from_kv_blocks(
        *kv_blocks(ids > full),
        *kv_blocks(ids == full),
        BLOCK_SIZE=geometry.block,
        mask_mod=mask_mod,
        seq_lengths=geometry.shape,
    )


def flex_module() -> ModuleType:
    if not versions.HAS_FLEX:
        raise ImportError(f"a BlockMask needs torch 2.6 or later, got {torch.__version__}")
    from torch.nn.attention import flex_attention

    return flex_attention


def kv_blocks(stored: Tensor) -> tuple[Tensor, Tensor]:
    """Flex's form of a bool grid: each row's count, and its columns with the stored ones first."""
    order = (~stored).to(torch.uint8).argsort(dim=-1, stable=True)
    return stored.sum(-1, dtype=torch.int32)[None], order.int()[None]
