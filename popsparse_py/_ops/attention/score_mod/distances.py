"""Finds the values of a program that depend on head and distance alone, and tabulates them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._backends.interface import acc_dtype
from ...._backends.portable import blocks
from ...._backends.portable.program import (
    CAPTURED,
    HEAD,
    KEY,
    NUMBER,
    QUERY,
    VALUE,
    Argument,
    Graph,
    Program,
    Step,
)
from ...._layout import arithmetic, bitmask
from ...._layout.index import BlockIndex

SIGNS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}
SIGNS.update(iadd=(1, 1), isub=(1, -1), float=(1,), double=(1,))
HALF = torch.float16, torch.bfloat16
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_SLOTS_AT_ONCE = 2**22


def drifts(graph: Graph) -> dict[Argument, int]:
    """By how much values grow when the query and the key both move on by one, where it is known."""
    found = {(VALUE, HEAD): 0, (VALUE, QUERY): 1, (VALUE, KEY): 1}
    for value, step in graph.steps.items():
        own = _next_drift(step, found) if graph.reads[value] else 0
        if own is not None:
            found[value] = own
    return found


def drift(argument: Argument, known: dict[Argument, int]) -> int | None:
    return 0 if argument[0] in (CAPTURED, NUMBER) else known.get(argument)


def _next_drift(step: Step, known: dict[Argument, int]) -> int | None:
    if all(drift(x, known) == 0 for x in step.tensors()):
        return 0
    own: list[Any] = [drift(x, known) for x in step.args]
    if None in own or step.kwargs or step.dtype in HALF:  # which would round a position
        return None
    if step.name in _COMPARISONS:
        return 0 if own[0] == own[1] else None
    signs = SIGNS.get(step.name, ())
    return sum(x * sign for x, sign in zip(own, signs)) if len(signs) == len(own) else None


def tabulate(program: Program, q: Tensor, index: BlockIndex) -> Tensor:
    """`[H or 1, 2R + 1]`: the results for a score of zero, as `relative_bias` orders them.

    They are zero at the distances that the layout does not keep.
    """
    masked = blocks.table(index, _unused_distances, _unused_distances, q)
    reach, (queries, keys) = masked.shape[1] // 2, index.shape
    distances = blocks.arange(-reach, reach + 1, q)[None].clamp(1 - queries, keys - 1)
    rows, heads = (-distances).clamp(min=0), blocks.arange(0, q.shape[1], q)[:, None]
    zero = heads.new_zeros(1, 1)
    inputs = [zero.to(acc_dtype(q.dtype)), zero, heads, rows, rows + distances]
    table = program.run(inputs, lambda: masked)
    return torch.where(masked, table.new_zeros(()), table)


def _unused_distances(index: BlockIndex) -> np.ndarray:
    """Bool `[H or 1, 2R + 1]`: at which distances, from `-R` to `R`, a head keeps nothing."""
    (height, width), heads, queries = index.block, index.groups // index.samples, index.shape[0]
    group, row, col = index.coordinates()
    length = queries + index.shape[1] + height + width
    # Where the lowest diagonal of each block lies in `used`, in which distance 0 has this place.
    origin = queries + height
    starts = group % heads * length + origin + col * width - row * height - (height - 1)
    tiles, starts = np.divmod(
        np.unique((index.tile_ids - np.int64(bitmask.FULL)) * (heads * length) + starts),
        heads * length,
    )
    pool = np.concatenate([bitmask.full(index.block), index.tiles])
    used = np.zeros(heads * length, bool)
    for part in arithmetic.slices(len(tiles), max(1, _SLOTS_AT_ONCE // (height * width))):
        distinct, which = np.unique(tiles[part], return_inverse=True)
        kept = bitmask.unpack(pool[distinct], index.block)
        diagonals = np.zeros((len(distinct), height + width - 1), bool)
        for n in range(height):
            diagonals[:, height - 1 - n :][:, :width] |= kept[:, n]
        block, diagonal = diagonals[which].nonzero()
        used[starts[part][block] + diagonal] = True
    head, place = used.reshape(heads, length).nonzero()
    reach = int(np.abs(place - origin).max(initial=0))
    unused = np.ones((heads, 2 * reach + 1), bool)
    unused[head, place - origin + reach] = False
    return unused
