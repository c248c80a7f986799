"""Matrix Market, through scipy.

scipy gets a checked and normalized copy of the text. On its own it allocates whatever a header
claims and, depending on its version, reads `1,5` as 1, refuses comments among the entries, or never
returns from a file that ends in its header.
"""

from __future__ import annotations

import io
import math
import re
from types import SimpleNamespace
from typing import BinaryIO, Callable, NamedTuple, TextIO

import numpy as np

from .._layout import limits
from .._layout.index import Geometry
from .._utils import checks, optional
from ..interop import _coo, _scipy
from ..tensor import BlockSparseTensor
from . import _text

# The columns of an entry: each one's name in errors, and its regular expression.
_INDEX = r"0*(?:[1-9]\d{0,8}|[12]\d{9})"  # from 1, and too small to wrap in 32 bits
_REAL = rf"(?:{_text.MANTISSA}(?:[ed][-+]?\d+)?|[-+]?(?:inf(?:inity)?|nan))"  # Fortran: 1.5D+03
_POSITION = {"a row from 1": _INDEX, "a column from 1": _INDEX}
_FIELDS = {
    "real": {"a real value": _REAL},
    "integer": {"an integer value": r"[-+]?\d+"},
    "unsigned-integer": {"an unsigned value": r"\+?\d+"},
    "complex": {"a real part": _REAL, "an imaginary part": _REAL},
    "pattern": {},
}
_SYNONYMS = {"double": "real", "float": "real", "int": "integer"}
_BANNER = re.compile(
    r"%+ ?matrixmarket matrix (coordinate|array(?! pattern))"
    rf" ({'|'.join(_FIELDS)}) (general|symmetric|skew-symmetric|hermitian)"
)
_FOR_SCIPY = str.maketrans({"d": "e", "+": None, "\t": " "})


class _Header(NamedTuple):
    format: str
    field: str
    symmetry: str
    shape: checks.Pair
    entries: int  # as listed, which for a symmetric matrix is one triangle
    lines: int


def read(file: BinaryIO, block: checks.Pair) -> _coo.Blocks:
    mmread, text = optional.require("scipy.io", "io").mmread, _text.decode(file)
    header = _read_header(enumerate(text, 1))
    Geometry(header.shape, block).check()
    limits.check_entries(header.entries)
    with _normalize(text, header) as copy:
        # An array with no rows makes scipy divide by zero, which ends the process.
        matrix = header.shape if header.format == "array" and not header.entries else mmread(copy)
        matrix = optional.require("scipy.sparse", "io").coo_array(matrix)
        is_integer = header.field == "integer"
        if header.symmetry == "skew-symmetric" and is_integer and -(2**63) in matrix.data:
            raise ValueError("it is skew-symmetric, but -2**63 cannot be negated in int64")
        if not np.isfinite(matrix.data).all():
            _check_range(copy.getvalue())
    entries = _scipy.blocks_of(matrix, block)
    if header.format == "coordinate" and header.symmetry != "general":
        _check_one_triangle(entries.rows[: header.entries], entries.cols[: header.entries], header)
    return entries._replace(values=None) if header.field == "pattern" else entries


def writer(tensor: BlockSparseTensor) -> Callable[[BinaryIO], None]:
    mmwrite, matrix = optional.require("scipy.io", "io").mmwrite, _scipy.to_scipy(tensor, "coo")
    # A reader takes the digits as float64, so they must be exact in that.
    dtype = {"f": np.float64, "c": np.complex128}.get(matrix.dtype.kind, np.int64)
    matrix.data = _scipy.without_wide_unsigned(matrix.data).astype(dtype)

    def write(file: BinaryIO) -> None:
        stream = SimpleNamespace(write=file.write, flush=file.flush)  # scipy would seek; bz2 cannot
        mmwrite(stream, matrix, precision=17, symmetry="general")

    return write


def _read_header(lines: _text.Lines) -> _Header:
    is_banner = re.compile(r"\s*[^\s%#]|.*matrixmarket", re.IGNORECASE).match  # or no comment
    number, line = next(((n, x.strip()) for n, x in lines if is_banner(x)), (0, ""))
    words = line.lower().replace("_", "-").split()
    banner = _BANNER.match(" ".join(_SYNONYMS.get(word, word) for word in words))
    if not banner:
        wanted = "a banner like '%%MatrixMarket matrix coordinate real general'"
        raise _text.unexpected(number, line, wanted)
    format, field, symmetry = banner.groups()
    if (field, symmetry) == ("unsigned-integer", "skew-symmetric"):
        raise ValueError("it is skew-symmetric, but unsigned values cannot be negated")
    number, line = _text.next_line(lines)
    if format == "coordinate":
        rows, cols, entries = _text.sizes(number, line, ["rows", "columns", "entries"])
    else:
        rows, cols = _text.sizes(number, line, ["rows", "columns"])
        triangle = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        entries = rows * cols if symmetry == "general" else triangle
    if symmetry != "general" and rows != cols:
        raise ValueError(f"a {symmetry} matrix must be square, got {rows} x {cols}")
    return _Header(format, field, symmetry, (rows, cols), entries, number)


def _normalize(text: TextIO, header: _Header) -> io.BytesIO:
    """Every line keeps its number, so that scipy's own errors point at the right one."""
    position = _POSITION if header.format == "coordinate" else {}
    columns = {**position, **_FIELDS[header.field]}
    entry = r"[ \t]+".join(columns.values())
    # A comment needs a space before it, or Windows' infinity, 1.#INF, would be read as 1.
    valid = re.compile(rf"^[ \t]*(?:({entry})(?=\s)[ \t]*)?(?:[%#].*)?\n", re.MULTILINE | re.ASCII)
    sizes = " ".join(map(str, (*header.shape, header.entries) if position else header.shape))
    copy, found, done = io.BytesIO(), 0, header.lines
    copy.write(f"%%MatrixMarket matrix {header.format} {header.field} {header.symmetry}".encode())
    copy.write(b"\n" + b"%\n" * (done - 2) + sizes.encode() + b"\n")
    while chunk := text.read(2**20) + text.readline():
        chunk = chunk if chunk.endswith("\n") else chunk + "\n"
        entries = valid.findall(chunk.lower())
        if len(entries) < chunk.count("\n"):
            entries = []
            for number, line in enumerate(chunk.split("\n")[:-1], done + 1):
                words = line.lower().split()
                for place, expression in zip(range(len(words)), columns.values()):
                    if expression != _REAL:
                        words[place] = _text.as_integer(words[place])
                if not (match := valid.match(" ".join(words) + "\n")):
                    raise _text.unexpected(number, line, ", ".join(columns))
                entries.append(match[1] or "")
        done, found = done + len(entries), found + len(entries) - entries.count("")
        if found > header.entries:
            raise ValueError(f"it has more entries than the {header.entries:,} of its header")
        copy.write("\n".join(entries).translate(_FOR_SCIPY).encode() + b"\n")
    if found < header.entries:
        raise ValueError(f"it ends after {found:,} of the {header.entries:,} entries of its header")
    copy.seek(0)
    return copy


def _check_range(normalized: bytes) -> None:
    for number, line in enumerate(io.BytesIO(normalized), 1):
        if any(word[-1:] in b"0123456789." and math.isinf(float(word)) for word in line.split()):
            raise _text.unexpected(number, line.decode().strip(), "within the range of float64")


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
