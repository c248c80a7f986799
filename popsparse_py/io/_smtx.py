"""The Deep Learning Matrix Collection's format: `rows, cols, nnz`, the row offsets, the columns."""

from __future__ import annotations

from typing import BinaryIO, Callable

import numpy as np

from .._layout import arithmetic, csr, limits
from .._layout.index import Geometry
from .._utils import checks
from ..interop import _coo
from ..tensor import BlockSparseTensor
from . import _text


def read(file: BinaryIO, block: checks.Pair) -> _coo.Blocks:
    lines = enumerate(_text.decode(file), 1)
    rows, cols, entries = _text.sizes(*_text.next_line(lines), ["rows", "columns", "entries"])
    Geometry((rows, cols), block).check()
    limits.check_entries(entries)
    offsets = _read_list(lines, "row offsets", rows + 1)
    columns = _read_list(lines, "columns", entries)
    number, line = _text.next_line(lines)
    if line:
        raise _text.unexpected(number, line, "empty, after the three lines of the format")
    row_of_entry = csr.expand("the row offsets", offsets, rows, entries)
    columns = checks.index_array("the columns", columns, cols)
    return _coo.Blocks(row_of_entry, columns, None, Geometry((rows, cols), (1, 1)))


def writer(tensor: BlockSparseTensor) -> Callable[[BinaryIO], None]:
    height, width = tensor.layout.shape
    rows, cols, slots = _coo.kept_elements(tensor.layout._index)
    values = _coo.numpy_values(tensor).reshape(-1)[slots]
    if (values != 1).any():
        raise ValueError(
            f".smtx stores only positions, so the value {values[values != 1][0]} would be lost: "
            "save as .mtx or .npz, or save "
            "BlockSparseTensor(torch.ones_like(tensor.values), tensor.layout)"
        )

    def write(file: BinaryIO) -> None:
        file.write(f"{height}, {width}, {len(cols)}\n".encode())
        for numbers in (np.searchsorted(rows, np.arange(height + 1)), cols):
            for part in arithmetic.slices(len(numbers), 2**16):
                words = " ".join(map(str, numbers[part].tolist()))
                file.write((f" {words}" if part.start else words).encode())
            file.write(b"\n")

    return write


def _read_list(lines: _text.Lines, what: str, count: int) -> np.ndarray:
    """int64 `[count]`, from the next line."""
    number, line = _text.next_line(lines)
    words = line.replace(",", " ").split()
    try:
        is_plain = "".join(words).isdecimal()
        numbers = np.fromiter(map(int, words if is_plain else map(_text.as_integer, words)), "i8")
    except (ValueError, OverflowError) as error:
        raise ValueError(f"line {number} should hold the {what} as integers: {error}") from None
    if len(numbers) != count:
        raise ValueError(f"it has {len(numbers):,} {what} where its header promises {count:,}")
    return numbers
