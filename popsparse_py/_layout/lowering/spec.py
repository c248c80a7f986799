"""A pattern as plain data."""

from __future__ import annotations

from typing import Any, NamedTuple

COMBINATIONS = ("&", "|", "~")

_DIAGONAL = ("full", "band", "causal", "sliding_window", "nearly_diagonal", "strided")


class Spec(NamedTuple):
    """Pickles hold these, so a name and its arguments never change their meaning."""

    name: str  # of a function in `patterns`, or one of COMBINATIONS
    arguments: tuple[Any, ...] = ()  # of that function, checked
    parts: tuple[Spec, ...] = ()  # the operands of a combination

    def is_diagonal(self) -> bool:
        """Whether it depends on `i - j` alone, and so is the same wherever it starts."""
        if self.name in COMBINATIONS:
            return all(part.is_diagonal() for part in self.parts)
        return self.name in _DIAGONAL
