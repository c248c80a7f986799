"""The settings registered under each name, what they mean for one layer, and their JSON form."""

from __future__ import annotations

import dataclasses
import json
import re
import warnings
from typing import Any, NamedTuple

from ..._compat.tracing import assume_constant_result
from ..._ops.attention.pattern_queries import calls_function
from ..._ops.export.mask_args import read_patterns, write_patterns
from ..._utils import checks
from ...patterns import Pattern, full
from ...selection import TopK
from .budget import AUTO

# transformers looks for these inside a name, and takes one with a slash for a kernel on the Hub.
_RESERVED = re.compile(r"eager|sdpa|flash|flex_attention|[/|]")
_JSON_VERSION = 1


class Sparsity(NamedTuple):
    """The settings of one layer."""

    patterns: tuple[Pattern, ...]  # one, or one for each query head
    has_pattern: bool  # whether any of them is not `full()`
    select: TopK | None
    dense_tail: int
    is_auto: bool = False  # whether `budget.py` selects, in a layer that is otherwise dense

    def is_dense(self) -> bool:
        return self.select is None and not self.has_pattern

    def selects_by_rows(self) -> bool:
        return self.select is not None and self.select.block[0] > 1

    def depends_on_call(self) -> bool:
        """Whether a query's result depends on which other queries share its call."""
        return self.dense_tail > 0 or self.is_auto or self.selects_by_rows()


DENSE = Sparsity((full(),), False, None, 0)


class Settings:
    """The arguments of `register`, checked."""

    def __init__(self, name: str, pattern: Any, select: Any, dense_tail: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {type(name).__name__}")
        if not name or _RESERVED.search(name):
            raise ValueError(
                "name must not be empty or contain eager, sdpa, flash, flex_attention, / or |, "
                f"which mean something to transformers, got {name!r}"
            )
        self.name = name
        self._pattern = pattern if callable(pattern) else _patterns("pattern", pattern)
        self.selects, self._is_auto = select is not None, isinstance(select, str) and select == AUTO
        select = None if self._is_auto else select
        self._select = select if callable(select) else _selector("select", select)
        self._dense_tail = checks.integer("dense_tail", dense_tail, 0)
        # None if the layers differ.
        self.uniform = None if callable(pattern) or callable(select) else self.of_layer(0)
        self.is_dense = self.uniform is not None and self.uniform.is_dense()
        self.description = f"{name!r} ({_described(pattern)}"
        self.description += ")" if select is None else f" with {_described(select)})"
        self.record = self._to_json()

    def of_layer(self, index: int) -> Sparsity:
        patterns, select = self._pattern, self._select
        if callable(patterns):
            patterns = _patterns("the result of pattern", patterns(index))
        if callable(select):
            select = _selector("the result of select", select(index))
        has_pattern = any(pattern != full() for pattern in patterns)
        is_sparse = has_pattern or select is not None
        tail = self._dense_tail if is_sparse else 0
        return Sparsity(patterns, has_pattern, select, tail, self._is_auto and not is_sparse)

    def with_select(self, name: str, select: Any) -> Settings:
        return Settings(name, self._pattern, select, self._dense_tail)

    def _to_json(self) -> dict[str, Any] | None:
        """None if the settings hold a function, which is never stored."""
        if self.uniform is None or any(map(calls_function, self.uniform.patterns)):
            return None
        select = self.uniform.select
        record = {
            "version": _JSON_VERSION,
            "name": self.name,
            "pattern": json.loads(write_patterns([x._spec for x in self.uniform.patterns])),
            "select": AUTO if self._is_auto else select and dataclasses.asdict(select),
            "dense_tail": self._dense_tail,
        }
        return json.loads(json.dumps(record))  # with lists for tuples, as when read from a file

    @classmethod
    def from_json(cls, record: Any) -> Settings:
        """Raises `KeyError`, `TypeError` or `ValueError` for a record that is not well formed."""
        if record["version"] != _JSON_VERSION:
            raise ValueError(f"version {record['version']!r} needs a later popsparse_py")
        select = record["select"] if record["select"] in (None, AUTO) else TopK(**record["select"])
        pattern = read_patterns(json.dumps(record["pattern"]))
        settings = cls(record["name"], pattern, select, record["dense_tail"])
        settings.record = record  # its digest must survive later changes to `TopK`'s fields
        return settings


REGISTERED: dict[str, Settings] = {}


def of_config(config: Any) -> Settings | None:
    """Returns None if the config names an attention that is not ours."""
    return REGISTERED.get(getattr(config, "_attn_implementation", ""))


@assume_constant_result
def warn(name: str, text: str) -> None:
    """Says that a pattern leaves a part of a model dense or slow. It breaks no compiled graph."""
    if not REGISTERED[name].is_dense:
        warnings.warn(f"the pattern {REGISTERED[name].description} {text}", stacklevel=2)


def _patterns(name: str, given: Any) -> tuple[Pattern, ...]:
    patterns = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not patterns or not all(isinstance(item, Pattern) for item in patterns):
        raise TypeError(f"{name} must be a Pattern or a list of them, got {given!r}")
    return patterns


def _selector(name: str, given: Any) -> TopK | None:
    if given is not None and not isinstance(given, TopK):
        raise TypeError(f"{name} must be a TopK or None, got {given!r}")
    return given


def _described(given: Any) -> str:
    return "a setting for each layer" if callable(given) else repr(given)
