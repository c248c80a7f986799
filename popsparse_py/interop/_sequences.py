"""Checks the offsets and pages of `varlen_attn`, and lowers them to a layout."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._compat import handles, tracing
from .._compat.custom_op import custom_op
from .._layout import arithmetic, from_intervals
from .._layout.index import Geometry
from ..layout import Layout
from . import _value_cache

_SIDE = 64  # of a block
_LEAST_SHARING = 4  # queries for each key, below which they are quicker one by one


class Sequences(NamedTuple):
    """The arguments of `varlen_attn` that decide which query attends to which key."""

    cu_seq_q: Tensor
    cu_seq_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None
    max_q: int
    max_k: int
    left: int  # of the window, or -1
    right: int
    queries: int  # in all
    keys: int  # in all, or the pages of the pool
    page_size: int
    samples: int  # the queries are cut into so many batch elements, which share the keys


class RepeatedPage(Exception):
    """A sequence lists one page twice, which no layout can express."""


def layout_of(given: Sequences, pitch: int = 0) -> Layout:
    """A page starts at each multiple of `pitch` among the layout's columns."""
    if tracing.is_compiling():
        return Layout._in_graph(_lower_sequences_operator(*given))
    present = {name: x for name, x in given._asdict().items() if isinstance(x, Tensor)}
    tensors = _value_cache.readable("the offsets of varlen_attn", list(present.values()))
    given = given._replace(**dict(zip(present, tensors)))  # type: ignore[arg-type]
    settings = list(present), given[4:], pitch
    with tracing.disable_tracing_modes():
        return _value_cache.lowered(settings, tensors, lambda: _lower(given, pitch))


@custom_op(lambda *_: torch.empty(1, dtype=torch.int64, device="cpu"))
def _lower_sequences_operator(given: Sequences) -> Tensor:
    return handles.make(layout_of(given)._index)


def _lower(given: Sequences, pitch: int) -> Layout:
    queries = np.diff(_offsets("cu_seq_q", given.cu_seq_q, given.queries, "queries"))
    starts, keys = _keys(given)
    for name, lengths, most in ("max_q", queries, given.max_q), ("max_k", keys, given.max_k):
        if lengths.max(initial=0) > most:
            raise ValueError(f"{name} is {most}, but a sequence has {lengths.max()}")
    sequence, rank = arithmetic.spread(queries)
    length, far = keys[sequence], given.queries + int(keys.max(initial=0))
    position = rank + length - queries[sequence]  # the last query lines up with the last key
    left, right = (far if x < 0 else min(x, far) for x in (given.left, given.right))
    bounds = (x.clip(0, length) + starts[sequence] for x in (position - left, position + right + 1))

    rows = given.queries // given.samples
    is_shared = given.samples > 1 or (queries * keys).sum() >= _LEAST_SHARING * keys.sum()
    height = max(1, min(rows, _SIDE)) if is_shared else 1
    if given.block_table is None:
        cols, width, place = given.keys, _SIDE, lambda sequence, col: col
    else:
        table, unit = _pages(given, keys), np.gcd(given.page_size, pitch)
        cols = max(0, (given.keys - 1) * pitch + given.page_size)
        width = next(n for n in range(_SIDE, 0, -1) if unit % n == 0)

        def place(sequence: np.ndarray, col: np.ndarray) -> np.ndarray:
            page, within = np.divmod(col, given.page_size // width)
            return table[sequence, page] * (pitch // width) + within

    geometry = Geometry((rows, cols), (height, width), given.samples, given.samples > 1)
    index = from_intervals.to_index(from_intervals.Intervals(sequence, *bounds), geometry, place)
    index.samples = given.samples
    return Layout(index)


def _array(x: Any) -> np.ndarray:
    return x.cpu().numpy().astype(np.int64)


def _offsets(name: str, given: Any, total: int, what: str) -> np.ndarray:
    offsets = _array(given)
    falls = np.flatnonzero(np.diff(offsets) < 0)
    if len(falls):
        before, after = offsets[falls[0] :][:2]
        raise ValueError(
            f"{name} must not fall, but goes from {before} to {after} at entry {falls[0] + 1}: "
            "it holds the running sums of the lengths"
        )
    if offsets[0] != 0:
        raise ValueError(f"{name} must start at 0, got {offsets[0]}")
    if offsets[-1] > total:
        raise ValueError(f"{name} ends at {offsets[-1]}, but there are only {total} {what}")
    return offsets


def _keys(given: Sequences) -> tuple[np.ndarray, np.ndarray]:
    """Where each sequence's keys start, which is at 0 in pages, and how many it uses."""
    if given.block_table is None:
        offsets = _offsets("cu_seq_k", given.cu_seq_k, given.keys, "keys")
        starts, room, source = offsets[:-1], np.diff(offsets), "cu_seq_k"
    else:
        count, pages = given.block_table.shape
        starts, room = np.zeros(count, np.int64), np.full(count, pages * given.page_size)
        source = "block_table"
    used = room if given.seqused_k is None else _array(given.seqused_k)
    faults = np.flatnonzero((used < 0) | (used > room))
    if len(faults):
        n = faults[0]
        raise ValueError(f"seqused_k[{n}] is {used[n]}, but {source} gives it 0 to {room[n]} keys")
    return starts, used


def _pages(given: Sequences, keys: np.ndarray) -> np.ndarray:
    """The block table, checked. The entries past a sequence's last page may hold anything."""
    table = _array(given.block_table)
    places = np.arange(table.shape[1])
    is_used = places * given.page_size < keys[:, None]
    faults = np.argwhere(is_used & ((table < 0) | (table >= given.keys)))
    if len(faults):
        row, col = faults[0]
        raise ValueError(
            f"block_table[{row}, {col}] is {table[row, col]}, "
            f"outside the pool of {given.keys} pages"
        )
    if (np.diff(np.sort(np.where(is_used, table, -1 - places))) == 0).any():
        raise RepeatedPage
    return table
