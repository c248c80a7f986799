"""Every kernel compiles for an A100 and an H100. POPSPARSE_ALL_KERNELS=1 adds every variant."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

EVERY_VARIANT = os.environ.get("POPSPARSE_ALL_KERNELS") == "1"
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MULTIPLYING = {"matmul", "sampled", "forward", "backward_queries", "backward_keys"}


@pytest.fixture(scope="module", params=[80, 86, 90] if EVERY_VARIANT else [80, 90])
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def reports(capability):
    """From another process, as one that has imported the interpreter cannot compile."""
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [str(here.parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, here / "compile_offline.py", str(capability)]
    lines = subprocess.check_output(
        command + ["--all"] * EVERY_VARIANT,
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path},
        text=True,
    )
    return [json.loads(line) for line in lines.splitlines()]


def test_every_kernel_compiles(reports):
    assert {report["kernel"] for report in reports} == MULTIPLYING | {"softmax", "softmax_grad"}


def test_products_use_tensor_cores_unless_tf32_is_off(reports):
    for report in reports:
        wanted = report["kernel"] in MULTIPLYING and report["dtype"] != "fp32"
        assert bool({"mma", "wgmma"} & set(report["instructions"])) == wanted, report


def test_shared_memory_is_within_the_limit(reports, capability):
    assert [report for report in reports if report["shared"] > SHARED_MEMORY[capability]] == []


def test_nothing_spills_registers(reports):
    assert [report for report in reports if report["spills"]] == []


def test_nothing_is_atomic(reports):
    assert [report for report in reports if "atom" in report["instructions"]] == []


def test_the_benchmarked_kernels_are_pipelined_and_keep_their_tiles_on_an_h100(reports, capability):
    timed = [r for r in reports if r["benchmarked"] and r["kernel"] in MULTIPLYING]
    assert {report["kernel"] for report in timed} == MULTIPLYING
    for report in timed:
        assert "cp.async" in report["instructions"], report
        if capability == 90:
            assert "wgmma" in report["instructions"], report
            assert report["window"][0] == int(report["block"]), report
