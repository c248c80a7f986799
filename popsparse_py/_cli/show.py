"""`popsparse show`."""

from __future__ import annotations

import argparse
import os

import numpy as np
from tabulate import tabulate

from .._layout.arithmetic import Pair
from .._layout.index import Geometry
from .._utils import files, optional
from ..interop._coo import Blocks, unblock
from ..io import _reading
from ..layout import Layout
from .arguments import positive

_COMMON_BLOCKS = [(1, 1), (1, 4), *((side, side) for side in (2, 4, 8, 16, 32, 64, 128))]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="a .mtx, .mm or .smtx file, also as .gz, .bz2 or .xz, or a .npz file",
    )
    parser.add_argument(
        "--block",
        type=_block,
        default=(1, 1),
        metavar="N",
        help="draw blocks of this size, such as 16 or 1x4 (default: 1)",
    )
    parser.add_argument("--png", metavar="OUT", help="also save the picture; needs the plot extra")


def _block(text: str) -> Pair:
    height, separator, width = text.lower().partition("x")
    return positive(height), positive(width if separator else height)


def _count_blocks(entries: Blocks, block: Pair) -> int:
    keys = np.sort(entries.rows // block[0] * entries.geometry.shape[1] + entries.cols // block[1])
    return int(np.count_nonzero(np.diff(keys, prepend=-1)))


def _fill_in_table(entries: Blocks, kept: int, chosen: Pair) -> str:
    rows = []
    for height, width in sorted({*_COMMON_BLOCKS, chosen}):
        stored = _count_blocks(entries, (height, width))
        grid = Geometry(entries.geometry.shape, (height, width)).grid
        share = _percent(stored, grid[0] * grid[1])
        fill_in = f"{stored * height * width / kept:,.2f}x" if kept else "-"
        rows.append([f"{height}x{width}", f"{stored:,}", share, fill_in])
    headers = ["block", "stored blocks", "of all", "fill-in"]
    return tabulate(rows, headers, "plain", stralign="right", disable_numparse=True)


def _percent(part: int, whole: int) -> str:
    return f"{100 * part / max(whole, 1):.3g}%"


def _save_picture(layout: Layout, path: str) -> None:
    figure = layout.plot()
    try:
        with files.replacing(path) as file:
            figure.savefig(file, format="png", dpi=150)
    finally:
        optional.require("matplotlib.pyplot", "plot").close(figure)


def run(arguments: argparse.Namespace) -> None:
    """Describe a sparse matrix file: shape, density, picture and the cost of each block size."""
    png, block = arguments.png, arguments.block
    if png and os.path.realpath(png) == os.path.realpath(arguments.file):
        raise ValueError(f"--png must not name the matrix file itself, got {png!r}")
    with _reading(arguments.file, block) as (rows, cols, _, source):
        entries = Blocks(*unblock(rows, cols, source.block), None, Geometry(source.shape, (1, 1)))
        layout = Layout.from_indices(entries.rows, entries.cols, entries.geometry.shape, block)
    if png:
        _save_picture(layout, png)
    (height, width), kept = entries.geometry.shape, _count_blocks(entries, (1, 1))
    print(f"shape    {height} x {width}")
    print(f"entries  {kept:,}")
    print(f"density  {_percent(kept, height * width)}")
    print(f"\n{layout.draw()}\n█ full, ░ partial, · empty\n")
    print(_fill_in_table(entries, kept, block))
    print("\nFill-in is the values stored for each entry: choose a large block where it is near 1.")
