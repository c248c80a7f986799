"""The Deep Learning Matrix Collection's format: `rows, cols, nnz`, the row offsets, the columns."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from .. import _arrays, _checks, _compressed, _entries, _limits
from .._index import Geometry
from ..tensor import BlockSparseTensor
from . import _text

_LONGEST_NUMBER = 32  # characters, with the spaces around it


def read(file: BinaryIO, block: _checks.Pair) -> _entries.Entries:
    lines = _text.Lines(file)
    rows, cols, entries = _text.counts(lines, ["rows", "columns", "entries"])
    Geometry((rows, cols), block).check()
    _limits.check("the number of entries", entries, _limits.MAX_VALUES)
    offsets = _read_list(lines, "row offsets", rows + 1)
    columns = _read_list(lines, "columns", entries)
    if line := lines.next():
        raise _text.unexpected(lines.count, "empty, after the three lines of the format", line)
    row_of_entry = _compressed.expand("the row offsets", offsets, rows, entries)
    columns = _checks.index_array("the columns", columns, cols)
    return _entries.Entries((rows, cols), row_of_entry, columns, None)


def write(file: BinaryIO, tensor: BlockSparseTensor) -> None:
    height, width = tensor.layout.shape
    rows, cols, _ = _entries.kept_elements(tensor.layout._index)
    file.write(f"{height}, {width}, {len(cols)}\n".encode())
    for numbers in (np.searchsorted(rows, np.arange(height + 1)), cols):
        for part in _arrays.slices(len(numbers), 2**16):
            file.write(
                b" " * bool(part.start) + " ".join(map(str, numbers[part].tolist())).encode()
            )
        file.write(b"\n")


def _read_list(lines: _text.Lines, what: str, count: int) -> np.ndarray:
    longest = _text.LONGEST_LINE + count * _LONGEST_NUMBER
    words = lines.next(longest).replace(",", " ").split()
    if len(words) != count:
        raise ValueError(f"it has {len(words):,} {what} where its header promises {count:,}")
    try:
        return np.array(words, np.int64)
    except (ValueError, OverflowError) as error:
        raise ValueError(
            f"line {lines.count} should hold the {what} as integers: {error}"
        ) from None
