import json
import re

import pytest
import torch

from popsparse_py._cli import main, timing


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


def test_bench_as_json(capsys):
    assert main(["bench", "tiny inputs", "--json", "--rounds", "1"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) >= 2
    for row in rows:
        for peer in row["peers"].values():
            assert peer["speedup"] == peer["seconds"] / row["seconds"]


@pytest.mark.parametrize("wrong", [1.01, float("nan")])
def test_bench_refuses_to_time_a_wrong_result(wrong):
    contest = timing.Contest(
        lambda: torch.tensor(wrong), [timing.Peer("peer", lambda: torch.ones(()))]
    )
    with pytest.raises(RuntimeError, match="differs from that of peer"):
        timing.hold(contest, 1)
