"""What `popsparse check-ipu` does with no SDK, and its worker and report."""

import os
import select
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from popsparse_py._cli import main
from popsparse_py._cli.check_ipu.cases import CASES
from popsparse_py._cli.check_ipu.device import Compilation
from popsparse_py._cli.check_ipu.report import Report
from popsparse_py._cli.check_ipu.speed import Timing
from popsparse_py._cli.check_ipu.worker import Outcome, Worker


@pytest.mark.skipif(find_spec("poptorch") is not None, reason="there is an SDK")
def test_without_an_sdk_it_says_so(capsys):
    assert main(["check-ipu"]) == 1
    out, error = capsys.readouterr()
    assert not out and "no Poplar SDK" in error and error.count("\n") == 1


def test_an_unknown_case_is_refused(capsys):
    assert main(["check-ipu", "sofmax"]) == 1
    assert "no case 'sofmax'" in capsys.readouterr().err


@pytest.mark.parametrize("share", [0, 0.2, 0.5])
def test_the_case_of_dropout_fails_at_another_rate(share):
    torch.manual_seed(0)
    reference = CASES["attention-dropout"].make().reference
    draws = torch.rand(1, 2, 96, 96)
    reference(draws >= 0.25)
    with pytest.raises(ValueError, match="of the weights, and not 25%"):
        reference(draws >= share)


def test_a_step_that_hangs_ends_with_the_programs_that_it_started(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    worker = Worker(tmp_path / "log", 60)
    try:
        worker.call(subprocess.check_call, ["sh", "-c", f"exec 3>'{tmp_path}/pipe'; sleep 60 &"])
        worker.timeout = 1
        assert worker.call(os.system, "echo waiting; sleep 60") == (
            None,
            "timed out after 1 s",
            "waiting\n",
        )
    finally:
        worker.stop()
    assert select.select([pipe], [], [], 30)[0]  # its last writer has gone
    os.close(pipe)


def test_a_log_stays_a_short_block_of_text_without_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    log = f"\x1b[31m```\x07\n{Path.home()}/model.py\n" + "noise\n" * 1000 + "the cause"
    report = Report({}, ["softmax"])
    report.add_case("softmax", "float32", Outcome(None, "raised an error", log))
    text = str(report)
    assert "````\n```\n~/model.py\n" in text and text.endswith("the cause\n````")
    assert text.count("\n") < 100


def test_a_dense_model_that_does_not_fit_is_no_failure():
    def timed(seconds):
        return Outcome(Timing(Compilation(1.0, (1024, 2048), ""), {"out": 0.0}, 1e-2, seconds))

    report = Report({}, ["fits", "too large"])
    report.add_speed("fits", sparse=timed(0.002), dense=timed(0.005))
    report.add_speed("too large", sparse=timed(0.002), dense=Outcome(None, "raised an error"))
    assert "2.50x" in str(report) and "raised an error" in str(report) and not report.failed
