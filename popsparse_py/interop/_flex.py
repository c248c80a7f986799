"""FlexAttention's `BlockMask`."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._compat import versions
from .._compat.tracing import dynamo_disable
from .._layout import arithmetic, bitmask, limits
from .._layout.builder import IndexBuilder, reblocked
from .._layout.index import Geometry
from .._utils import checks
from ..layout import Layout, _check_layout

_ELEMENTS_AT_ONCE = 2**22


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
    if not isinstance(block_mask, _flex().BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(block_mask).__name__}")
    if len(block_mask.shape) > 4:
        raise ValueError(f"block_mask must be [B, H, Lq, Lk], got shape {block_mask.shape}")
    batch_size, heads, rows, cols = (1, 1, *block_mask.shape)[-4:]
    geometry = Geometry((rows, cols), checks.block(block_mask.BLOCK_SIZE), heads, heads > 1)
    geometry.check()
    first = 0 if batch is None else checks.integer("batch", batch, 0, batch_size - 1)
    layout = _read_element(block_mask, first, geometry)
    for element in range(1, batch_size if batch is None else 0):
        if _read_element(block_mask, element, geometry) != layout:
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
    flex = _flex()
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


def _flex() -> ModuleType:
    if not versions.HAS_FLEX:
        raise ImportError(f"a BlockMask needs torch 2.6 or later, got {torch.__version__}")
    from torch.nn.attention import flex_attention

    return flex_attention


def kv_blocks(stored: Tensor) -> tuple[Tensor, Tensor]:
    """Flex's form of a bool grid: each row's count, and its columns with the stored ones first."""
    order = (~stored).to(torch.uint8).argsort(dim=-1, stable=True)
    return stored.sum(-1, dtype=torch.int32)[None], order.int()[None]


def _read_list(counts: Tensor, columns: Tensor, element: int, geometry: Geometry) -> np.ndarray:
    """`[3, blocks]`: the head, block row and block column of each listed block."""
    count = counts[(None,) * (3 - counts.dim())][element].cpu().numpy()
    listed = columns[(None,) * (4 - columns.dim())][element].cpu().numpy()
    head, row, place = (np.arange(listed.shape[-1]) < count[..., None]).nonzero()
    row = checks.index_array("the block rows of block_mask", row, geometry.grid[0])
    col = checks.index_array(
        "the kv_indices of block_mask", listed[head, row, place], geometry.grid[1]
    )
    return np.stack([head, row, col])


def _read_element(mask: Any, element: int, geometry: Geometry) -> Layout:
    builder = IndexBuilder(geometry)
    partial = _read_list(mask.kv_num_blocks, mask.kv_indices, element, geometry)
    full = partial[:, :0]
    if mask.full_kv_num_blocks is not None:
        full = _read_list(mask.full_kv_num_blocks, mask.full_kv_indices, element, geometry)
    keys = np.ravel_multi_index(
        tuple(np.hstack([partial, full])), (geometry.groups, *geometry.grid)
    )
    if len(np.unique(keys)) < len(keys):
        raise ValueError("block_mask must list each block once, but it repeats one")
    builder.add_full(*full)
    step = max(1, _ELEMENTS_AT_ONCE // geometry.block_elements)
    for part in arithmetic.slices(partial.shape[1], step):
        head, row, col = partial[:, part]
        builder.add_tiles(head, row, col, _evaluate(mask, element, partial[:, part], geometry))
    return Layout(builder.finish())


def _evaluate(mask: Any, element: int, which: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Packed tiles for `[3, blocks]` from `_read_list`. `mask_mod` sees nothing past the shape."""
    device, (height, width), (rows, cols) = mask.kv_indices.device, geometry.block, geometry.shape
    head, row, col = torch.from_numpy(which).to(device)

    def inside_block(n: Tensor, zero: Tensor, i: Tensor, j: Tensor) -> Tensor:
        i, j = (row[n] * height + i).clamp(max=rows - 1), (col[n] * width + j).clamp(max=cols - 1)
        return mask.mask_mod(zero + element, head[n], i, j)

    kept = _flex().create_mask(inside_block, len(head), 1, height, width, device)
    return bitmask.pack(kept[:, 0].bool().cpu().numpy())
