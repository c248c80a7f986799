"""The port of PopLibs' `bsCreateMaskTensor`: triangular masks for the blocks on the diagonal."""

from __future__ import annotations

import cmath
import contextlib
import enum
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _native
from ._layout import bitmask, from_mask, limits
from ._layout.builder import IndexBuilder
from ._layout.index import BlockIndex, Geometry
from ._utils import checks

__all__ = ["MaskTensor", "SubBlockMask", "create_mask_tensor"]


class SubBlockMask(enum.Enum):
    """Which side of the diagonal is masked. The diagonal itself is always kept.

    Attributes:
        NONE: Masks nothing.
        ZERO_UPPER_TRIANGLE: Keeps `j <= i`.
        ZERO_LOWER_TRIANGLE: Keeps `j >= i`.

    Examples:
        >>> layout = ps.Layout.from_block_mask([[1]], 2, ps.SubBlockMask.ZERO_UPPER_TRIANGLE)
        >>> layout.to_dense_mask().tolist()
        [[True, False], [True, True]]
    """

    NONE = 0
    ZERO_UPPER_TRIANGLE = 1
    ZERO_LOWER_TRIANGLE = 2


class MaskTensor(NamedTuple):
    """The result of `create_mask_tensor`.

    Attributes:
        diag_blocks: The storage index of each stored block that touches the diagonal.
        tiles: `[n, height, width]`: one for each distinct offset of a block's top row from its
            left column, in order of first use.
        tile_index: The tile of each entry of `diag_blocks`.
        empty_rows: Bool, for each row of all groups: whether the row has stored blocks, and all
            of their elements in it are masked.

    Examples:
        >>> result = ps.create_mask_tensor([[1, 0], [1, 1]], 2, ps.SubBlockMask.ZERO_UPPER_TRIANGLE)
        >>> result.diag_blocks.tolist(), result.tile_index.tolist()
        ([0, 2], [0, 0])
    """

    diag_blocks: torch.Tensor
    tiles: torch.Tensor
    tile_index: torch.Tensor
    empty_rows: torch.Tensor


def create_mask_tensor(
    sparsity: Any,
    block: checks.Block,
    sub_block_mask: SubBlockMask,
    groups: int = 1,
    masked_value: float = 0.0,
    unmasked_value: float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> MaskTensor:
    """Makes mask tiles for the stored blocks on the diagonal, as PopLibs' `bsCreateMaskTensor`.

    Tiles, indices and errors match PopLibs 3.4 on 200 recorded cases. `empty_rows` differs on
    purpose, in 77 of them. PopLibs lets one block flag a row of which another block keeps
    elements, and compares a row counted from the first group with columns counted within its own.
    Its softmax does not normalize a flagged row. The two agree when the block's width is a multiple
    of its height, and either the upper triangle is masked or there is one group.

    Args:
        sparsity: 0 or 1 for each block: `[groups * R, C]`.
        block: The block size: an int, or `(height, width)`.
        sub_block_mask: The triangle to mask.
        groups: The number of stacked matrices. Each has its own diagonal.
        masked_value: What the tiles hold where they mask.
        unmasked_value: What they hold elsewhere.
        dtype: The tiles' dtype.

    Returns:
        The distinct tiles, and the blocks that use them.

    Raises:
        ValueError: For `SubBlockMask.NONE`, a row count that `groups` does not divide, or a
            stored block wholly within the masked triangle; or if a value overflows `dtype`.

    Examples:
        >>> ps.create_mask_tensor([[1]], 2, ps.SubBlockMask.ZERO_UPPER_TRIANGLE).tiles
        tensor([[[1., 0.],
                 [1., 1.]]])
    """
    stored = checks.numeric_array("sparsity", sparsity, [2])
    block, groups = checks.block(block), checks.integer("groups", groups, 1, limits.MAX_SIDE)
    if len(stored) % groups:
        raise ValueError(f"groups must divide the {len(stored)} rows of sparsity, got {groups}")
    limits.check("the number of rows", len(stored) * block[0], limits.MAX_SIDE)
    rows, cols = len(stored) // groups, stored.shape[1]
    geometry = Geometry((rows * block[0], cols * block[1]), block, groups)
    stored = _checked_blocks(stored.reshape(groups, rows, cols), geometry)
    masked = _element("masked_value", masked_value, dtype)
    unmasked = _element("unmasked_value", unmasked_value, dtype)
    diag_blocks, tiles, tile_index, empty_rows = _port(stored, block, sub_block_mask)
    return MaskTensor(
        torch.from_numpy(diag_blocks),
        torch.where(torch.from_numpy(tiles), unmasked, masked),
        torch.from_numpy(tile_index),
        torch.from_numpy(empty_rows),
    )


def _element(name: str, value: Any, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    with contextlib.suppress(OverflowError, RuntimeError, TypeError, ValueError):
        element = torch.tensor(value, dtype=dtype, device="cpu").reshape(())
        may_round = dtype.is_floating_point or dtype.is_complex
        if element.item() == value or (may_round and not cmath.isinf(element.item())):
            return element
    raise ValueError(f"{name} must be one number that {dtype} holds, got {value!r}")


def _checked_blocks(sparsity: np.ndarray, geometry: Geometry) -> np.ndarray:
    """`[groups, block rows, block columns]` as bool, once its size is known to be allowed."""
    geometry.check()
    from_mask.check_size(sparsity, Geometry(geometry.grid, (1, 1), geometry.groups))
    return checks.booleans("sparsity", sparsity)


def _port(stored: np.ndarray, block: checks.Pair, mask: SubBlockMask) -> tuple[np.ndarray, ...]:
    if not isinstance(mask, SubBlockMask):
        raise TypeError(f"sub_block_mask must be a SubBlockMask, got {mask!r}")
    groups, rows, cols = stored.shape
    offsets = (block[0] + block[1]) // int(np.gcd(*block))
    limits.check_tile_bytes(min(offsets, int(np.count_nonzero(stored))) * block[0] * block[1])
    diag_blocks, tiles, tile_index, empty_rows = _native.create_mask_tiles(
        stored.reshape(groups * rows, cols), *block, mask.value, groups
    )
    return diag_blocks, tiles.view(bool).reshape(-1, *block), tile_index, empty_rows.view(bool)


def _index_from_block_mask(
    stored: np.ndarray, geometry: Geometry, mask: SubBlockMask
) -> BlockIndex:
    stored, builder = _checked_blocks(stored, geometry), IndexBuilder(geometry)
    group, rows, cols = stored.nonzero()
    if mask is SubBlockMask.NONE:
        builder.add_full(group, rows, cols)
    else:
        diag_blocks, tiles, tile_index, _ = _port(stored, geometry.block, mask)
        tile_ids = np.full(len(rows), bitmask.FULL, np.int32)
        tile_ids[diag_blocks] = tile_index
        builder.add_pooled(group, rows, cols, tile_ids, bitmask.pack(tiles))
    return builder.finish()
