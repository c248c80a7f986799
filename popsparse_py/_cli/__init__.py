"""The `popsparse` command.

Each module of `commands` is a subcommand: its docstring is the help, `configure(parser)` adds its
arguments and `run(arguments)` does the work.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from types import ModuleType
from typing import Sequence

from .. import __version__
from . import commands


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
    parser = argparse.ArgumentParser(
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
        arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(f"popsparse {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
