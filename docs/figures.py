"""Draws the manual's pictures into this folder. Needs the `plot` extra.

python docs/figures.py                    the patterns
python docs/figures.py density.json       also the chart, from `popsparse bench density: --json`
"""

from __future__ import annotations

import argparse
import json
import re
from collections import Counter
from pathlib import Path

from matplotlib import pyplot

import popsparse_py as ps
from popsparse_py import patterns as P

FOLDER = Path(__file__).parent
SIDE = 64
PATTERNS = {
    "causal()": P.causal(),
    "sliding_window(12)": P.sliding_window(12),
    "band(4, 12)": P.band(4, 12),
    "nearly_diagonal(7)": P.nearly_diagonal(7),
    "strided(8)": P.strided(8),
    "global_tokens([0, 1, 40])": P.global_tokens([0, 1, 40]),
    "block_diagonal(16)": P.block_diagonal(16),
    "documents([24, 10, 30])": P.documents([24, 10, 30]),
    "prefix_lm(20)": P.prefix_lm(20),
    "fixed(16, 2)": P.fixed(16, 2),
    "longformer(8, 2)": P.longformer(8, 2),
    "random_blocks(64, 4, 3)": P.random_blocks(64, 4, 3),
    "bigbird(64, 4)": P.bigbird(64, 4),
    "neighborhood_2d(8, 8, 3)": P.neighborhood_2d(8, 8, 3),
    "neighborhood_3d(4, 4, 4, 3)": P.neighborhood_3d(4, 4, 4, 3),
    "causal() & ~strided(4)": P.causal() & ~P.strided(4),
}


def draw_patterns() -> None:
    figure, panels = pyplot.subplots(4, 4, figsize=(9, 9.4), constrained_layout=True)
    for panel, (name, pattern) in zip(panels.flat, PATTERNS.items()):
        ps.Layout.from_pattern(pattern, (SIDE, SIDE), block=1).plot(panel)
        panel.set(xticks=[], yticks=[])
        panel.set_title(name, fontsize=9, family="monospace")
    figure.savefig(FOLDER / "patterns.png", dpi=90)


def draw_density(results: Path) -> None:
    """One panel for each precision, with a line for each block size."""
    lines: dict[str, dict[str, dict[int, float]]] = {}
    peers: dict[str, list[str]] = {}
    for row in json.loads(results.read_text())["rows"]:
        found = re.fullmatch(r"density: block (\d+), (\d+)% kept(?:, (\w+))?", row["name"])
        if found:
            precision, peer = found[3] or "float32", row["best_dense"]
            line = lines.setdefault(precision, {}).setdefault(found[1], {})
            line[int(found[2])] = row["peers"][peer]["speedup"]
            peers.setdefault(precision, []).append("torch float32" if peer == "dense" else peer)
    if not lines:
        raise SystemExit(f"{results} has no row of `popsparse bench density: --json`")
    size = 0.6 + 3.6 * len(lines), 4.2
    figure, (panels,) = pyplot.subplots(
        1, len(lines), figsize=size, sharey=True, squeeze=False, constrained_layout=True
    )
    ticks = [1, 2, 5, 10, 20, 50, 100]
    colours: dict[str, str] = {}
    for panel, (precision, blocks) in zip(panels, lines.items()):
        panel.loglog([1, 100], [100, 1], ":", color="grey", label="cost in proportion to blocks")
        for block, line in blocks.items():
            style = {"color": colours.setdefault(block, f"C{len(colours)}"), "marker": "o"}
            panel.loglog(
                list(line), list(line.values()), label=f"{block} x {block} blocks", **style
            )
        panel.axhline(1, color="black", linewidth=0.8)
        names = "\nor ".join(name for name, _ in Counter(peers[precision]).most_common())
        panel.set_title(f"{precision}, against {names}", fontsize=10)
        panel.set_xticks(ticks, [f"{tick}%" for tick in ticks])
        panel.set_xlabel("Blocks kept")
        panel.grid(alpha=0.3)
    lowest = panels[0].get_ylim()[0]
    speedups = [tick for tick in (0.02, 0.05, 0.1, 0.2, 0.5, *ticks) if tick >= lowest]
    panels[0].set_yticks(speedups, [f"{tick}x" for tick in speedups])
    panels[0].set_ylabel("Speed-up over the best dense form")
    panels[0].legend(fontsize=8)
    for panel in panels:
        panel.minorticks_off()
    figure.savefig(FOLDER / "density.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="?", type=Path)
    results = parser.parse_args().results
    draw_patterns()
    if results:
        draw_density(results)
