"""Size limits. Input past them is refused before its memory is allocated."""

from __future__ import annotations

MAX_SIDE = 2**31 - 1  # rows, or columns, of one matrix
MAX_BLOCK_ELEMENTS = 2**24
MAX_BLOCK_LINES = 2**27  # block rows, or block columns, of all groups together
MAX_BLOCKS = 2**28  # stored blocks
MAX_VALUES = 2**33  # value slots, and listed entries, of one matrix that is built from coordinates
MAX_TILE_BYTES = 2**31  # the packed pool of distinct tiles
MAX_POSITION = 2**60  # offsets and pattern arguments, so that their sums fit in 64 bits


def check(what: str, amount: int, limit: int, advice: str = "") -> None:
    if amount > limit:
        raise ValueError(f"{what} would be {amount:,}, past the limit of {limit:,}{advice}")


def check_blocks(count: int) -> None:
    advice = "; use a larger block or a sparser mask"
    check("the number of stored blocks", count, MAX_BLOCKS, advice)


def check_entries(count: int) -> None:
    check("the number of entries", count, MAX_VALUES)


def check_values(count: int) -> None:
    check("the number of stored values", count, MAX_VALUES, "; use a smaller block")


def check_tile_bytes(count: int) -> None:
    check("the bytes of mask tiles", count, MAX_TILE_BYTES, "; use a smaller block")
