"""Matrix files, for `io` and `popsparse show`. A file's name gives its format and compression."""

from __future__ import annotations

import contextlib
import importlib
import os
import zlib
from types import ModuleType
from typing import Any, BinaryIO, Iterator, NamedTuple

from .._layout.arithmetic import Pair
from .._utils import files
from ..interop._coo import Entries
from ..tensor import BlockSparseTensor
from . import _matrix_market, _npz, _smtx

# Each offers `read(file, block)` and `write(file, tensor)`, on binary files.
_TEXT_FORMATS = {".mtx": _matrix_market, ".mm": _matrix_market, ".smtx": _smtx}
# Modules of the standard library, imported when needed since Python can be built without them.
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}


class _File(NamedTuple):
    name: str
    format: ModuleType
    compression: str | None


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], block: Pair) -> Iterator[Entries]:
    """The file's entries. Errors name the file, also those of the limits met in using them."""
    name, format, compression = _identify(path)
    try:
        with open(name, "rb") as file, _decompressing(file, compression) as contents:
            entries = format.read(contents, block)
        yield entries
    except (ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {name!r}: {error}") from error


def write(path: str | os.PathLike[str], tensor: BlockSparseTensor) -> None:
    name, format, compression = _identify(path)
    with files.replacing(name) as file, _compressing(file, compression) as contents:
        format.write(contents, tensor)


@contextlib.contextmanager
def _decompressing(file: BinaryIO, compression: str | None) -> Iterator[BinaryIO]:
    if compression is None:
        yield file
        return
    module = importlib.import_module(compression)
    damage = module.LZMAError if compression == "lzma" else zlib.error
    try:
        with module.open(file, "rb") as contents:
            yield contents
    except (OSError, EOFError, damage) as error:
        if getattr(error, "errno", None) is not None:  # the disk's fault, and not the contents'
            raise
        raise ValueError(str(error)) from error


def _compressing(file: BinaryIO, compression: str | None) -> Any:
    if compression is None:
        return contextlib.nullcontext(file)
    module = importlib.import_module(compression)
    if compression == "gzip":  # with no name or time, so that equal matrices give equal files
        return module.GzipFile("", "wb", 6, file, mtime=0)
    return module.open(file, "wb")


def _identify(path: Any) -> _File:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    name = os.fsdecode(path)
    if name.lower().endswith(".npz"):
        return _File(name, _npz, None)
    for ending, format in _TEXT_FORMATS.items():
        for suffix in ("", *_COMPRESSIONS):
            if name.lower().endswith(ending + suffix):
                return _File(name, format, _COMPRESSIONS.get(suffix))
    raise ValueError(
        f"path must end in one of {', '.join(_TEXT_FORMATS)}, perhaps followed by one of "
        f"{', '.join(_COMPRESSIONS)}, or in .npz, got {name!r}"
    )
