"""Reads a closure's variables, which the compiler hides for a function made in traced code."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .tracing import dynamo_disable, is_compiling


def captured(function: Any, name: str) -> Any:
    """If the compiler's internals have moved, this breaks the graph, and is still right."""
    place, cells = function.__code__.co_freevars.index(name), []  # type: ignore[var-annotated]
    if is_compiling():
        torch._dynamo.comptime.comptime(_fill_cells)
    return cells[place] if cells else _read(function, place)


@dynamo_disable
def _read(function: Any, place: int) -> Any:
    return function.__closure__[place].cell_contents


def _fill_cells(context: Any) -> None:
    """Runs in the compiler, on its own records of the locals of `captured`."""
    with contextlib.suppress(AttributeError):
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        function, cells = tracer.symbolic_locals["function"], tracer.symbolic_locals["cells"]
        cells.items.extend(
            [tracer.output.side_effects.load_cell(x) for x in function.closure.items]
        )
