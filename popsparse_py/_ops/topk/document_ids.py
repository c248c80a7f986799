"""Turns a pattern's document boundaries into segment ids, so that no block pools two documents."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._backends.portable import blocks
from ..._compat import tracing
from ..._layout.index import BlockIndex
from ..._layout.lowering import Spec
from ..attention.checks import Masks
from ..attention.offsets import Offsets


class Borders(NamedTuple):
    """A document starts at each of the `places`, and at each multiple of one of the `periods`."""

    places: list[int]
    periods: list[int]


def borders(specs: Sequence[Spec]) -> Borders | None:
    """Returns None if segment ids cannot express them: they differ by head, or are under | or ~."""
    found = []
    for spec in specs:
        places, periods = [], []
        for part in spec.parts if spec.name == "&" else (spec,):
            if part.name == "documents":
                places.append(0)
                for length in part.arguments[0]:
                    places.append(places[-1] + length)
            elif part.name == "block_diagonal":
                periods.append(part.arguments[0])
            elif _has_documents(part):
                return None
        found.append((places, periods))
    if any(other != found[0] for other in found[1:]):
        return None
    return Borders(*found[0]) if found else Borders([], [])


def _has_documents(spec: Spec) -> bool:
    return spec.name in ("documents", "block_diagonal") or any(map(_has_documents, spec.parts))


def as_segments(
    given: Borders, q: Tensor, index: BlockIndex, starts: Offsets, masks: Masks, width: int
) -> Masks:
    """Returns `masks` with its segments split at the borders that lie inside a key block."""
    (queries, keys), offsets = index.shape, starts.pairs()
    cuts = [_inside_blocks(given, start, keys, width) for _, start in offsets]
    most = max(map(len, cuts))
    if most == 0:
        return masks
    # Documents that share no block may share an id, since the layout still separates them.
    of_queries = [
        own.searchsorted(np.arange(queries) + (row - col), "right")
        for own, (row, col) in zip(cuts, offsets)
    ]
    of_keys = np.empty((len(cuts), keys), np.int64)
    for numbers, own in zip(of_keys, cuts):
        for number, (start, end) in enumerate(zip([0, *own], [*own, keys])):
            numbers[start:end] = number

    def segments(axis: int, numbers: np.ndarray, ids: Tensor | None) -> Tensor:
        if q.is_cpu:
            side = blocks.constant(numbers, q)
        else:  # cached, since a CUDA graph cannot capture a copy from the host
            key = "documents", axis, width, offsets, *map(tuple, given)
            side = blocks.table(index, key, lambda _: numbers, q)
        side = side.expand(q.shape[0], -1)
        side = side.to(torch.int32 if tracing.running_on_ipu() else torch.int64)
        # An odd factor keeps distinct ids distinct, even if the product overflows.
        return side if ids is None else ids.to(side.dtype) * (2 * most + 1) + side

    return masks._replace(
        q_segments=segments(blocks.ROWS, np.array(of_queries), masks.q_segments),
        k_segments=segments(blocks.COLUMNS, of_keys, masks.k_segments),
    )


def _inside_blocks(given: Borders, start: int, keys: int, width: int) -> np.ndarray:
    """The keys at which a document starts but no block does, sorted."""
    found = {place - start for place in given.places}
    for period in given.periods:
        found.update(range(-start % period, keys, period))
    return np.array(sorted(key for key in found if 0 < key < keys and key % width), np.int64)
