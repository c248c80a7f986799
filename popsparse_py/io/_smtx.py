"""The Deep Learning Matrix Collection's format: `rows, cols, nnz`, the row offsets, the columns."""

from __future__ import annotations

import re
from typing import BinaryIO

import numpy as np

from .._layout import arithmetic, csr, limits
from .._layout.index import Geometry
from .._utils import checks
from ..interop import _coo
from ..tensor import BlockSparseTensor
from . import _text

_LONGEST_NUMBER = 32  # characters, with the spaces around it
_GAP = re.compile(r"\s")


def read(file: BinaryIO, block: checks.Pair) -> _coo.Entries:
    lines = _text.Lines(file)
    rows, cols, entries = _text.counts(lines, ["rows", "columns", "entries"])
    Geometry((rows, cols), block).check()
    limits.check_entries(entries)
    offsets = _read_list(lines, "row offsets", rows + 1)
    columns = _read_list(lines, "columns", entries)
    if line := lines.next():
        raise _text.unexpected(lines.count, "empty, after the three lines of the format", line)
    row_of_entry = csr.expand("the row offsets", offsets, rows, entries)
    columns = checks.index_array("the columns", columns, cols)
    return _coo.Entries((rows, cols), row_of_entry, columns, None)


def write(file: BinaryIO, tensor: BlockSparseTensor) -> None:
    height, width = tensor.layout.shape
    rows, cols, _ = _coo.kept_elements(tensor.layout._index)
    file.write(f"{height}, {width}, {len(cols)}\n".encode())
    for numbers in (np.searchsorted(rows, np.arange(height + 1)), cols):
        for part in arithmetic.slices(len(numbers), 2**16):
            words = " ".join(map(str, numbers[part].tolist()))
            file.write((f" {words}" if part.start else words).encode())
        file.write(b"\n")


def _read_list(lines: _text.Lines, what: str, count: int) -> np.ndarray:
    """int64 `[count]`, from the next line."""
    line = lines.next(_text.LONGEST_LINE + count * _LONGEST_NUMBER).replace(",", " ")
    parts, start = [np.zeros(0, np.int64)], 0
    while start < len(line):  # in pieces, since a list of words takes ten times their text
        gap = _GAP.search(line, start + _text.LONGEST_LINE)
        stop = gap.end() if gap else len(line)
        try:
            parts.append(_integers(line[start:stop].split()))
        except (ValueError, OverflowError) as error:
            raise ValueError(
                f"line {lines.count} should hold the {what} as integers: {error}"
            ) from None
        start = stop
    numbers = np.concatenate(parts)
    if len(numbers) != count:
        raise ValueError(f"it has {len(numbers):,} {what} where its header promises {count:,}")
    return numbers


def _integers(words: list[str]) -> np.ndarray:
    return np.array(
        [word if word.isdecimal() else _text.as_integer(word) for word in words], np.int64
    )
