"""The `popsparse` command.

Each module of `commands` is a subcommand: its docstring is the help, `configure(parser)` adds its
arguments and `run(arguments)` does the work.
"""

from __future__ import annotations

import argparse
import codecs
import importlib
import io
import os
import pkgutil
import sys
from types import ModuleType
from typing import Any, NoReturn, Sequence

from .. import __version__, _backends
from .._utils import printing
from . import commands

_IN_ASCII = str.maketrans("█░·", "#+.")  # the symbols of `Layout.draw`


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printing.escaped(message))  # it quotes stray arguments as they are


def _spell_in_ascii(error: Any) -> tuple[str, int]:
    """A codec's error handler, for the characters that the terminal's encoding lacks."""
    lacking = error.object[error.start : error.end]
    return lacking.translate(_IN_ASCII).encode("ascii", "backslashreplace").decode(), error.end


def modules_of(package: ModuleType) -> dict[str, ModuleType]:
    return {
        found.name.replace("_", "-"): importlib.import_module(f"{package.__name__}.{found.name}")
        for found in pkgutil.iter_modules(package.__path__)
    }


def positive(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    codecs.register_error("popsparse_ascii", _spell_in_ascii)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="popsparse_ascii")
    parser = _Parser(
        prog="popsparse", description="Block-sparse attention and matrix products for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"popsparse_py {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in modules_of(commands).items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        _backends.load(
            "cpu"
        )  # so that every command reports a bad POPSPARSE_ISA, before any output
        arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        message = "\n".join(map(printing.escaped, str(error).split("\n")))
        print(f"popsparse {arguments.command}: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
