"""A pattern as plain data, and what its form alone tells about it."""

from __future__ import annotations

from typing import Any, NamedTuple

COMBINATIONS = ("&", "|", "~")
RANDOM = ("bigbird", "random_blocks")  # their arguments are (length, block, ..., count, seed)

_DIAGONAL = ("full", "band", "causal", "sliding_window", "nearly_diagonal", "strided")


class Spec(NamedTuple):
    """Pickles hold these, so a name and its arguments never change their meaning."""

    name: str  # of a function in `patterns`, or "shifted", or one of COMBINATIONS
    arguments: tuple[Any, ...] = ()  # of that function, checked
    parts: tuple[Spec, ...] = ()  # the operands of a combination, or what is shifted

    def join(self, symbol: str, other: Spec) -> Spec:
        """Returns `self & other` or `self | other`, flattened."""
        parts: tuple[Spec, ...] = ()
        for side in (self, other):
            parts += side.parts if side.name == symbol else (side,)
        return Spec(symbol, (), parts)

    def invert(self) -> Spec:
        return self.parts[0] if self.name == "~" else Spec("~", (), (self,))

    def replaced(self, old: Spec, new: Spec) -> Spec:
        parts = tuple(part.replaced(old, new) for part in self.parts)
        return new if self == old else self._replace(parts=parts)

    def random_parts(self) -> set[Spec]:
        inner = (found for part in self.parts for found in part.random_parts())
        return {self} if self.name in RANDOM else set(inner)

    def is_diagonal(self) -> bool:
        """Whether it depends on `i - j` alone, and so is the same wherever it starts."""
        if self.name in COMBINATIONS:
            return all(part.is_diagonal() for part in self.parts)
        return self.name in _DIAGONAL


def looks_back(spec: Spec) -> bool:
    """Whether it has a causal part: one that keeps earlier positions and no later ones."""
    if spec.name in ("&", "|", "shifted"):
        return any(map(looks_back, spec.parts))
    if spec.name == "band":
        return spec.arguments[0] != 0 and spec.arguments[1] == 0
    return spec.name in ("causal", "sliding_window", "fixed")
