"""Lines and integers, for both text formats."""

from __future__ import annotations

import decimal
import io
import re
from typing import BinaryIO, Iterator, TextIO, Tuple

Lines = Iterator[Tuple[int, str]]  # each with its number, from 1

MANTISSA = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)"
_SHORT_DECIMAL = re.compile(MANTISSA + r"(?:[ed][-+]?\d{1,4})?", re.IGNORECASE | re.ASCII)


def decode(file: BinaryIO) -> TextIO:
    return io.TextIOWrapper(file, "utf-8-sig", "replace")  # only comments may be other than ASCII


def next_line(lines: Lines) -> tuple[int, str]:
    """The next line that is not blank, without its comment; "" at the end of the file."""
    stripped = ((n, line.partition("%")[0].partition("#")[0].strip()) for n, line in lines)
    return next(((n, line) for n, line in stripped if line), (0, ""))


def unexpected(number: int, line: str, wanted: str) -> ValueError:
    if not line:
        return ValueError(f"it ends before {wanted}")
    shown = line if len(line) <= 60 else line[:60] + "..."
    return ValueError(f"line {number} should be {wanted}, got {shown!r}")


def as_integer(word: str) -> str:
    """Rewrites a whole number such as `7.0` or `1e+16` in plain digits, and leaves other words."""
    if word.isdecimal() or not _SHORT_DECIMAL.fullmatch(word):
        return word
    number = decimal.Decimal(word.lower().replace("d", "e"))
    return str(int(number)) if number.adjusted() < 40 and number == int(number) else word


def sizes(number: int, line: str, names: list[str]) -> list[int]:
    """Parses a line of sizes, with spaces or commas between them."""
    words = [as_integer(word) for word in line.replace(",", " ").split()]
    if len(words) != len(names) or not all(x.isdecimal() and len(x) <= 40 for x in words):
        raise unexpected(number, line, f"the numbers of {', '.join(names)}")
    return [int(word) for word in words]
