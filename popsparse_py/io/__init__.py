"""Sparse matrices in files: Matrix Market (`.mtx`), scipy (`.npz`) and DLMC (`.smtx`)."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import os
import zlib
from types import ModuleType
from typing import Any, Callable, Iterator

import torch

from .._compat.tracing import dynamo_disable
from .._utils import checks, dtypes, files
from ..interop import _coo
from ..tensor import BlockSparseTensor
from . import _matrix_market, _npz, _smtx

__all__ = ["load", "save"]

# Each has `read(file, block)`, and `writer(tensor)`, which returns a function of the file.
_TEXT_FORMATS = {".mtx": _matrix_market, ".mm": _matrix_market, ".smtx": _smtx}
_OPENERS: dict[str, Callable[[Any, str], Any]] = {
    "": lambda file, mode: contextlib.nullcontext(file),
    # With no name or time, so that equal matrices give equal files.
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@dynamo_disable
def load(
    path: str | os.PathLike[str], block: checks.Block = 1, *, dtype: torch.dtype | None = None
) -> BlockSparseTensor:
    """Reads a sparse matrix. Repeated entries are summed, and a file without values gives ones.

    Args:
        path: A `.npz` file, or a `.mtx`, `.mm` or `.smtx` file, which may also end in `.gz`,
            `.bz2` or `.xz`. All but `.smtx` need the `io` extra.
        block: The block size of the result.
        dtype: The result's dtype; by default the file's own, or torch's default for ones.

    Returns:
        An `[M, N]` tensor that keeps exactly the file's entries.

    Raises:
        ValueError: If the file is damaged or past a size limit, or if `dtype` cannot hold a value.
            A floating-point `dtype` may round.

    Examples:
        >>> with open("a.smtx", "w") as file:
        ...     print("2, 3, 2", "0 1 2", "2 0", sep="\\n", file=file)
        >>> ps.io.load("a.smtx").to_dense()
        tensor([[0., 0., 1.],
                [1., 0., 0.]])
    """
    block = checks.block(block)
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, got {dtype!r}")
    with _reading(path, block) as entries:
        tensor = _coo.assemble(entries, block)
        return BlockSparseTensor(dtypes.cast(tensor.values, dtype or tensor.dtype), tensor.layout)


@dynamo_disable
def save(path: str | os.PathLike[str], tensor: BlockSparseTensor) -> None:
    """Writes the kept elements of one matrix, exactly. On failure, an old file stays whole.

    Args:
        path: Its suffix gives the format, as in `load`.
        tensor: One matrix. Its block size is not stored.

    Raises:
        ValueError: For `.smtx`, which stores only positions, unless every kept value is 1.

    Examples:
        >>> ps.io.save("a.smtx", ps.interop.from_torch(torch.eye(2).to_sparse()))
        >>> ps.io.load("a.smtx").to_dense().tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    _coo.check_one_matrix(tensor)
    name, format, opener = _parse_path(path)
    write = format.writer(tensor)
    with files.replacing(name) as file, opener(file, "wb") as contents:
        write(contents)


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str], block: checks.Pair) -> Iterator[_coo.Blocks]:
    """Yields a file's entries. Adds the file's name to errors, including those of the caller."""
    name, format, opener = _parse_path(path)
    try:
        with open(name, "rb") as file, opener(file, "rb") as contents:
            entries = format.read(contents, block)
        yield entries
    except (ValueError, OverflowError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None) is not None:  # from the system, not from the contents
            raise
        raise ValueError(f"cannot read {name!r}: {error}") from error


def _parse_path(path: Any) -> tuple[str, ModuleType, Callable[[Any, str], Any]]:
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    name = os.fsdecode(path)
    if name.lower().endswith(".npz"):
        return name, _npz, _OPENERS[""]
    for suffix, format in _TEXT_FORMATS.items():
        for compression, opener in _OPENERS.items():
            if name.lower().endswith(suffix + compression):
                return name, format, opener
    raise ValueError(
        "path must end in one of .mtx, .mm, .smtx, perhaps followed by .gz, .bz2 or .xz, "
        f"or in .npz, got {name!r}"
    )
