"""Build the IPU ops against the enabled Poplar SDK, and print their library's path."""

from __future__ import annotations

import argparse

from ... import ipu


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments."""


def run(arguments: argparse.Namespace) -> None:
    print(ipu.load())
