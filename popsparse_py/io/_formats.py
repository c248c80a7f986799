"""Chooses a format by the file's name, and opens the file for it."""

from __future__ import annotations

import contextlib
import gzip
import os
import zlib
from types import ModuleType
from typing import Any, Iterator

from .._internal import Pair, files
from .._internal.elements import Entries
from ..tensor import BlockSparseTensor
from . import _matrix_market, _npz, _smtx

# Each offers `read(file, block)` and `write(file, tensor)`, on binary files.
_BY_ENDING = {
    ".mtx": _matrix_market,
    ".mtx.gz": _matrix_market,
    ".mm": _matrix_market,
    ".mm.gz": _matrix_market,
    ".npz": _npz,
    ".smtx": _smtx,
    ".smtx.gz": _smtx,
}


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], block: Pair) -> Iterator[Entries]:
    """The file's entries. Errors name the file, also those of the limits met in using them."""
    name, module, zipped = _identify(path)
    try:
        with (gzip.open if zipped else open)(name, "rb") as file:
            entries = module.read(file, block)
        yield entries
    except (ValueError, OverflowError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"cannot read {name}: {error}") from error


def write(path: str | os.PathLike[str], tensor: BlockSparseTensor) -> None:
    name, module, zipped = _identify(path)
    with files.replacing(name) as file:
        if zipped:  # with no name or time, so that equal matrices give equal files
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressing:
                module.write(compressing, tensor)
        else:
            module.write(file, tensor)


def _identify(path: Any) -> tuple[str, ModuleType, bool]:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    name = os.fsdecode(path)
    for ending, module in _BY_ENDING.items():
        if name.lower().endswith(ending):
            return name, module, ending.endswith(".gz")
    raise ValueError(f"path must end in one of {', '.join(_BY_ENDING)}, got {name}")
