"""The kernels compile for an A100 and an H100. POPSPARSE_ALL_KERNELS=1 adds every variant."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import machine_code

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")

EVERY_VARIANT = os.environ.get("POPSPARSE_ALL_KERNELS") == "1"
SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MULTIPLYING = {"spmm", "sddmm", "forward", "backward_queries", "backward_keys"}
MULTIPLYING |= {"backward_diagonals"}
OTHERS = {"clear", "merge", "narrow", "softmax", "softmax_grad"}


@pytest.fixture(scope="module", params=[80, 86, 90] if EVERY_VARIANT else [80, 90])
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def reports(capability):
    """From another process, as one that has imported the interpreter cannot compile."""
    here = Path(__file__).parent
    roots = str(here.parents[1]), str(here.parent)
    path = os.pathsep.join(filter(None, [*roots, os.environ.get("PYTHONPATH")]))
    command = [sys.executable, here / "compile_offline.py", str(capability)]
    lines = subprocess.check_output(
        command + ["--all"] * EVERY_VARIANT,
        env={**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path},
        text=True,
    )
    return [json.loads(line) for line in lines.splitlines()]


def test_every_kernel_compiles(reports, capability):
    left_out = set() if EVERY_VARIANT or capability == 90 else {"narrow", "backward_diagonals"}
    assert {report["kernel"] for report in reports} == (MULTIPLYING | OTHERS) - left_out


def test_products_use_tensor_cores_unless_tf32_is_off(reports):
    for report in reports:
        wanted = report["kernel"] in MULTIPLYING and report["dtype"] != "fp32"
        assert bool({"mma", "wgmma"} & set(report["instructions"])) == wanted, report


def test_shared_memory_is_within_the_limit(reports, capability):
    assert [report for report in reports if report["shared"] > SHARED_MEMORY[capability]] == []


def test_nothing_spills_registers(reports):
    assert [report for report in reports if report["spills"]] == []


def test_no_register_is_overwritten_while_a_tensor_core_reads_it(reports):
    assert [report for report in reports if report["races"]] == []


@pytest.mark.parametrize(("pending", "expected"), [(1, ["0000: LDSM.16.M88.4 R6, [R0]"]), (0, [])])
def test_a_race_is_found_across_a_loop(pending, expected):
    sass = f"""
        /*0000*/ LDSM.16.M88.4 R6, [R0] ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR16], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
        /*0030*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR8], R24, gsb0 ;
        /*0040*/ WARPGROUP.DEPBAR.LE gsb0, 0x{pending} ;
        /*0050*/ MOV R4, R2 ;
        /*0060*/ @P5 BRA 0x0 ;
        /*0070*/ EXIT ;
    """
    assert machine_code.races(sass) == expected


def test_nothing_is_atomic(reports):
    assert [report for report in reports if {"atom", "red"} & set(report["instructions"])] == []


def test_operands_move_in_whole_vectors_at_ordinary_strides(reports, capability):
    """Also at an odd length, and at a head dimension that is a multiple of only 8."""
    odd = [report for report in reports if "head_dim=40 length=1001" in report["case"]]
    timed = [report for report in reports if report["benchmarked"]]
    assert timed and (odd or capability != 90)
    for report in odd + timed:
        assert report["widths"] == [16] or report["kernel"] in ("narrow", "merge"), report


def test_the_benchmarked_kernels_are_pipelined_and_keep_their_tiles(reports, capability):
    timed = [r for r in reports if r["benchmarked"] and r["kernel"] in MULTIPLYING]
    assert {report["kernel"] for report in timed} == MULTIPLYING - {"backward_diagonals"}
    for report in timed:
        assert "cp.async" in report["instructions"], report
        if capability != 86 and "selection" not in report["case"]:
            assert report["window"][0] == report["planned"][0], report
        if capability == 90 and report["window"][0] >= 64:
            assert "wgmma" in report["instructions"], report


def test_each_warp_of_attention_holds_whole_rows(reports, capability):
    """Or each step's softmax would pass through shared memory."""
    timed = [r for r in reports if r["benchmarked"] and "attention" in r["case"]]
    if capability != 90:  # Triton then does so only for windows with as many rows as `head_dim`
        timed = [report for report in timed if "head_dim=64" in report["case"]]
    assert timed and [report for report in timed if report["warps_across"] > 1] == []
