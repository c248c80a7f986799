"""Steps that choosing by keys and choosing by intervals share."""

from __future__ import annotations

from typing import Iterator

import numpy as np
import torch
from torch import Tensor

from ..._compat import autocast, tracing
from ..interface import AttentionOptions
from . import blocks


def slices(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def by_block(x: Tensor, width: int) -> Tensor:
    """`[..., keys]` as `[..., blocks, width]`, padded with zeros."""
    if x.shape[-1] % width:
        x = torch.cat([x, x.new_zeros(*x.shape[:-1], -x.shape[-1] % width)], -1)
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def sum_by_row(x: Tensor, lists: int, height: int) -> Tensor:
    """`[B, H, queries, blocks]` as `[B, lists, rows, blocks]`."""
    batch, heads, _, count = x.shape
    of_lists = x.reshape(batch, lists, heads // lists, -1, count).sum(2)
    return by_block(of_lists.transpose(2, 3), height).sum(-1).transpose(2, 3)


def by_sign(q: Tensor) -> Tensor:
    """`[..., 2D]`: the parts that meet a block's maxima, and then its minima."""
    return torch.cat([q.masked_fill(q < 0, 0), q.masked_fill(q > 0, 0)], -1)


def products(q: Tensor, rows: Tensor) -> Tensor:
    """Of `[B, H, queries, n]` and `[B or 1, Hkv, rows, n]`."""
    (batch, heads, queries, n), key_heads = q.shape, rows.shape[1]
    stacked = q.reshape(batch, key_heads, heads // key_heads * queries, n)
    with autocast.off(q):
        return (stacked @ rows.transpose(2, 3)).reshape(batch, heads, queries, rows.shape[2])


def centres(own: slice, options: AttentionOptions, keys: int, like: Tensor) -> Tensor:
    """`[B or 1, 1, queries, 1]`: where these queries lie among the keys, from -1 to `keys`."""
    first, end = own.start - int(options.distance), own.stop - int(options.distance)
    if options.distances is not None:
        centre = blocks.arange(first, end, like)[:, None] - options.distances[:, None, None, None]
        return centre.clamp(-1, keys)
    if tracing.running_on_ipu():  # clipped on the host, as an IPU has only 32 bits
        return blocks.constant(np.arange(first, end)[None, None, :, None].clip(-1, keys), like)
    return blocks.arange(first, end, like).view(1, 1, -1, 1).clamp(-1, keys)
