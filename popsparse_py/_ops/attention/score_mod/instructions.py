"""Translates a program to instructions that the CPU's fused kernel interprets, for a forward pass.

torch computes a table of whatever depends only on the query, the key or their distance, besides
the batch element and the head. The kernel computes the rest in float32, which holds small integers
exactly. A program that needs anything else runs in chunks.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from ...._backends.portable.program import (
    BATCH,
    CAPTURED,
    HEAD,
    KEY,
    LOOKUP,
    NUMBER,
    QUERY,
    SCORE,
    VALUE,
    Argument,
    Program,
    Step,
)
from ...._layout.index import BlockIndex
from . import distances

_PADDING = 64  # `kScorePadding`
_EXACT = 2**24  # the integers up to this are exact in float32
_EXACT_QUOTIENT = 2**22
_LARGEST = torch.finfo(torch.float32).max
_MOST_INSTRUCTIONS = 96
_TYPES = (torch.float32, torch.int64, torch.int32, torch.bool)  # which its arithmetic can mimic
_CASTS = ("to", "type_as", "float", "long", "int", "bool", "detach", "clone", "contiguous")


class Op(enum.IntEnum):
    """`ScoreInstruction::Op`, which describes them."""

    SCORE, CONSTANT, BY_KEY, BY_QUERY, BY_DISTANCE, LOOK_UP, POSITION = range(7)
    ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM = range(7, 13)
    LESS, LESS_OR_EQUAL, UNEQUAL, WHERE, FLOOR, EXP, TANH = range(13, 20)


class Instruction(NamedTuple):
    op: Op
    a: int = 0  # the places of earlier instructions
    b: int = 0
    c: int = 0
    number: float = 0
    table: Tensor | None = None


class _Value(NamedTuple):
    place: int
    bound: float | None = None  # on the magnitude of an integer or a bool; None for a float


class _Unsupported(Exception):
    pass


def translate(program: Program, q: Tensor, index: BlockIndex) -> list[Instruction] | None:
    """Returns None if it cannot. An index out of range makes the score NaN."""
    try:
        return _Translation(program, q, index).finish()
    except (_Unsupported, IndexError, ZeroDivisionError):  # a table covers masked positions too
        return None


def _require(condition: Any) -> None:
    if not condition:
        raise _Unsupported


class _Translation:
    def __init__(self, program: Program, q: Tensor, index: BlockIndex) -> None:
        self._program, self._q, self._index, self._graph = program, q, index, program.graph
        self._drifts = distances.drifts(self._graph)
        self._code: list[Instruction] = []
        self._values: dict[Argument, _Value] = {}
        self._positions: list[_Value] = []  # of the lookups, which are NaN if out of range

    def finish(self) -> list[Instruction]:
        for name, step in self._graph.steps.items():
            if self._table_kind(name) is None:
                _require(step.size < 0)
                self._values[name] = self._step(step)
        result = self._value(self._graph.result)
        for position in self._positions:
            result = self._emit(Op.ADD, result, self._emit(Op.MULTIPLY, position, 0))
        if result.place != len(self._code) - 1 or self._code[-1].op < Op.LOOK_UP:
            self._emit(Op.MULTIPLY, result, 1)  # the last instruction writes the scores
        return self._code

    def _emit(self, op: Op, *operands: Any, number: float = 0, table: Any = None) -> _Value:
        """The operands are values or numbers. The result counts as a float."""
        a, b, c, *_ = *[self._operand(x).place for x in operands], 0, 0, 0
        self._code.append(Instruction(op, a, b, c, number, table))
        _require(len(self._code) <= _MOST_INSTRUCTIONS)
        return _Value(len(self._code) - 1)

    def _operand(self, x: Any) -> _Value:
        if isinstance(x, _Value):
            return x
        _require(isinstance(x, (int, float)) and (abs(x) <= _LARGEST or abs(x) == math.inf))
        return _bounded(self._emit(Op.CONSTANT, number=x), abs(x) if isinstance(x, int) else None)

    def _table_kind(self, name: Argument) -> Op | None:
        reads = self._graph.reads.get(name, frozenset()) - {BATCH, HEAD}
        if reads <= {KEY}:
            return Op.BY_KEY
        if reads == {QUERY}:
            return Op.BY_QUERY
        return Op.BY_DISTANCE if self._drifts.get(name) == 0 else None

    def _argument(self, argument: Argument) -> Any:
        kind, content = argument
        if kind in (VALUE, CAPTURED):
            return self._value(argument)
        return self._program.numbers[content] if kind == NUMBER else content

    def _dtype(self, name: Argument) -> torch.dtype | None:
        """None for an input."""
        if name[0] == CAPTURED:
            return self._program.tensors[name[1]].dtype
        return self._graph.steps[name].dtype if name in self._graph.steps else None

    def _value(self, name: Argument) -> _Value:
        if name not in self._values:
            self._values[name] = (
                self._emit(Op.SCORE) if name == (VALUE, SCORE) else self._table(name)
            )
        return self._values[name]

    def _table(self, name: Argument) -> _Value:
        _require(name not in self._graph.steps or self._graph.steps[name].size < 0)
        part, kind = self._program.up_to(name), self._table_kind(name)
        (batch, heads), (queries, keys) = self._q.shape[:2], self._index.shape
        if kind == Op.BY_DISTANCE:
            found = distances.tabulate(part, self._q, self._index).flip(1)[None, :, None]
            found = torch.nn.functional.pad(found, (_PADDING, _PADDING))
        else:
            is_by_key, arange = kind == Op.BY_KEY, functools.partial(torch.arange, device="cpu")
            own = arange(keys if is_by_key else queries + _PADDING)
            own = (own if is_by_key else own.clamp_(max=queries - 1)).view(1, 1, 1, -1)
            b, h = arange(batch).view(-1, 1, 1, 1), arange(heads).view(1, -1, 1, 1)
            found = part.run([own.new_zeros(1, 1, 1, 1, dtype=torch.float32), b, h, own, own])
            _require(found.dim() == 4)
            found = found if is_by_key else found.expand(-1, -1, -1, own.shape[3])
        assert kind is not None
        return _bounded(self._emit(kind, table=_as_floats(found)), _bound(found))

    def _step(self, step: Step) -> _Value:
        if step.function == LOOKUP:
            return self._look_up(step)
        _require(step.dtype in _TYPES and step.output < 0)
        name, is_float = step.name, step.dtype is torch.float32
        if name in _CASTS:
            x = self._value(step.args[0])
            if step.dtype is torch.bool:
                return _bounded(self._emit(Op.UNEQUAL, x, 0), 1)
            _require(is_float or x.bound is not None)
            return _Value(x.place, None if is_float else x.bound)
        if step.dtype is torch.bool:  # a comparison in half precision rounds its other side
            _require(not any(self._dtype(x) in distances.HALF for x in step.tensors()))
        args = [self._argument(x) for x in step.args]
        named = {key: self._argument(x) for key, x in step.kwargs}
        if name == "clamp":
            args += [named.pop(key, None) for key in ("min", "max")[len(args) - 1 :]]
        _require(not any(named.values()) and set(named) <= {"inplace"})
        if name == "where" and step.function is not torch.where:
            args[:2] = args[1::-1]
        forms = _ON_BOOLS if step.dtype is torch.bool else _ON_NUMBERS
        name = name[1:] if name not in forms and name.startswith("i") else name  # in place
        _require(name in forms and len(args) == _OPERANDS.get(name, 2))
        result = forms[name](self._emit, *args)
        if step.dtype is torch.bool:
            return _bounded(result, 1)
        if is_float:
            _require(name not in _OF_INTEGERS)
            return _Value(result.place)
        return _bounded(result, _integer_bound(name, args))

    def _look_up(self, step: Step) -> _Value:
        (kind, number), *picks = step.args
        _require(kind == CAPTURED)
        source, flat = self._program.tensors[number], None
        _require(0 < source.numel() <= _EXACT)
        for pick, size in zip(picks, source.shape):
            own = self._emit(Op.POSITION, self._argument(pick), number=size)
            flat = (
                own
                if flat is None
                else self._emit(Op.ADD, self._emit(Op.MULTIPLY, flat, size), own)
            )
        assert flat is not None
        self._positions.append(flat)
        found = self._emit(Op.LOOK_UP, flat, table=_as_floats(source).view(-1))
        return _bounded(found, _bound(source))


def _as_floats(x: Tensor) -> Tensor:
    _require(x.dtype is not torch.float64 and not x.is_complex())
    return x.detach().float().contiguous()


def _bound(x: Tensor) -> float | None:
    if x.is_floating_point():
        return None
    return 1 if x.dtype is torch.bool else max(abs(int(end)) for end in torch.aminmax(x))


def _bounded(x: _Value, bound: float | None) -> _Value:
    _require(bound is None or bound <= _EXACT)
    return _Value(x.place, bound)


def _integer_bound(name: str, args: list[Any]) -> float:
    bounds: list[Any] = [x.bound if isinstance(x, _Value) else abs(x or 0) for x in args]
    _require(None not in bounds and not any(isinstance(x, float) for x in args))  # no truncation
    if name in _OF_INTEGERS:
        _require(type(args[1]) is int and args[1] != 0 and max(bounds) <= _EXACT_QUOTIENT)
        return bounds[1] if name in ("remainder", "mod") else bounds[0]
    if name in ("pow", "square"):
        return bounds[0] ** (args[1] if name == "pow" else 2)
    return math.prod(bounds) if name in ("mul", "rmul") else sum(bounds)


def _clamp(emit: Any, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else emit(Op.MAXIMUM, x, low)
    return x if high is None else emit(Op.MINIMUM, x, high)


def _power(emit: Any, x: Any, exponent: Any) -> Any:
    _require(exponent in (2, 3))
    square = emit(Op.MULTIPLY, x, x)
    return square if exponent == 2 else emit(Op.MULTIPLY, square, x)


def _denominator(emit: Any, x: Any) -> Any:
    """Of the sigmoid."""
    return emit(Op.ADD, emit(Op.EXP, emit(Op.MULTIPLY, x, -1)), 1)


def _quotient(emit: Any, a: Any, b: Any) -> Any:
    return emit(Op.FLOOR, emit(Op.DIVIDE, a, b))


def _by_name(forms: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
    return {name: form for names, form in forms.items() for name in names.split()}


_OF_INTEGERS = ("floordiv", "floor_divide", "remainder", "mod")
_UNARY = ("neg", "abs", "relu", "square", "exp", "tanh", "sigmoid", "silu", "invert")
_OPERANDS = {**dict.fromkeys(_UNARY, 1), **dict.fromkeys(("clamp", "where", "masked_fill"), 3)}
_ON_NUMBERS = _by_name(
    {
        "add radd": lambda emit, a, b: emit(Op.ADD, a, b),
        "sub": lambda emit, a, b: emit(Op.SUBTRACT, a, b),
        "rsub": lambda emit, a, b: emit(Op.SUBTRACT, b, a),
        "mul rmul": lambda emit, a, b: emit(Op.MULTIPLY, a, b),
        "div truediv": lambda emit, a, b: emit(Op.DIVIDE, a, b),
        "rdiv rtruediv": lambda emit, a, b: emit(Op.DIVIDE, b, a),
        "floordiv floor_divide": _quotient,
        "remainder mod": lambda emit, a, b: emit(
            Op.SUBTRACT, a, emit(Op.MULTIPLY, _quotient(emit, a, b), b)
        ),
        "neg": lambda emit, x: emit(Op.MULTIPLY, x, -1),
        "abs": lambda emit, x: emit(Op.MAXIMUM, x, emit(Op.MULTIPLY, x, -1)),
        "maximum max clamp_min": lambda emit, a, b: emit(Op.MAXIMUM, a, b),
        "minimum min clamp_max": lambda emit, a, b: emit(Op.MINIMUM, a, b),
        "clamp": _clamp,
        "relu": lambda emit, x: emit(Op.MAXIMUM, x, 0),
        "pow": _power,
        "square": lambda emit, x: _power(emit, x, 2),
        "exp": lambda emit, x: emit(Op.EXP, x),
        "tanh": lambda emit, x: emit(Op.TANH, x),
        "sigmoid": lambda emit, x: emit(Op.DIVIDE, 1, _denominator(emit, x)),
        "silu": lambda emit, x: emit(Op.DIVIDE, x, _denominator(emit, x)),
        "where": lambda emit, holds, a, b: emit(Op.WHERE, holds, a, b),
        "masked_fill": lambda emit, x, holds, fill: emit(Op.WHERE, holds, fill, x),
    }
)
_ON_BOOLS = _by_name(
    {
        "lt": lambda emit, a, b: emit(Op.LESS, a, b),
        "gt": lambda emit, a, b: emit(Op.LESS, b, a),
        "le": lambda emit, a, b: emit(Op.LESS_OR_EQUAL, a, b),
        "ge": lambda emit, a, b: emit(Op.LESS_OR_EQUAL, b, a),
        "ne xor": lambda emit, a, b: emit(Op.UNEQUAL, a, b),
        "eq": lambda emit, a, b: emit(Op.SUBTRACT, 1, emit(Op.UNEQUAL, a, b)),
        "and rand": lambda emit, a, b: emit(Op.MULTIPLY, a, b),
        "or ror": lambda emit, a, b: emit(Op.MAXIMUM, a, b),
        "invert": lambda emit, x: emit(Op.SUBTRACT, 1, x),
    }
)
