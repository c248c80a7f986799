"""Matrix Market, through scipy.

scipy gets a checked and tidied copy of the text. Left alone it allocates whatever a header claims,
and, depending on its version, reads `1,5` as 1, refuses comments among the entries, or never
returns from a file that ends in its header.
"""

from __future__ import annotations

import io
import re
from types import SimpleNamespace
from typing import BinaryIO, NamedTuple

import numpy as np

from .._layout import limits
from .._layout.arithmetic import Pair
from .._layout.index import Geometry
from .._utils import optional
from ..interop import _scipy_coo
from ..interop._coo import Entries
from ..tensor import BlockSparseTensor
from . import _text

# The columns of an entry: each one's name in errors, and its expression.
_INDEX = r"0*(?:[1-9]\d{0,8}|[12]\d{9})"  # from 1, and too small to wrap round in 32 bits
_REAL = rf"(?:{_text.DECIMAL}|[-+]?(?:inf(?:inity)?|nan))"
_POSITION = {"a row from 1": _INDEX, "a column from 1": _INDEX}
_FIELDS = {
    "real": {"a real value": _REAL},
    "integer": {"an integer value": r"[-+]?\d+"},
    "unsigned-integer": {"an unsigned value": r"\+?\d+"},
    "complex": {"a real part": _REAL, "an imaginary part": _REAL},
    "pattern": {},
}
# Words of a banner that the standard lacks, but programs and people write.
_SYNONYMS = {
    **dict.fromkeys(["double", "float", "single", "float32", "float64"], "real"),
    **dict.fromkeys(["int", "long", "int32", "int64"], "integer"),
    **dict.fromkeys(["complex64", "complex128"], "complex"),
    **dict.fromkeys(["unsymmetric", "nonsymmetric"], "general"),
    "unsigned_integer": "unsigned-integer",
    "skew_symmetric": "skew-symmetric",
}
_BANNER = re.compile(
    r"%+ ?matrixmarket matrix (coordinate|array(?! pattern))"
    rf" ({'|'.join(_FIELDS)}) (general|symmetric|skew-symmetric|hermitian)"
)
_FOR_SCIPY = str.maketrans({"d": "e", "+": None, "\t": " "})


class _Header(NamedTuple):
    format: str
    field: str
    symmetry: str
    shape: Pair
    entries: int  # as listed, which for a symmetric matrix is one triangle


def read(file: BinaryIO, block: Pair) -> Entries:
    mmread = optional.require("scipy.io", "io").mmread
    lines = _text.Lines(file)
    header = _read_header(lines)
    Geometry(header.shape, block).check()
    limits.check_entries(header.entries)
    with _tidy(lines, header) as tidied:
        # An array with no rows makes scipy divide by zero, which ends the process.
        matrix = header.shape if header.format == "array" and not header.entries else mmread(tidied)
    matrix = optional.require("scipy.sparse", "io").coo_array(matrix)
    entries = _scipy_coo.entries_of(matrix, block)
    if header.format == "coordinate" and header.symmetry != "general":
        _check_one_triangle(entries.rows[: header.entries], entries.cols[: header.entries], header)
    return entries._replace(values=None) if header.field == "pattern" else entries


def write(file: BinaryIO, tensor: BlockSparseTensor) -> None:
    matrix = _scipy_coo.matrix_of(tensor, "coo")
    # A reader takes the digits as float64, so they must be exact in that.
    wide = {"f": np.float64, "c": np.complex128}.get(matrix.dtype.kind, np.int64)
    matrix.data = matrix.data.astype(wide)
    mmwrite = optional.require("scipy.io", "io").mmwrite
    stream = SimpleNamespace(write=file.write, flush=file.flush)  # or scipy seeks, which bz2 cannot
    mmwrite(stream, matrix, precision=17, symmetry="general")


def _read_header(lines: _text.Lines) -> _Header:
    line = lines.next(keep_comments=True)
    while line.startswith(("%", "#")) and "matrixmarket" not in line.lower():
        line = lines.next(keep_comments=True)
    banner = _BANNER.match(" ".join(_SYNONYMS.get(word, word) for word in line.lower().split()))
    if not banner:
        wanted = "a banner like '%%MatrixMarket matrix coordinate real general'"
        raise _text.unexpected(lines.count, wanted, line)
    format, field, symmetry = banner.groups()
    if format == "coordinate":
        rows, cols, entries = _text.counts(lines, ["rows", "columns", "entries"])
    else:
        rows, cols = _text.counts(lines, ["rows", "columns"])
        triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        entries = rows * cols if symmetry == "general" else triangle
    if symmetry != "general" and rows != cols:
        raise ValueError(f"a {symmetry} matrix must be square, got {rows} x {cols}")
    return _Header(format, field, symmetry, (rows, cols), entries)


def _tidy(lines: _text.Lines, header: _Header) -> io.BytesIO:
    """Every line keeps its number, so that scipy's own errors point at the right one."""
    position = _POSITION if header.format == "coordinate" else {}
    columns = {**position, **_FIELDS[header.field]}
    entry = r"[ \t]+".join(columns.values())
    # A comment needs a space before it, or Windows' infinity, 1.#INF, would be read as 1.
    good_line = re.compile(
        rf"^[ \t]*(?:({entry})(?=\s)[ \t]*)?(?:[%#].*)?\n", re.MULTILINE | re.ASCII
    )
    sizes = " ".join(map(str, (*header.shape, header.entries) if position else header.shape))
    tidied = io.BytesIO()
    tidied.write(f"%%MatrixMarket matrix {header.format} {header.field} {header.symmetry}".encode())
    tidied.write(b"\n" + b"%\n" * (lines.count - 2) + sizes.encode() + b"\n")
    found = 0
    for first, batch in lines.batches():
        entries = good_line.findall(batch.lower())
        if len(entries) < batch.count("\n"):
            entries = []
            for number, line in enumerate(batch.split("\n")[:-1], first):
                match = good_line.match(_with_plain_integers(line.lower(), columns) + "\n")
                if not match:
                    raise _text.unexpected(number, ", ".join(columns), line)
                entries.append(match[1] or "")
        found += len(entries) - entries.count("")
        if found > header.entries:
            raise ValueError(f"it has more entries than the {header.entries:,} of its header")
        tidied.write("\n".join(entries).translate(_FOR_SCIPY).encode() + b"\n")
    if found < header.entries:
        raise ValueError(f"it ends after {found:,} of the {header.entries:,} entries of its header")
    tidied.seek(0)
    return tidied


def _with_plain_integers(line: str, columns: dict[str, str]) -> str:
    words = line.split()
    for place, expression in enumerate(list(columns.values())[: len(words)]):
        if expression != _REAL:
            words[place] = _text.as_integer(words[place])
    return " ".join(words)


def _check_one_triangle(rows: np.ndarray, cols: np.ndarray, header: _Header) -> None:
    """An element that is listed on both sides of the diagonal would count twice."""
    above, below, side = rows < cols, rows > cols, header.shape[0]
    if above.any():
        both = np.intersect1d(rows[above] * side + cols[above], cols[below] * side + rows[below])
        if len(both):
            i, j = both[0] // side + 1, both[0] % side + 1
            raise ValueError(
                f"it lists both ({i}, {j}) and ({j}, {i}), but a {header.symmetry} file holds one "
                "triangle; if it holds the whole matrix, its banner should say general"
            )
