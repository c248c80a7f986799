"""What the text formats share."""

from __future__ import annotations

import decimal
import io
import re
from typing import BinaryIO, Iterator

LONGEST_LINE = 2**20  # characters, apart from the lists of a `.smtx` file

# In lower case. Fortran writes 1.5D+03.
DECIMAL = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[ed][-+]?\d+)?"

_COMMENT = re.compile("[%#]")
_SHORT_DECIMAL = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[ed][-+]?\d{1,4})?", re.I | re.ASCII)
_MOST_DIGITS = 40


class Lines:
    """Reads a file's lines, and counts them."""

    def __init__(self, file: BinaryIO) -> None:
        # Only comments may hold more than ASCII, so their encoding does not matter.
        self._text = io.TextIOWrapper(file, "utf-8-sig", "replace")
        self.count = 0

    def next(self, longest: int = LONGEST_LINE, keep_comments: bool = False) -> str:
        """The next line that holds anything, stripped, or "" at the end of the file."""
        while line := self._rest_of_line(longest):
            self.count += 1
            content = (line if keep_comments else _COMMENT.split(line, maxsplit=1)[0]).strip()
            if content:
                return content
        return ""

    def batches(self) -> Iterator[tuple[int, str]]:
        """The remaining lines, many at once, each batch with the number of its first line."""
        while text := self._text.read(LONGEST_LINE):
            first = self.count + 1
            self.count += text.count("\n")
            text += self._rest_of_line(LONGEST_LINE)
            self.count += 1
            yield first, text if text.endswith("\n") else text + "\n"

    def _rest_of_line(self, longest: int) -> str:
        line = self._text.readline(longest + 1)
        if len(line) > longest:
            raise ValueError(f"line {self.count + 1} is longer than {longest:,} characters")
        return line


def unexpected(number: int, wanted: str, line: str) -> ValueError:
    """The error for a line that is not what was wanted, or for "", the end of the file."""
    if not line:
        return ValueError(f"it ends before {wanted}")
    shown = line if len(line) <= 60 else line[:60] + "..."
    return ValueError(f"line {number} should be {wanted}, got {shown!r}")


def as_integer(word: str) -> str:
    """A whole number in plain digits, exactly, if it is written like `7.0` or `1e+16`.

    Programs that hold every number as a float write those. Any other word is returned as it is.
    """
    if word.isdecimal() or not _SHORT_DECIMAL.fullmatch(word):
        return word
    number = decimal.Decimal(word.lower().replace("d", "e"))
    if number.adjusted() >= _MOST_DIGITS or number != int(number):
        return word
    return str(int(number))


def counts(lines: Lines, names: list[str]) -> list[int]:
    """A line of sizes, with spaces or commas between them."""
    line = lines.next()
    words = [as_integer(word) for word in line.replace(",", " ").split()]
    are_counts = all(word.isdecimal() and len(word) <= _MOST_DIGITS for word in words)
    if len(words) != len(names) or not are_counts:
        raise unexpected(lines.count, f"the numbers of {', '.join(names)}", line)
    return [int(word) for word in words]
