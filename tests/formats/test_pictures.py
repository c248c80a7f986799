import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import popsparse_py as ps
from popsparse_py import _cli
from popsparse_py import patterns as P

SVG = "{http://www.w3.org/2000/svg}"
WHITE, ORANGE, BLUE = "#ffffff", "#d94801", "#08306b"
CAUSAL = [[ORANGE, WHITE, WHITE], [BLUE, ORANGE, WHITE], [BLUE, BLUE, ORANGE]]


@pytest.fixture
def pyplot():
    pytest.importorskip("matplotlib").use("agg")
    module = pytest.importorskip("matplotlib.pyplot")
    yield module
    module.close("all")


def colours(panel):
    image = panel.images[0].get_array().tolist()
    return [["#" + bytes(pixel[:3]).hex() for pixel in line] for line in image]


def test_full_partial_and_empty_blocks(pyplot):
    figure = ps.Layout.from_pattern(P.causal(), (12, 12), 4).plot()
    assert [colours(panel) for panel in figure.axes] == [CAUSAL]
    assert [text.get_text() for text in figure.legends[0].texts] == ["full", "partial", "empty"]


def test_one_panel_for_each_group_on_given_axes(pyplot):
    layout = ps.Layout.from_pattern([P.causal(), P.full(), ~P.full()], (12, 12), 4)
    figure, axes = pyplot.subplots(2, 2)
    assert layout.plot(axes) is figure
    expected = [CAUSAL, [[BLUE] * 3] * 3, [[WHITE] * 3] * 3]
    for drawn in (figure.axes[:3], layout.plot().axes):
        assert [colours(panel) for panel in drawn] == expected
        assert [panel.get_title() for panel in drawn] == ["group 0", "group 1", "group 2"]
    with pytest.raises(ValueError, match="each of 3 groups, got 1"):
        layout.plot(axes[1, 1])
    with pytest.raises(TypeError, match="ax must be matplotlib axes"):
        layout.plot(figure)


def test_axes_count_elements_and_end_at_a_ragged_edge(pyplot):
    (panel,) = ps.Layout.from_pattern(P.full(), (10, 21), (4, 8)).plot().axes
    assert (panel.get_xlim(), panel.get_ylim()) == ((0, 21), (10, 0))
    assert list(panel.images[0].get_extent()) == [0, 24, 12, 0]
    assert colours(panel) == [[BLUE] * 3] * 3


def test_a_million_tokens_make_a_small_picture_that_hides_nothing(pyplot):
    layout = ps.Layout.from_pattern(P.sliding_window(256), (2**20, 2**20), 128)
    drawn = np.array(colours(layout.plot(size=128).axes[0])) != WHITE
    assert np.array_equal(drawn, np.eye(128) + np.eye(128, k=-1))
    assert len(layout._repr_svg_()) < 10_000


def test_cells_stay_square_when_blocks_are_not():
    layout = ps.Layout.from_pattern(P.block_diagonal(64), (256, 256), (1, 64))
    assert layout.draw(4).split() == ["█···", "·█··", "··█·", "···█"]


@pytest.mark.parametrize("shape", [(0, 0), (0, 5), (1, 10**6)])
def test_degenerate_shapes(pyplot, shape):
    layout = ps.Layout.from_pattern(P.causal(), shape, 16)
    layout.plot().canvas.draw()
    assert f"{shape[0]} x {shape[1]}" in "".join(ElementTree.XML(layout._repr_svg_()).itertext())


def test_the_notebook_picture_needs_no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    layout = ps.Layout.from_pattern(P.causal(), (12, 12), 4)
    cells = [[WHITE] * 3 for _ in range(3)]
    for path in ElementTree.XML(layout._repr_svg_()).iter(SVG + "path"):
        for run in re.findall(r"M(\d+) (\d+)h(\d+)", path.get("d")):
            x, y, length = map(int, run)
            cells[y][x : x + length] = [path.get("fill")] * length
    assert cells == CAUSAL
    with pytest.raises(ModuleNotFoundError, match=r"popsparse_py\[plot\]"):
        layout.plot()


def test_the_notebook_picture_says_when_it_leaves_groups_out():
    picture = ElementTree.XML(ps.Layout.from_dense_mask(torch.ones(20, 4, 4), 2)._repr_svg_())
    assert len(picture.findall(SVG + "svg")) == 16
    assert "the first 16 of 20 groups" in "".join(picture.itertext())


@pytest.fixture
def path(tmp_path):
    """Two full 4x4 blocks and one stray element."""
    matrix = torch.block_diag(torch.ones(4, 4), torch.ones(4, 4))
    matrix[0, 7] = 1
    ps.io.save(tmp_path / "a.smtx", ps.SparseCS(matrix).to_block_sparse())
    return str(tmp_path / "a.smtx")


def test_show(path, capsys):
    assert _cli.main(["show", path, "--block", "4"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:6] == ["shape 8 x 8", "entries 33", "density 51.6%", "", "█░", "·█"]
    table = {"1x1 33 51.6% 1.00x", "1x4 9 56.2% 1.09x", "4x4 3 75% 1.45x", "16x16 1 100% 7.76x"}
    assert table <= set(lines)


def test_show_adds_the_chosen_block_and_saves_a_picture(path, tmp_path, capsys, pyplot):
    assert _cli.main(["show", path, "--block", "8x3", "--png", str(tmp_path / "out")]) == 0
    assert re.search(r"8x3 +3 +100% +2.18x", capsys.readouterr().out)
    pixels = (pyplot.imread(tmp_path / "out")[..., :3] * 255).round()
    assert (pixels == list(bytes.fromhex(ORANGE[1:]))).all(axis=2).mean() > 0.1


def test_show_with_no_entries(tmp_path, capsys):
    (tmp_path / "a.smtx").write_text("2, 2, 0\n0 0 0\n")
    assert _cli.main(["show", str(tmp_path / "a.smtx")]) == 0
    assert "density  0%" in capsys.readouterr().out


def test_show_reports_errors_in_one_line(path, capsys):
    assert _cli.main(["show", path, "--png", path]) == 1
    assert "must not name the matrix file" in capsys.readouterr().err
    with open(path, "a") as file:
        file.write("1\n")
    assert _cli.main(["show", path]) == 1
    assert re.fullmatch(
        r"popsparse show: cannot read .*a\.smtx': line 4 .*\n", capsys.readouterr().err
    )
