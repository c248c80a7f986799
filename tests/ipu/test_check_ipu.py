"""`popsparse check-ipu` and its workflow, as processes of their own on the stand-in."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ipu.standin import SITE, sdk

from popsparse_py._cli.check_ipu.cases import CASES

COMMAND = [sys.executable, "-m", "popsparse_py", "check-ipu"]
# A `poptorch` whose ops each go wrong in another way.
FAULTY = """
import importlib, os, sys, time

poptorch = sys.modules["poptorch"] = importlib.import_module("ipu.standin.site.poptorch")
real = poptorch.custom_op

def custom_op(inputs, name, *rest):
    if name == "PopsparsePySampled":
        os.write(2, b"last words of C++\\n")
        os.abort()
    if name == "PopsparsePyAttention":
        raise poptorch.Error("out of memory on tile 0")
    (out,) = real(inputs, name, *rest)
    if name == "PopsparsePySoftmax":
        return [out * float("nan")]
    if name == "PopsparsePyMatMul":  # right, but with a gradient that is 1% too large
        return [out + (out - out.detach()) * 0.01]
    return [out]

poptorch.custom_op = custom_op
"""


@pytest.fixture
def environment(standin, tmp_path):
    """A `poptorch.py` or `pva.py` in `tmp_path` hides the stand-in's."""
    path = os.pathsep.join(map(str, [tmp_path, SITE, sdk.ROOT / "tests", sdk.ROOT]))
    return {**os.environ, **sdk.environment(), "PYTHONPATH": path}


def run(environment, *arguments, **settings):
    variables = {**environment, **settings}
    return subprocess.run([*COMMAND, *arguments], env=variables, capture_output=True, text=True)


def rows(report):
    """The cells of each table row, by its first."""
    found = [re.split(r"\s*\|\s*", line)[1:-1] for line in report.splitlines() if line[:1] == "|"]
    return {cells[0]: cells[1:] for cells in found}


def test_the_workflow_passes_every_case(environment, tmp_path):
    yaml = pytest.importorskip("yaml")
    workflow = yaml.safe_load((sdk.ROOT / ".github" / "workflows" / "ipu.yml").read_text())
    script = workflow["jobs"]["check-ipu"]["steps"][-1]["run"]
    enable, summary = tmp_path / "enable", tmp_path / "summary.md"
    enable.write_text(f'export PYTHONPATH="{environment["PYTHONPATH"]}"\n')
    variables = {**environment, "PYTHONPATH": "", "ENABLE_SDK": enable, "RUNNER_TEMP": tmp_path}
    variables.update(GITHUB_STEP_SUMMARY=summary)
    variables.update(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shell = ["bash", "-eo", "pipefail", "-c", script]  # what `shell: bash` means to GitHub

    assert subprocess.run(shell, env=variables).returncode == 0
    report = summary.read_text()
    assert "**Passed.**" in report and "speed-up" not in report
    assert rows(report)["device"] == ["IPU Model"]
    for name in CASES:
        _, result, _, seconds, memory = rows(report)[name]
        assert result == "ok" and seconds.endswith(" s") and memory.endswith("of 624 KB")

    (tmp_path / "poptorch.py").write_text("raise ImportError('libpoplar.so: no such file')")
    failed = subprocess.run(shell, env=variables, capture_output=True, text=True)
    assert failed.returncode == 1 and "libpoplar.so" in failed.stderr


def test_it_goes_on_after_each_kind_of_fault(environment, tmp_path):
    (tmp_path / "poptorch.py").write_text(FAULTY)
    (tmp_path / "pva.py").write_text("raise ImportError('no libpva')")
    expected = {
        "sampled-product": "crashed: Aborted",
        "sparse-product": "differs from the CPU",
        "softmax": "differs from the CPU",
        "attention": "raised an error",
        "portable": "ok",
    }
    result = run(environment, *expected)
    assert result.returncode == 1
    assert {name: rows(result.stdout)[name][1] for name in expected} == expected
    assert "**Failed:** sampled-product, sparse-product, softmax, attention." in result.stdout
    for words in ("last words of C++", "out of memory on tile 0", "no libpva"):
        assert words in result.stdout
    assert "error in the gradient of blocks: 1.0e-02" in result.stdout


def test_after_a_failed_build_it_runs_what_needs_no_ops(environment):
    result = run(environment, "softmax", "portable", CXX="no-such-compiler")
    assert result.returncode == 1 and "no-such-compiler" in result.stdout
    assert "**Failed:** build. **Not run:** softmax." in result.stdout
    assert rows(result.stdout)["portable"][1] == "ok"


def test_on_hardware_it_times_sparse_beside_dense(environment):
    arguments = "window-speed", "linear-speed", "--length", "16"
    result = run(environment, *arguments, STANDIN_IPU_VERSION="2")
    assert result.returncode == 0, result.stdout
    assert rows(result.stdout)["device"] == ["IPU, version 2"]
    assert len(re.findall(r"dense +\| [\d.]+ ms +\| +\|", result.stdout)) == 2
    assert len(re.findall(r"sparse +\| [\d.]+ ms +\| [\d.]+x", result.stdout)) == 2
    simulated = run(environment, *arguments, "--ipu-model", STANDIN_IPU_VERSION="2")
    assert simulated.returncode == 1 and "needs an IPU" in simulated.stderr


def test_ctrl_c_still_gives_the_report(environment, tmp_path):
    started = tmp_path / "started"
    hang = f"poptorch.custom_op = lambda *_: (open({str(started)!r}, 'w'), time.sleep(600))"
    (tmp_path / "poptorch.py").write_text(FAULTY + hang)
    with subprocess.Popen(
        [*COMMAND, "softmax"],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # jobs may ignore it
    ) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert "**Not run:** softmax." in process.communicate()[0]
    assert process.returncode == 130
