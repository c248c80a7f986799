"""Recognises the programs that the fused kernels can run as options of attention.

Those are `outer * tanh(inner * score) + bias`, with or without the `tanh`, where `inner` and
`outer` are numbers, and `bias` depends on the head and on the distance from query to key alone.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .... import _backends
from ...._backends.interface import AttentionOptions, acc_dtype
from ...._backends.portable import blocks
from ...._backends.portable.program import (
    CAPTURED,
    HEAD,
    KEY,
    NUMBER,
    QUERY,
    SCORE,
    VALUE,
    Argument,
    Program,
    Step,
)
from ...._layout import arithmetic, bitmask
from ...._layout.index import BlockIndex
from ... import dispatch

_SIGNS = {"add": (1, 1), "radd": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}
_SIGNS.update(iadd=(1, 1), isub=(1, -1), float=(1,), double=(1,))
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_SMALLEST, _LARGEST = 1e-15, 1e15  # of a factor that the kernels can hold, with its inverse
_SLOTS_AT_ONCE = 2**22


class _Form(NamedTuple):
    outer: float = 1.0
    inner: float | None = None  # None if there is no tanh
    has_bias: bool = False


def fuse(
    program: Program, options: AttentionOptions, q: Tensor, index: BlockIndex, backend: str
) -> AttentionOptions | None:
    """Returns `options` with the program's effect, or None if they cannot express it."""
    form = _form_of(program)
    if form is None:
        return None
    factor = form.outer * (1 if form.inner is None else form.inner)
    if not all(_SMALLEST < abs(x) < _LARGEST for x in (factor, form.outer)):
        return None
    if factor != 1:
        if options.scale_tensor is not None:
            return None
        options = options._replace(scale=options.scale * factor)
    if options.softcap and (form.inner is not None or form.has_bias):
        return None
    if form.inner is not None:
        options = options._replace(softcap=abs(form.outer))
    if not form.has_bias:
        return options
    if options.relative_bias is not None or backend not in _backends.NATIVE:
        return None
    table = _bias_table(program, q, index)
    needs_grad = dispatch.needs_grad(table)
    return options._replace(relative_bias=table, relative_bias_requires_grad=needs_grad)


def _form_of(program: Program) -> _Form | None:
    graph = program.graph
    forms = {(VALUE, SCORE): _Form()}
    # By how much a value grows when the query and the key both move on by one, if that is known.
    drifts: dict[Argument, int] = {(VALUE, HEAD): 0, (VALUE, QUERY): 1, (VALUE, KEY): 1}
    for value, step in graph.steps.items():
        if SCORE in graph.reads[value]:
            form = _next_form(step, forms, drifts, program.numbers)
            if form is None:
                return None
            forms[value] = form
        else:
            drift = _next_drift(step, drifts) if graph.reads[value] else 0
            if drift is not None:
                drifts[value] = drift
    return forms.get(graph.result)


def _drift(argument: Argument, drifts: dict[Argument, int]) -> int | None:
    return 0 if argument[0] in (CAPTURED, NUMBER) else drifts.get(argument)


def _next_drift(step: Step, drifts: dict[Argument, int]) -> int | None:
    if all(_drift(x, drifts) == 0 for x in step.tensors()):
        return 0
    own: list[Any] = [_drift(x, drifts) for x in step.args]
    if None in own or step.kwargs:
        return None
    if step.name in _COMPARISONS:
        return 0 if own[0] == own[1] else None
    signs = _SIGNS.get(step.name, ())
    return sum(x * sign for x, sign in zip(own, signs)) if len(signs) == len(own) else None


def _next_form(
    step: Step, forms: dict[Argument, _Form], drifts: dict[Argument, int], numbers: list[Any]
) -> _Form | None:
    places = [n for n, x in enumerate(step.args) if x in forms]
    if len(places) != 1 or len(step.args) > 2 or step.kwargs or step.is_detached or step.size >= 0:
        return None
    name, form, others = step.name, forms[step.args[places[0]]], [*step.args]
    del others[places[0]]
    if name == "tanh":
        return _Form(1.0, form.outer) if form.inner is None and not form.has_bias else None
    if not others:
        return None
    if len(_SIGNS.get(name, ())) == 2 and _drift(others[0], drifts) == 0:
        return _Form(form.outer * _SIGNS[name][places[0]], form.inner, True)
    number = float(numbers[others[0][1]]) if others[0][0] == NUMBER else math.nan
    if name in ("mul", "rmul", "imul"):
        return form._replace(outer=form.outer * number)
    if name in ("div", "truediv", "idiv", "itruediv") and places == [0] and number != 0:
        return form._replace(outer=form.outer / number)
    return None


def _bias_table(program: Program, q: Tensor, index: BlockIndex) -> Tensor:
    """The `relative_bias`: what the program makes of a score of zero, at each distance."""
    masked = blocks.table(index, _unused_distances, _unused_distances, q)
    reach, (queries, keys), dtype = masked.shape[1] // 2, index.shape, acc_dtype(q.dtype)
    distances = blocks.arange(-reach, reach + 1, q)[None].clamp(1 - queries, keys - 1)
    rows, heads = (-distances).clamp(min=0), blocks.arange(0, q.shape[1], q)[:, None]
    zero = heads.new_zeros(1, 1)
    table = program.run([zero.to(dtype), zero, heads, rows, rows + distances], lambda: masked)
    return torch.where(masked, 0.0, table.to(dtype))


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
