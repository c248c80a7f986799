"""Lets a run save its state when a signal stops it."""

from __future__ import annotations

import contextlib
import signal
import threading
from typing import Any, Iterator

_NAMES = "SIGINT", "SIGTERM", "SIGHUP"


class StopSignals:
    """While `caught`, a signal that would kill the process raises `SystemExit` instead."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._pending: list[int] = []
        self._is_holding = False

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """After a signal has raised, later ones are dropped: torchrun sends two."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [getattr(signal, name) for name in _NAMES if is_main and hasattr(signal, name)]
        old = {number: signal.getsignal(number) for number in numbers}
        self._handlers = {n: x for n, x in old.items() if x not in (None, signal.SIG_IGN)}
        try:
            for number in self._handlers:
                signal.signal(number, self._receive)
            yield
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A signal waits until the block ends."""
        was_holding, self._is_holding = self._is_holding, True
        yield
        self._is_holding = was_holding
        while self._pending and not self._is_holding:
            self._receive(self._pending.pop(0), None)

    def _receive(self, number: int, frame: Any) -> None:
        if self._is_holding:
            self._pending.append(number)
            return
        self._is_holding, handler = True, self._handlers[number]
        if not callable(handler):
            raise SystemExit(128 + number)
        handler(number, frame)
        self._is_holding = False
