"""The Deep Learning Matrix Collection's format: `rows, cols, nnz`, the row offsets, the columns."""

from __future__ import annotations

from typing import BinaryIO

import numpy as np

from .._internal import Geometry, arithmetic, checks, compressed, elements, index_of, limits
from ..tensor import BlockSparseTensor
from . import _text

_LONGEST_NUMBER = 32  # characters, with the spaces around it


def read(file: BinaryIO, block: checks.Pair) -> elements.Entries:
    lines = _text.Lines(file)
    rows, cols, entries = _text.counts(lines, ["rows", "columns", "entries"])
    Geometry((rows, cols), block).check()
    limits.check("the number of entries", entries, limits.MAX_VALUES)
    offsets = _read_list(lines, "row offsets", rows + 1)
    columns = _read_list(lines, "columns", entries)
    if line := lines.next():
        raise _text.unexpected(lines.count, "empty, after the three lines of the format", line)
    row_of_entry = compressed.expand("the row offsets", offsets, rows, entries)
    columns = checks.index_array("the columns", columns, cols)
    return elements.Entries((rows, cols), row_of_entry, columns, None)


def write(file: BinaryIO, tensor: BlockSparseTensor) -> None:
    height, width = tensor.layout.shape
    rows, cols, _ = elements.kept_elements(index_of(tensor.layout))
    file.write(f"{height}, {width}, {len(cols)}\n".encode())
    for numbers in (np.searchsorted(rows, np.arange(height + 1)), cols):
        for part in arithmetic.slices(len(numbers), 2**16):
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
