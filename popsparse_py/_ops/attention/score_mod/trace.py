"""Traces a `score_mod` or a `mask_mod` into a `Program`, eagerly or within Dynamo.

Every call traces anew, so it sees each variable's present binding, and a backward pass is not
affected by later ones. Dynamo can trace all of this, and then lifts the captured tensors into its
graph and guards the rest.
"""

from __future__ import annotations

import operator
from typing import Any, Callable, NamedTuple, Union

import torch
from torch import Tensor

from ...._backends.interface import acc_dtype
from ...._backends.portable.blocks import is_export_or_ipu_trace
from ...._backends.portable.program import INPUTS, Program
from ...._compat import tracing, versions
from ... import dispatch
from ..offsets import FROM_ZERO, Offsets
from .recorder import BoxingRecorder, Recorder

_forms: list[tuple[Any, ...]] = []  # of the programs in compiled graphs


class PackedProgram(NamedTuple):
    """A program as a custom op's arguments. The numbers stay apart so that they may be symbolic."""

    form: int
    numbers: list[Scalar]
    tensors: list[Tensor]


Scalar = float
Traced = Union[Program, PackedProgram]  # the second comes from Dynamo


def unpacked(program: Traced) -> Program:
    form, numbers, tensors = program
    return Program(_forms[form] if isinstance(form, int) else form, numbers, tensors)


def packed(program: Traced) -> PackedProgram:
    form, numbers, tensors = program
    return PackedProgram(form if isinstance(form, int) else _number_of(form), numbers, tensors)


@tracing.assume_constant_result
def _number_of(form: tuple[Any, ...]) -> int:
    if form not in _forms:
        _forms.append(form)
    return _forms.index(form)


def reads(program: Traced, *inputs: int) -> bool:
    form = program.form  # under `dynamic=True`, a number is symbolic until `index` fixes it
    return _reads(operator.index(form) if isinstance(form, int) else form, inputs)


@tracing.assume_constant_result
def _reads(form: Any, inputs: tuple[int, ...]) -> bool:
    return unpacked(Program(form, [], [])).reads(*inputs)


def score_mod(
    function: Callable[..., Any], q: Tensor, k: Tensor, starts: Offsets = FROM_ZERO
) -> Traced:
    """Traces it. The program counts queries and keys from 0, and adds the offsets itself."""
    if not callable(function):
        raise TypeError(f"score_mod must be a function, got {type(function).__name__}")

    def moved(index: Tensor, batch: Tensor, offset: int, offsets: Tensor | None) -> Tensor:
        if offsets is not None:
            return index + offsets[batch]
        return index + offset if offset else index

    def at_positions(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Any:
        i = moved(i, batch, starts.q_offset, starts.q_offsets)
        return function(score, batch, head, i, moved(j, batch, starts.k_offset, starts.k_offsets))

    return _trace("score_mod", at_positions, k if dispatch.needs_grad(k) else q)


def mask_mod(function: Callable[..., Any], like: Tensor) -> Traced:
    """Traces it on the device of `like`. The program ignores its score."""
    return _trace("mask_mod", lambda score, batch, head, i, j: function(batch, head, i, j), like)


def _trace(name: str, function: Callable[..., Any], like: Tensor) -> Traced:
    if not tracing.is_compiling():
        return _trace_eagerly(name, function, like)
    if versions.HAS_TRACED_MODES and not dispatch.custom_ops_unavailable():
        for kind in Recorder, BoxingRecorder:
            program = _record(kind(name, like.device), function, like)
            if program is not None:
                if not _hides_backward(kind(name, like.device), function, like, program):
                    return packed(program)
                break
    return tracing.uncompiled(_trace_and_pack)(name, function, like)


def _trace_and_pack(name: str, function: Callable[..., Any], like: Tensor) -> PackedProgram:
    """After a graph break, Dynamo may not take the form as a constant, but it takes its number."""
    return packed(_trace_eagerly(name, function, like))


def _trace_eagerly(name: str, function: Callable[..., Any], like: Tensor) -> Program:
    recorder = (Recorder if versions.HAS_INDEXING_IN_MODES else BoxingRecorder)(name, like.device)
    if is_export_or_ipu_trace():
        return recorder.run(function, [like.new_zeros((), dtype=x) for x in _dtypes(like)])
    program = _record(recorder, function, like)
    if program is None:
        raise ValueError(
            f"{name} computes with code that cannot be traced, such as TorchScript or an "
            "extension's function: use torch's own operations"
        )
    return program


def _dtypes(like: Tensor) -> list[torch.dtype]:
    return [acc_dtype(like.dtype), *[torch.int64 for _ in INPUTS[1:]]]


def _record(recorder: Recorder, function: Callable[..., Any], like: Tensor) -> Program | None:
    """Returns None if a step has escaped the recorder.

    Under `vmap` that shows as a captured tensor that is mapped. And outside Dynamo the recorder
    then sees an `autograd.Function` as one step, which keeps its own backward.
    """
    complete = []

    def run(*inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        program = recorder.run(function, list(inputs))
        if any(tracing.is_mapped(x) for x in program.tensors):
            return inputs[0], []
        complete.append(program)
        return inputs[0], program.tensors

    inputs = [torch.zeros(1, dtype=x, device=like.device) for x in _dtypes(like)]
    out_dims: Any = 0, None
    _, captured = torch.vmap(run, out_dims=out_dims)(*inputs)
    return Program(complete[0].form, complete[0].numbers, list(captured)) if complete else None


def _hides_backward(
    recorder: Recorder, function: Callable[..., Any], like: Tensor, program: Program
) -> bool:
    """Whether it applies an `autograd.Function`, whose forward alone Dynamo runs under `vmap`.

    With a gradient, Dynamo treats one as a unit, and so the trace differs.
    """
    if recorder.name != "score_mod" or not dispatch.needs_grad(like, *program.tensors):
        return False
    score_dtype, *others = _dtypes(like)
    inputs = [like[:0].sum(dtype=score_dtype), *[like.new_zeros((), dtype=x) for x in others]]
    return _number_of(recorder.run(function, inputs).form) != _number_of(program.form)
