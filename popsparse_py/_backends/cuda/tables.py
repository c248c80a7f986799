"""Puts a layout's tables on a device: once, and without waiting for the device."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._index.index import BlockIndex
from ..._torch import tracing
from .. import uploads
from .arguments import Walk

_Arrays = Callable[[BlockIndex], Sequence[np.ndarray]]
_ALIGNMENT = 4  # int32s; Triton compiles anew for a pointer that is not a multiple of 16 bytes


class _Upload:
    """int32 arrays on a device. They go in one copy, as decoding makes a layout for each token."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        starts = np.cumsum([0] + [len(array) + -len(array) % _ALIGNMENT for array in arrays])
        joined = np.zeros(starts[-1], np.int32)
        for start, array in zip(starts.tolist(), arrays):
            joined[start : start + len(array)] = array
        with tracing.unwatched():
            self._whole = uploads.Resident(torch.from_numpy(joined), device)
            self._parts = self._whole.read().split(np.diff(starts).tolist())

    def parts(self) -> Sequence[Tensor]:
        """The arrays, safe to read on the current stream, or in the graph that it is capturing."""
        self._whole.read()
        return self._parts


def _on_device(index: BlockIndex, arrays: _Arrays, device: torch.device) -> Sequence[Tensor]:
    return index.derived((arrays, device), lambda _: _Upload(arrays(index), device)).parts()


def _schedule(offsets: np.ndarray, groups: int) -> np.ndarray:
    return np.argsort(-np.diff(offsets).reshape(groups, -1).sum(axis=0), kind="stable")


def _by_rows(index: BlockIndex) -> Sequence[np.ndarray]:
    offsets, cols, tile_ids, tiles = index.arrays
    return _schedule(offsets, index.groups), offsets, cols, tile_ids, tiles.ravel().view(np.int32)


def _by_columns(index: BlockIndex) -> Sequence[np.ndarray]:
    offsets, rows, order = index.transposition
    tiles = index.transposed_tiles.ravel().view(np.int32)
    return _schedule(offsets, index.groups), offsets, rows, index.tile_ids[order], tiles, order


def _stacked_rows(index: BlockIndex) -> Sequence[np.ndarray]:
    return (index.stacked_rows(),)


def walk(index: BlockIndex, device: torch.device, by_columns: bool = False) -> Walk:
    parts = _on_device(index, _by_columns if by_columns else _by_rows, device)
    schedule, offsets, cols, tile_ids, tiles, *stored = parts
    block_rows, block_cols = index.grid
    return Walk(
        schedule,
        offsets,
        cols,
        stored[0] if by_columns else None,
        tile_ids,
        tiles if len(index.tiles) else None,
        index.groups,
        block_cols if by_columns else block_rows,
    )


def stacked_rows(index: BlockIndex, device: torch.device) -> Tensor:
    """Each block's row, counting through all groups."""
    return _on_device(index, _stacked_rows, device)[0]
