import contextlib
import io
import json
import re
import sys

import pytest
import torch

from popsparse_py import _backends
from popsparse_py._bench import runner
from popsparse_py._cli import main


def test_info(capsys):
    assert main(["info"]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in (torch.__version__, "instruction set", "threads", "ipu"))


def test_the_demo_learns_and_agrees_with_dense_attention(capsys):
    assert main(["demo", "--steps", "25", "--context", "384"]) == 0
    out = capsys.readouterr().out
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", out).groups())
    assert after < 0.7 * before and "░" in out
    assert float(re.search(r"any gradient: (\S+)", out)[1]) < 1e-5


def test_the_demo_reads_any_bytes(tmp_path, capsys):
    path = tmp_path / "déjà vu.txt"
    path.write_text("naïve\r\n" * 20, encoding="utf-16")
    assert main(["demo", str(path), "--steps", "1", "--context", "32"]) == 0
    assert f"{path.stat().st_size} bytes" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["demo", "missing.txt"], "missing.txt"),
        (["demo", "empty.txt"], "needs at least 8,194"),
        (["demo", "--context", "1000000"], "at most"),
        (["bench", "nothing-like-this"], "no row"),
    ],
)
def test_errors_are_one_line(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()
    assert main(arguments) == 1
    error = capsys.readouterr().err
    assert words in error and error.count("\n") == 1


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "{}.smtx"],
        ["show", "{}.absent.smtx"],
        ["show", "{}.csv"],
        ["show", "{}.smtx", "--png", "{}.smtx"],
        ["demo", "{}.smtx", "--steps", "1", "--context", "4"],
        ["info", "{}"],
    ],
)
def test_escape_codes_in_a_name_are_written_out(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    name = "é\x1b[2J\x9b\r\n\u202e"
    (tmp_path / f"{name}.smtx").write_text("this is no matrix file")
    with contextlib.suppress(SystemExit):  # argparse's way to refuse
        main([argument.format(name) for argument in arguments])
    assert r"é\x1b[2J\x9b\r\n\u202e" in "".join(capsys.readouterr())


def test_show_on_an_ascii_terminal(tmp_path, monkeypatch):
    (tmp_path / "a.smtx").write_text("2, 6, 5\n0 3 5\n0 1 2 0 1\n")
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    assert main(["show", str(tmp_path / "a.smtx"), "--block", "2"]) == 0
    assert re.search(rb"entries  5\n.* 2x2 +2 ", terminal.buffer.getvalue(), re.DOTALL)


@pytest.mark.parametrize("command", ["info", "demo", "bench --list", "show a.mtx", "build-ipu"])
def test_a_bad_instruction_set_is_one_line(command, monkeypatch, capsys):
    monkeypatch.setenv("POPSPARSE_ISA", "z80")
    monkeypatch.delitem(_backends._loaded, "cpu", raising=False)
    assert main(command.split()) == 1
    out, error = capsys.readouterr()
    assert not out and re.fullmatch(r"popsparse \S+: POPSPARSE_ISA must be .*'z80'\n", error)


def test_bench_as_json(capsys):
    assert main(["bench", "tiny inputs", "--json", "--rounds", "1"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) >= 2
    for row in rows:
        for peer in row["peers"].values():
            assert peer["speedup"] == peer["seconds"] / row["seconds"]


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_bench_refuses_to_time_a_wrong_result(wrong):
    benchmark = runner.Benchmark(
        lambda: torch.tensor(wrong), [runner.Baseline("peer", lambda: torch.ones(()))]
    )
    with pytest.raises(RuntimeError, match="differs from that of peer"):
        runner.run(benchmark, 1)
