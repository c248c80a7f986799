"""Sorts a selection's lists on their device. No size depends on their values, so nothing waits."""

from __future__ import annotations

import torch
from torch import Tensor

from .arguments import Lists


def _narrow(indices: Tensor, blocks: int) -> Tensor:
    """int32, in which an entry that names no block is -1 or `blocks`."""
    return indices.clamp(-1, blocks).int()


def by_rows(indices: Tensor, blocks: int) -> Lists:
    entries = _narrow(indices, blocks).sort().values.contiguous()
    samples, groups, rows, length = indices.shape
    return Lists(entries, None, samples, groups, rows, length, blocks)


def by_blocks(indices: Tensor, blocks: int) -> Lists:
    samples, groups, rows, length = indices.shape
    named, places = _narrow(indices, blocks).flatten(2).contiguous().sort(stable=True)
    edges = torch.arange(blocks + 1, dtype=torch.int32, device=indices.device)
    offsets = torch.searchsorted(named, edges.repeat(samples, groups, 1), out_int32=True)
    return Lists(places.int().floor_divide_(length), offsets, samples, groups, rows, length, blocks)
