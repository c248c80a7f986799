"""Makes text from outside, such as a file's name, safe to print."""

from __future__ import annotations


def escaped(text: str) -> str:
    """With control codes and other unprintable characters written out, as `repr` writes them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
