"""Imports that wait for their first use: the outer parts, and the packages of an extra."""

from __future__ import annotations

import importlib
import os
import threading
from types import ModuleType
from typing import ContextManager

# A child that was forked in the middle of an import would wait for ever for the module's lock,
# which a thread of its parent holds. So a fork waits for the import.
_importing = threading.RLock()
os.register_at_fork(
    before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
)


def may_import() -> ContextManager[object]:
    """Goes round a call into a library that imports more of itself when first used."""
    return _importing


def load(module: str) -> ModuleType:
    with _importing:
        return importlib.import_module(module)


def require(module: str, extra: str) -> ModuleType:
    try:
        return load(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module.split('.')[0]}: pip install 'popsparse_py[{extra}]'",
            name=error.name,
        ) from error
