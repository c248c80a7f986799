"""The `popsparse` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
from typing import Any, Sequence

from .. import __version__, _backends, ipu
from . import bench, check_ipu, demo, info, show


def _build_ipu(arguments: argparse.Namespace) -> None:
    """Build the IPU ops against the enabled Poplar SDK, and print their library's path."""
    print(ipu.load())


# Each command's function, whose docstring is its help, and the function that adds its arguments.
_COMMANDS: dict[str, tuple[Any, Any]] = {
    "bench": (bench.run, bench.configure),
    "build-ipu": (_build_ipu, None),
    "check-ipu": (check_ipu.run, check_ipu.configure),
    "demo": (demo.run, demo.configure),
    "info": (info.run, None),
    "show": (show.run, show.configure),
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    parser = argparse.ArgumentParser(
        prog="popsparse", description="Block-sparse attention and matrix products for PyTorch."
    )
    parser.add_argument("--version", action="version", version=f"popsparse_py {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (run, configure) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
        subparser.set_defaults(run=run)
        if configure:
            configure(subparser)
    arguments, extra = parser.parse_known_args(argv)
    if extra:  # argparse would print their control characters unescaped
        parser.error(f"unrecognized arguments: {extra!r}")
    try:
        _backends.load("cpu")  # so that every command reports a bad POPSPARSE_ISA before any output
        arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has exited
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(f"popsparse {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
