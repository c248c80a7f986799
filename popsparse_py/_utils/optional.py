"""Imports the packages of an extra, or says how to install them."""

from __future__ import annotations

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module.split('.')[0]}: pip install 'popsparse_py[{extra}]'",
            name=error.name,
        ) from error
