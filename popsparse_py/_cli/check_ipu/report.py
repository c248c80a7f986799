"""Collects outcomes, and writes them as Markdown."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

from tabulate import tabulate

from .worker import Outcome

# The start of a log has a compiler's first error, and its end has Python's.
_FIRST_LINES, _LAST_LINES, _WIDTH = 40, 25, 300


class Report:
    def __init__(self, facts: dict[str, str], steps: Sequence[str]) -> None:
        self.facts = facts
        self.failed: list[str] = []
        self._unfinished = list(steps)
        self._cases: list[list[str]] = []
        self._speeds: list[list[str]] = []
        self._details: dict[str, str] = {}
        self._notes: dict[str, None] = {}  # an ordered set

    def add_build(self, outcome: Outcome) -> None:
        self.facts.update(outcome.value or {})
        if outcome.failure:
            self.failed.append("build")
            self._details["build"] = f"{outcome.failure}\n{outcome.log}"

    def add_case(self, name: str, dtype: str, outcome: Outcome) -> None:
        self._unfinished.remove(name)
        fault = self._check(name, outcome)
        self.failed += [name] if fault else []
        error = f"{max(outcome.value.errors.values()):.1e}" if outcome.value else ""
        self._cases.append([name, dtype, fault or "ok", error, *self._costs(outcome)])

    def add_speed(self, name: str, sparse: Outcome, dense: Outcome) -> None:
        """A dense model that fails, as when it does not fit, is no fault of ours."""
        self._unfinished.remove(name)
        dense_fault = self._check(f"{name}, dense", dense)
        fault = self._check(f"{name}, sparse", sparse)
        self.failed += [name] if fault else []
        ratio = "" if fault or dense_fault else f"{dense.value.seconds / sparse.value.seconds:.2f}x"
        for kind, outcome, result, speedup in (
            ("dense", dense, dense_fault, ""),
            ("sparse", sparse, fault, ratio),
        ):
            result = result or f"{outcome.value.seconds * 1e3:.3f} ms"
            self._speeds.append([name, kind, result, speedup, *self._costs(outcome)])

    def __str__(self) -> str:
        parts = ["## popsparse check-ipu", self._verdict(), _table(["", ""], [*self.facts.items()])]
        costs = ["compilation", "fullest tile"]
        if self._cases:
            parts.append(_table(["case", "dtype", "result", "error", *costs], self._cases))
        if self._speeds:
            parts.append(_table(["forward", "", "time", "speed-up", *costs], self._speeds))
        parts += self._notes
        parts += [f"### {name}\n\n{_quoted(text)}" for name, text in self._details.items()]
        return _without_home("\n\n".join(parts))

    def _verdict(self) -> str:
        lists = {"**Failed:**": self.failed, "**Not run:**": self._unfinished}
        found = [f"{title} {', '.join(names)}." for title, names in lists.items() if names]
        return " ".join(found) or "**Passed.**"

    def _check(self, name: str, outcome: Outcome) -> str:
        """The fault in a few words, if there is one. Its details are kept for the end."""
        if outcome.failure:
            self._details[name] = outcome.log
            return outcome.failure
        errors, tolerance = outcome.value.errors, outcome.value.tolerance
        if max(errors.values()) <= tolerance:
            return ""
        lines = [f"error in {what}: {error:.1e}" for what, error in errors.items()]
        self._details[name] = "\n".join([*lines, f"allowed: {tolerance:.0e}", outcome.log])
        return "differs from the CPU"

    def _costs(self, outcome: Outcome) -> list[str]:
        if outcome.failure:
            return ["", ""]
        seconds, tile_bytes, note = outcome.value.compilation
        if tile_bytes is None:
            self._notes[f"Tile memory is unknown:\n\n{_quoted(note)}"] = None
            return [f"{seconds:.1f} s", "unknown"]
        used, available = tile_bytes
        return [f"{seconds:.1f} s", f"{used / 1024:.0f} of {available / 1024:.0f} KB"]


def _table(headers: list[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _quoted(log: str) -> str:
    """An excerpt as a code block, with no colours or other control codes."""
    lines = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", log).expandtabs().strip().splitlines()
    hidden = len(lines) - _FIRST_LINES - _LAST_LINES
    if hidden > 1:
        lines[_FIRST_LINES:-_LAST_LINES] = [f"[{hidden} more lines]"]
    text = "\n".join("".join(filter(str.isprintable, line[:_WIDTH])) for line in lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text or 'It printed nothing.'}\n{fence}"


def _without_home(text: str) -> str:
    """Reports are pasted in public, and the home folder usually names the user."""
    home = str(Path("~").expanduser())
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", text) if len(home) > 1 else text
