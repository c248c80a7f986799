"""Calls functions in another process, since a fault in a C++ op can crash or hang its caller."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, NamedTuple

_SECONDS_TO_EXIT = 10


class Outcome(NamedTuple):
    value: Any  # None if the call did not return
    failure: str = ""
    log: str = ""  # all that the call printed, with its traceback


class Worker:
    """One process, which is replaced after a call that does not return."""

    def __init__(self, log: Path, timeout: int) -> None:
        self._log, self.timeout = log, timeout
        self._process: Any = None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Outcome:
        self._log.write_bytes(b"")
        if self._process is None:
            self._start()
        value, failure = None, ""
        try:
            self._pipe.send((function, arguments))
            if self._pipe.poll(self.timeout):
                value = self._pipe.recv()
            else:
                failure = f"timed out after {self.timeout} s"
                self.stop(wait=False)
        except (EOFError, ConnectionError):
            code = self.stop()
            failure = f"crashed: {signal.strsignal(-code)}" if code < 0 else "raised an error"
        except KeyboardInterrupt:
            self.stop(wait=False)
            raise
        return Outcome(value, failure, self._log.read_text("utf-8", "replace"))

    def stop(self, wait: bool = True) -> int:
        """Returns the exit code."""
        process, self._process = self._process, None
        if process is None:
            return 0
        self._pipe.close()
        process.join(_SECONDS_TO_EXIT if wait else 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not have made its group yet
        process.join()
        return process.exitcode

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # OpenMP does not survive a fork
        self._pipe, far_end = context.Pipe()
        process = context.Process(target=_serve, args=(far_end, self._log))
        process.start()
        self._process = process
        far_end.close()


def _serve(pipe: Connection, log: Path) -> None:
    os.setsid()  # so that `stop` also ends the compilers that it starts
    with log.open("ab") as file:  # by descriptor, so that it has what C++ prints
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    with pipe:
        while True:
            try:
                function, arguments = pipe.recv()
            except EOFError:
                return
            value = function(*arguments)
            sys.stdout.flush()
            pipe.send(value)
