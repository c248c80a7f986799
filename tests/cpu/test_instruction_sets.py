import os
import subprocess
import sys

import pytest
import torch

import popsparse_py as ps
from popsparse_py import _native
from popsparse_py import patterns as P

from support import dense, properties
from support.problems import EDGES, for_random_problems


def test_the_widest_tile_shapes_are_tested_here():
    assert {"wide", "avx512"} & set(_native.instruction_sets()), "build with POPSPARSE_DEVELOP=1"


@pytest.mark.parametrize("check", properties.ALL)
def test_equals_dense(kernels, check):
    for_random_problems(kernels, check)


def test_every_size_around_a_register_tile(kernels):
    for size in EDGES:
        for block in [size, (size, 3), (1, size)]:
            layout = ps.Layout.from_pattern(P.band(size, 2), (2 * size, size + 1), block)
            dense.assert_matches(
                kernels,
                lambda a, b, c, layout=layout: ps.masked_matmul(a, b, layout).softmax() @ c,
                lambda a, b, c, layout=layout: dense.softmax(a @ b, layout.to_dense_mask()) @ c,
                [
                    torch.randn(2 * size, size) / size**0.5,
                    torch.randn(size, size + 1),
                    torch.randn(size + 1, size),
                ],
            )
        dense.assert_matches(
            kernels,
            lambda *qkv: ps.attention(*qkv, P.causal()),
            lambda *qkv, size=size: dense.attention(*qkv, torch.ones(size, size).tril().bool()),
            [torch.randn(1, 1, size, size) for _ in range(3)],
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("factor", [1, 1.5, 0.3, -700])
def test_every_half_value_converts_and_rounds_like_torch(kernels, dtype, factor):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(1, -1)
    scale = torch.full((1, 1, 1), factor, dtype=dtype)
    out = ps.BlockSparseTensor(scale, ps.Layout.from_block_mask([[1]], 1)) @ values
    expected = (values.float() * scale[0].float()).to(dtype)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype, lowest", [(torch.float32, -86), (torch.float64, -700)])
def test_small_probabilities_keep_their_relative_accuracy(kernels, dtype, lowest):
    scores = torch.stack([torch.zeros(5000), torch.linspace(lowest, 0, 5000)], 1).to(dtype)
    layout = ps.Layout.from_pattern(P.full(), (5000, 2), (1, 2))
    out = ps.BlockSparseTensor.from_dense(scores, layout).softmax().to_dense()
    error = (out.double() / scores.double().softmax(1) - 1).abs()
    assert (error <= torch.finfo(dtype).eps * (4 - scores)).all()


@pytest.mark.parametrize("queries", [2, 40])
def test_nan_in_a_kept_score_is_not_hidden(kernels, queries):
    q, k = torch.randn(1, 1, queries, 8), torch.randn(1, 1, 40, 8)
    q[0, 0, 1, 0] = float("nan")
    out = ps.attention(q, k, k, P.full())
    assert out[0, 0, 1].isnan().all() and not out[0, 0, 0].isnan().any()


@pytest.mark.parametrize("name", [_native.instruction_sets()[-1], "mmx"])
def test_the_environment_chooses(name, pytestconfig):
    program = "from popsparse_py import _backends; print(_backends.load('cpu').instruction_set)"
    result = subprocess.run(
        [sys.executable, "-c", program],
        env={**os.environ, "POPSPARSE_ISA": name},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    if name == "mmx":
        assert result.returncode and "POPSPARSE_ISA must be one that this machine" in result.stderr
    else:
        assert result.stdout.strip() == name
