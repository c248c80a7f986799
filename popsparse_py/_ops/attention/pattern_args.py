"""Patterns as a custom op's arguments: their form as text, and their numbers beside it.

The numbers stay out of the text so that they may be symbolic, as in `prefix_lm(length // 2)`.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from torch import Tensor

from ..._compat import handles, tracing
from ..._layout.lowering import Spec
from ...patterns import Pattern

_NUMBER, _FUNCTION = "#", "?"


class PatternText(NamedTuple):
    form: str  # the specs as nested brackets, with a symbol in place of each number and function
    numbers: list[int]
    functions: list[Tensor]  # handles or, in an export, their tokens


def write(patterns: Sequence[Pattern]) -> PatternText:
    words: list[str] = []
    numbers: list[int] = []
    tokens: list[Any] = []

    def add(item: Any) -> None:
        if isinstance(item, tuple):
            words.append("(")
            for part in item:
                add(part)
            words.append(")")
        elif isinstance(item, str):
            words.append(item)
        elif callable(item):
            words.append(_FUNCTION)
            if tracing.is_exporting():
                tokens.append(item._token)
        elif item >= 2**63:  # a seed that no int64 holds
            words.append(str(item))
        else:
            words.append(_NUMBER)
            numbers.append(item)

    for pattern in patterns:
        add(pattern._spec)
    functions = [handle for pattern in patterns for handle in pattern._functions]
    return PatternText(" ".join(words), numbers, tokens if tracing.is_exporting() else functions)


def read(text: PatternText) -> list[Pattern]:
    """The patterns, for lowering only: each holds the handles of all their functions."""
    supplies = {_NUMBER: iter(text.numbers), _FUNCTION: map(handles.resolve, text.functions)}
    unfinished: list[list[Any]] = [[]]
    for word in text.form.split():
        if word == "(":
            unfinished.append([])
        elif word == ")":
            finished = tuple(unfinished.pop())
            unfinished[-1].append(finished)
        elif word in supplies:
            unfinished[-1].append(next(supplies[word]))
        else:
            unfinished[-1].append(int(word) if word.isdigit() else word)
    return [Pattern(_spec(*fields), tuple(text.functions)) for fields in unfinished[0]]


def _spec(name: str, arguments: tuple[Any, ...], parts: tuple[Any, ...]) -> Spec:
    return Spec(name, arguments, tuple(_spec(*part) for part in parts))
