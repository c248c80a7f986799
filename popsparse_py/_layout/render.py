"""Draws a layout as text, as SVG or with matplotlib."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from .._utils import optional
from . import arithmetic
from .arithmetic import Pair
from .index import BlockIndex

_SYMBOLS = "·", "░", "█"  # empty, partial and full
# Empty, five shades of partial, and full.
_COLORS = ("#ffffff", "#fdd0a2", "#fdae6b", "#fd8d3c", "#f16913", "#d94801", "#08306b")
_EMPTY, _FULL = 0, len(_COLORS) - 1

_MOST_PANELS = 64
CELLS_ACROSS_FIGURE = 4096
_SVG_PANELS, _SVG_CELLS, _SVG_PIXELS, _SVG_GAP = 16, 64, 192, 22


def coverage(index: BlockIndex, side: int) -> tuple[np.ndarray, Pair]:
    """The kept share of each cell, `[groups, rows, columns]`, and a cell's size in elements.

    A cell is whole blocks, and as square as they allow. There are at most `side` cells each way,
    and the work is proportional to the stored blocks.
    """
    down, across = (max(1, -(-max(index.shape) // (side * size))) for size in index.block)
    extent = down * index.block[0], across * index.block[1]
    sizes = [
        np.diff(np.append(np.arange(0, length, step), length))
        for length, step in zip(index.shape, extent)
    ]
    cells = (index.groups, len(sizes[0]), len(sizes[1]))
    kept = np.zeros(cells[0] * cells[1] * cells[2])
    (group, row, col), counts = index.coordinates(), index.kept_counts()
    for part in arithmetic.slices(index.num_blocks, max(2**18, len(kept))):
        cell = (group[part] * cells[1] + row[part] // down) * cells[2] + col[part] // across
        kept += np.bincount(cell, counts[part], len(kept))
    return kept.reshape(cells) / np.outer(*sizes), extent


def draw(index: BlockIndex, side: int) -> str:
    shares, _ = coverage(index, side)
    empty, partial, full = _SYMBOLS
    symbols = np.where(shares == 0, empty, np.where(shares == 1, full, partial))
    pictures = ["\n".join("".join(line) for line in group) for group in symbols]
    if index.grouped:
        pictures = [f"group {group}\n{picture}" for group, picture in enumerate(pictures)]
    return "\n".join(pictures)


def _shades(index: BlockIndex, side: int) -> tuple[np.ndarray, Pair]:
    """`[groups, rows, columns]`: each cell's place in `_COLORS`; and a cell's size in elements.

    Partial cells are shaded against the densest of them, so that a very sparse matrix still shows
    its structure.
    """
    shares, cell = coverage(index, side)
    densest = shares.max(where=shares < 1, initial=0) or 1
    partial = np.ceil(shares / densest * (_FULL - 1))
    return np.where(shares == 1, _FULL, partial).astype(np.uint8), cell


def _box(index: BlockIndex) -> tuple[float, float]:
    """A panel's height and width, the longer being 1. A sliver is widened so that it shows."""
    rows, cols = (max(side / max(*index.shape, 1), 1 / 8) for side in index.shape)
    return rows, cols


def plot(index: BlockIndex, ax: Any, size: int) -> Any:
    """Draws each group on one of `ax`, or on a new figure. Returns the figure."""
    matplotlib_axes = optional.require("matplotlib.axes", "plot")
    colors = optional.require("matplotlib.colors", "plot")
    axes = _new_panels(index) if ax is None else np.ravel(np.array(ax, object))
    if not all(isinstance(panel, matplotlib_axes.Axes) for panel in axes):
        raise TypeError(f"ax must be matplotlib axes, or a sequence of them, got {ax!r}")
    if len(axes) < index.groups:
        raise ValueError(f"ax must hold axes for each of {index.groups} groups, got {len(axes)}")
    shades, cell = _shades(index, min(size, CELLS_ACROSS_FIGURE // math.isqrt(index.groups)))
    palette = (colors.to_rgba_array(_COLORS) * 255).round().astype(np.uint8)
    (rows, cols), (height, width) = index.shape, _box(index)
    for group, (panel, cells) in enumerate(zip(axes, shades)):
        if cells.size:
            extent = (0, cells.shape[1] * cell[1], cells.shape[0] * cell[0], 0)
            panel.imshow(palette[cells], extent=extent, aspect="auto")
        panel.set(xlim=(0, max(cols, 1)), ylim=(max(rows, 1), 0), box_aspect=height / width)
        panel.locator_params(nbins=4, integer=True)
        for spine in panel.spines.values():  # or the frame would hide global tokens
            spine.set_position(("outward", 2))
        if index.grouped:
            panel.set_title(f"group {group}")
    return axes[0].figure


def _new_panels(index: BlockIndex) -> Any:
    if index.groups > _MOST_PANELS:
        raise ValueError(
            f"a new figure holds at most {_MOST_PANELS} groups, got {index.groups}; pass axes as ax"
        )
    pyplot = optional.require("matplotlib.pyplot", "plot")
    patch = optional.require("matplotlib.patches", "plot").Patch
    across = math.ceil(math.sqrt(index.groups))
    down = -(-index.groups // across)
    inches, (height, width) = max(2.2, 6 / across), _box(index)
    figure = pyplot.figure(
        figsize=(max(4, across * (inches * width + 0.6)), down * (inches * height + 0.6) + 0.5),
        constrained_layout=True,
    )
    keys = {"full": _COLORS[_FULL], "partial": _COLORS[3], "empty": _COLORS[_EMPTY]}
    handles = [patch(facecolor=fill, edgecolor="grey", label=name) for name, fill in keys.items()]
    figure.legend(handles=handles, loc="outside lower center", ncol=3, frameon=False)
    return [figure.add_subplot(down, across, group + 1) for group in range(index.groups)]


def svg(index: BlockIndex) -> str:
    """A small picture of the first groups, with a caption."""
    shown = min(index.groups, _SVG_PANELS)
    # Cells are counted for every group, so a great many groups get fewer each.
    side = max(1, min(_SVG_CELLS, CELLS_ACROSS_FIGURE // math.isqrt(index.groups)))
    shades, cell = _shades(index, side)
    height, width = (round(_SVG_PIXELS * share) for share in _box(index))
    view = f"0 0 {index.shape[1] / cell[1]:g} {index.shape[0] / cell[0]:g}"
    title_height = _SVG_GAP if index.grouped else 0
    pitch_x, pitch_y = max(width, 60) + _SVG_GAP, height + title_height
    parts = []
    for group in range(shown):
        x, y = 4 + group % 4 * pitch_x, 4 + group // 4 * pitch_y + title_height
        place = f'x="{x}" y="{y}" width="{width}" height="{height}"'
        parts.append(
            f'<rect {place} fill="white" stroke="grey" stroke-width="2" paint-order="stroke"/>'
        )
        if index.grouped:
            parts.append(f'<text x="{x}" y="{y - 5}">group {group}</text>')
        parts.append(
            f'<svg {place} viewBox="{view}" preserveAspectRatio="none" '
            f'shape-rendering="crispEdges">{_paths(shades[group])}</svg>'
        )
    caption = "{} x {}, blocks of {} x {}: {:,} stored".format(
        *index.shape, *index.block, index.num_blocks
    )
    if shown < index.groups:
        caption += f"; the first {shown} of {index.groups} groups"
    bottom = -(-shown // 4) * pitch_y + _SVG_GAP
    right = max(min(shown, 4) * pitch_x, 7 * len(caption) + 8)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" height="{bottom + 6}" '
        f'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        f'{"".join(parts)}<text x="4" y="{bottom}">{caption}</text></svg>'
    )


def _paths(cells: np.ndarray) -> str:
    """SVG for `[rows, columns]` shades: a path per color, and a rectangle per run of cells."""
    runs: dict[int, list[str]] = {}
    for y, line in enumerate(cells.tolist()):
        x = 0
        for shade, run in itertools.groupby(line):
            length = len(list(run))
            if shade != _EMPTY:
                runs.setdefault(shade, []).append(f"M{x} {y}h{length}v1h-{length}z")
            x += length
    return "".join(f'<path fill="{_COLORS[shade]}" d="{"".join(runs[shade])}"/>' for shade in runs)
