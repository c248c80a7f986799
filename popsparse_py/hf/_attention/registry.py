"""What was registered under each name, and what that means for one layer."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._utils import checks
from ...patterns import Pattern, full
from ...selection import TopK


class Sparsity(NamedTuple):
    """One layer's. There is one pattern, or one for each query head."""

    patterns: tuple[Pattern, ...]
    select: TopK | None
    dense_tail: int

    def has_pattern(self) -> bool:
        return any(pattern != full() for pattern in self.patterns)

    def is_dense(self) -> bool:
        return self.select is None and not self.has_pattern()


DENSE = Sparsity((full(),), None, 0)


class Settings:
    """The arguments of `register`, checked."""

    def __init__(self, name: str, pattern: Any, select: Any, dense_tail: Any) -> None:
        self.name = name
        self._pattern = pattern if callable(pattern) else _patterns("pattern", pattern)
        self._select = select if callable(select) else _rule("select", select)
        self._dense_tail = checks.integer("dense_tail", dense_tail, 0)
        self.is_by_layer = callable(pattern) or callable(select)
        self.is_dense = not self.is_by_layer and self.of_layer(0).is_dense()
        self.description = f"{name!r} ({_described(pattern)}"
        self.description += ")" if select is None else f" with {_described(select)})"

    def of_layer(self, index: int) -> Sparsity:
        patterns, select = self._pattern, self._select
        if callable(patterns):
            patterns = _patterns("the result of pattern", patterns(index))
        if callable(select):
            select = _rule("the result of select", select(index))
        return Sparsity(patterns, select, self._dense_tail)


REGISTERED: dict[str, Settings] = {}


def of_config(config: Any) -> Settings | None:
    """None if the model attends with something that is not ours."""
    return REGISTERED.get(getattr(config, "_attn_implementation", ""))


def _patterns(name: str, given: Any) -> tuple[Pattern, ...]:
    patterns = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not patterns or not all(isinstance(item, Pattern) for item in patterns):
        raise TypeError(f"{name} must be a Pattern or a list of them, got {given!r}")
    return patterns


def _rule(name: str, given: Any) -> TopK | None:
    if given is not None and not isinstance(given, TopK):
        raise TypeError(f"{name} must be a TopK or None, got {given!r}")
    return given


def _described(given: Any) -> str:
    return "a setting for each layer" if callable(given) else repr(given)
