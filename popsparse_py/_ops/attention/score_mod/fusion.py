"""Recognises the programs that the fused kernels can run as options of attention.

Those are `outer * tanh(inner * score) + bias`, with or without the `tanh`, where `inner` and
`outer` are numbers, and `bias` depends on the head and on the distance from query to key alone.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch import Tensor

from .... import _backends
from ...._backends.interface import AttentionOptions, acc_dtype
from ...._backends.portable.program import (
    NUMBER,
    SCORE,
    VALUE,
    Argument,
    Program,
    Step,
)
from ...._layout.index import BlockIndex
from ... import dispatch
from . import distances

_SMALLEST, _LARGEST = 1e-15, 1e15  # of a factor that the kernels can hold, with its inverse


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
    table = distances.tabulate(program, q, index).to(acc_dtype(q.dtype))
    needs_grad = dispatch.needs_grad(table)
    return options._replace(relative_bias=table, relative_bias_requires_grad=needs_grad)


def adds_bias(program: Program) -> bool:
    form = _form_of(program)
    return form is not None and form.has_bias


def _form_of(program: Program) -> _Form | None:
    graph = program.graph
    forms, drifts = {(VALUE, SCORE): _Form()}, distances.drifts(graph)
    for value, step in graph.steps.items():
        if SCORE in graph.reads[value]:
            form = _next_form(step, forms, drifts, program.numbers)
            if form is None:
                return None
            forms[value] = form
    return forms.get(graph.result)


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
    if len(distances.SIGNS.get(name, ())) == 2 and distances.drift(others[0], drifts) == 0:
        return _Form(form.outer * distances.SIGNS[name][places[0]], form.inner, True)
    number = float(numbers[others[0][1]]) if others[0][0] == NUMBER else math.nan
    if name in ("mul", "rmul", "imul"):
        return form._replace(outer=form.outer * number)
    if name in ("div", "truediv", "idiv", "itruediv") and places == [0] and number != 0:
        return form._replace(outer=form.outer / number)
    return None
