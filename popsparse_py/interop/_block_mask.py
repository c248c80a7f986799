"""Lowers FlexAttention's `BlockMask` to a layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._backends.portable import blocks
from .._backends.portable.program import BATCH, HEAD, Program
from .._compat import autocast, handles, tracing
from .._compat.custom_op import custom_op
from .._layout import arithmetic, bitmask, limits
from .._layout.arithmetic import Pair
from .._layout.builder import IndexBuilder
from .._layout.index import BlockIndex, Geometry
from .._ops import dispatch
from .._ops.attention.score_mod import trace
from .._ops.attention.score_mod.trace import PackedProgram, Traced
from .._utils import checks
from ..layout import Layout
from . import _value_cache

_ELEMENTS_AT_ONCE = 2**20
_SIDE, _LEAST_SIDE = 64, 16  # of the blocks into which larger ones are cut


class BlockLists(NamedTuple):
    """What a `BlockMask` lists, and for which sizes it is wanted."""

    lists: list[Tensor]  # the counts and the columns of the partial blocks, then of any full ones
    block: list[int]
    sizes: list[int]  # B, H, Lq and Lk


def lists_of(block_mask: Any) -> list[Tensor]:
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    return lists


def for_attention(mask: BlockLists, mask_mod: Traced) -> Layout:
    """The layout, with groups only for the batch elements and heads that may differ."""
    if dispatch.custom_ops_unavailable():
        return tracing.uncompiled(for_attention)(mask, mask_mod)
    if tracing.is_compiling():
        captured = [x.detach() for x in mask_mod.tensors]
        fields = *mask, trace.packed(mask_mod).form, mask_mod.numbers, captured
        return Layout._in_graph(_lower_block_mask_operator(*fields))
    program = trace.unpacked(mask_mod)
    what = "a BlockMask's lists, and the tensors that its mask_mod captures,"
    lists, captured = (_value_cache.readable(what, x) for x in (mask.lists, program.tensors))
    mask, program = mask._replace(lists=lists), program._replace(tensors=captured)
    settings = mask.block, mask.sizes, program.form, repr(program.numbers)
    settings += (torch.get_default_dtype(),)  # type: ignore[assignment]
    with tracing.disable_tracing_modes(), torch.no_grad():
        return _value_cache.lowered(settings, lists + captured, lambda: _lower(mask, program))


@custom_op(lambda *_: torch.empty(1, dtype=torch.int64, device="cpu"))
def _lower_block_mask_operator(mask: BlockLists, mask_mod: PackedProgram) -> Tensor:
    return handles.make(for_attention(mask, mask_mod)._index)


def _lower(mask: BlockLists, program: Program) -> Layout:
    batch, heads, *shape = mask.sizes
    lists = as_arrays(mask.lists)
    counts = []
    for axis, name, size, position in (0, "batch", batch, BATCH), (1, "heads", heads, HEAD):
        own = max(x.shape[axis] for x in lists)
        if 1 < own < size:
            raise ValueError(f"block_mask has {own} for its {name}, but query has {size}")
        is_shared = all((x == x.take([0], axis)).all() for x in lists if x.shape[axis] > 1)
        counts.append(1 if is_shared and not program.reads(position) else max(size, 1))
    height, width = map(_side, checks.block(mask.block, "BLOCK_SIZE"), shape)
    groups = counts[0] * counts[1]
    geometry = Geometry((shape[0], shape[1]), (height, width), groups, groups > 1)
    listed = mask.block[0], mask.block[1]
    index = to_index(lists, listed, program, range(counts[0]), geometry, mask.lists[0].device)
    index.samples = counts[0]
    return Layout(index)


def _side(listed: int, length: int) -> int:
    """Smaller blocks than FlexAttention's leave a `score_mod` fewer masked scores."""
    if listed >= length:
        return max(1, min(length, _SIDE))
    return next((n for n in range(_SIDE, _LEAST_SIDE - 1, -1) if listed % n == 0), listed)


def as_arrays(lists: list[Tensor]) -> list[np.ndarray]:
    """Counts as `[B, H, rows]`, and columns as `[B, H, rows, n]`."""
    for counts, columns in zip(lists[::2], lists[1::2]):
        for x in counts, columns:
            checks.integers("the lists of block_mask", x)
        if not 2 <= columns.dim() <= 4 or counts.shape != columns.shape[:-1]:
            raise ValueError(
                "block_mask must have counts [B, H, rows] and indices [B, H, rows, n], "
                f"got {tuple(counts.shape)} and {tuple(columns.shape)}"
            )
    return [x[(None,) * (3 + n % 2 - x.dim())].cpu().numpy() for n, x in enumerate(lists)]


def to_index(
    lists: list[np.ndarray],
    listed: Pair,
    mask_mod: Program,
    batch: range,
    geometry: Geometry,
    device: torch.device,
) -> BlockIndex:
    """The groups of each element of `batch` in turn, from lists of blocks of the size `listed`.

    As in FlexAttention's kernels, `mask_mod` decides only inside the partial blocks.
    """
    builder, heads = IndexBuilder(geometry), geometry.groups // len(batch)
    coarse = geometry._replace(block=listed)
    found = [_read_list(*pair, batch, coarse) for pair in zip(lists[::2], lists[1::2])]
    every = np.hstack(found)
    if every.size:
        keys = np.ravel_multi_index(tuple(every), (geometry.groups, *coarse.grid))
        if len(np.unique(keys)) < len(keys):
            raise ValueError("block_mask must list each block once, but it repeats one")
    partial, *full = (_subdivided(x, coarse, geometry) for x in found)
    for group, row, col in full:
        builder.add_full(group, row, col)
    step = max(1, _ELEMENTS_AT_ONCE // (geometry.block_elements * mask_mod.width()))
    for part in arithmetic.slices(partial.shape[1], step):
        group, row, col = partial[:, part]
        places = batch.start + group // heads, group % heads, row, col
        builder.add_tiles(group, row, col, _evaluate(mask_mod, places, geometry, device))
    return builder.finish()


def _read_list(
    counts: np.ndarray, columns: np.ndarray, batch: range, geometry: Geometry
) -> np.ndarray:
    """`[3, blocks]`: the group, block row and block column of each listed block in the shape."""
    (rows, cols), heads, room = geometry.grid, geometry.groups // len(batch), columns.shape[3]
    if counts.shape[2] < rows:
        raise ValueError(f"block_mask must list {rows} block rows, but it has {counts.shape[2]}")
    own = slice(batch.start, batch.stop) if len(counts) > 1 else slice(1), slice(heads), slice(rows)
    counts = np.broadcast_to(counts[own], (len(batch), heads, rows))
    checks.index_array("the kv_num_blocks of block_mask", counts.ravel(), room + 1)
    line, place = arithmetic.spread(counts.ravel())
    group, row = np.divmod(line, max(rows, 1))
    col = np.broadcast_to(columns[own], (*counts.shape, room))[(*divmod(group, heads), row, place)]
    # A mask that was made for more keys and then cut short still lists their blocks.
    col = checks.index_array("the kv_indices of block_mask", col, max(cols, room))
    return np.stack([group, row, col])[:, col < cols]


def _subdivided(listed: np.ndarray, coarse: Geometry, fine: Geometry) -> np.ndarray:
    """The coordinates of the smaller blocks within the listed ones."""
    down, across = (min(-(-x // y), n or 1) for x, y, n in zip(coarse.block, fine.block, fine.grid))
    limits.check_blocks(listed.shape[1] * down * across)
    within = np.indices((1, down, across)).reshape(3, 1, -1)
    found = (listed[:, :, None] * np.array([1, down, across])[:, None, None] + within).reshape(
        3, -1
    )
    return found[:, (found[1] < fine.grid[0]) & (found[2] < fine.grid[1])]


def _evaluate(
    mask_mod: Program, places: tuple[np.ndarray, ...], geometry: Geometry, device: torch.device
) -> np.ndarray:
    """The packed tiles of the blocks at these places. `mask_mod` sees nothing past the shape."""
    (height, width), (rows, cols) = geometry.block, geometry.shape
    batch, head, row, col = (x[:, None, None] for x in places)
    i = np.minimum(row * height + np.arange(height)[:, None], rows - 1)
    j = np.minimum(col * width + np.arange(width), cols - 1)
    score = torch.zeros(1, 1, 1, device=device)
    with autocast.off(score):
        kept = mask_mod.run([score, *[blocks.constant(x, score) for x in (batch, head, i, j)]])
    if kept.is_floating_point():
        raise TypeError(f"mask_mod must return a bool, got {kept.dtype}")
    (kept,) = _value_cache.readable("the results of mask_mod", [kept])
    return bitmask.pack(kept.bool().expand(len(row), height, width).cpu().numpy())
