"""Patterns as an operator's arguments: their form as text, and their numbers beside it.

The numbers stay out of the text so that they may be symbolic, as in `prefix_lm(length // 2)`.
"""

from __future__ import annotations

from typing import Any, Sequence

from torch import Tensor

from ..patterns import Pattern
from . import handles

_NUMBER, _FUNCTION = "#", "?"


def flatten(patterns: Sequence[Pattern]) -> tuple[str, list[int], list[Tensor]]:
    words: list[str] = []
    numbers: list[int] = []

    def write(item: Any) -> None:
        if isinstance(item, tuple):
            words.append("(")
            if item and isinstance(item[0], str) and item[0] == "from_function":
                words.extend([item[0], _FUNCTION])
            else:
                for part in item:
                    write(part)
            words.append(")")
        elif isinstance(item, str):
            words.append(item)
        elif item >= 2**63:  # a seed that no int64 holds
            words.append(str(item))
        else:
            words.append(_NUMBER)
            numbers.append(item)

    for pattern in patterns:
        write(pattern._spec)
    return " ".join(words), numbers, [h for pattern in patterns for h in pattern._functions]


def unflatten(form: str, numbers: Sequence[int], functions: Sequence[Tensor]) -> list[Pattern]:
    supplies = {_NUMBER: iter(numbers), _FUNCTION: map(handles.resolve, functions)}
    unfinished: list[list[Any]] = [[]]
    for word in form.split():
        if word == "(":
            unfinished.append([])
        elif word == ")":
            finished = tuple(unfinished.pop())
            unfinished[-1].append(finished)
        elif word in supplies:
            unfinished[-1].append(next(supplies[word]))
        else:
            unfinished[-1].append(int(word) if word.isdigit() else word)
    return [Pattern(spec, tuple(functions)) for spec in unfinished[0]]
