import os
import subprocess
import sys

import pytest
import torch

import popsparse_py as ps
from popsparse_py import _native
from popsparse_py import patterns as P
from popsparse_py._backends import cpu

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


@pytest.mark.parametrize("block", [1, (1, 4), (2, 2), (3, 1)])
@pytest.mark.parametrize("threads", [1, 3])
def test_attention_on_a_graph_with_hubs_and_lone_nodes(kernels, set_threads, block, threads):
    set_threads(threads)
    kept = torch.rand(700, 1100) < 0.004
    kept[5], kept[:, 9], kept[64] = True, True, False
    layout = ps.Layout.from_dense_mask(kept, block)
    assert cpu._is_scattered(layout._index)
    dense.assert_matches(
        kernels,
        lambda q, k, v, table: ps.attention(q, k, v, layout, relative_bias=table, q_offset=3),
        lambda q, k, v, table: dense.attention(q, k, v, kept, relative_bias=table, q_offset=3),
        [*(torch.randn(1, 1, length, 40) for length in (700, 1100, 1100)), torch.randn(1, 999)],
    )


def test_a_band_of_low_blocks_stays_on_the_panel_kernel():
    assert not cpu._is_scattered(ps.Layout.from_pattern(P.band(50, 0), (500, 500), (1, 4))._index)


@pytest.mark.parametrize("queries", [1, 20, 200])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_share_the_gradients_of_one_head_of_keys(kernels, set_threads, queries, dtype):
    set_threads(3)
    shapes = [(5, 2, queries, 16), (1, 1, 1500, 16), (1, 1, 1500, 16), (2, 301)]
    offsets = torch.tensor([0, 700, 1300, -200, 3000])

    def with_mask(attend, mask):
        return lambda q, k, v, table: attend(q, k, v, mask, relative_bias=table, q_offset=offsets)

    dense.assert_matches(
        kernels,
        with_mask(ps.attention, P.full()),
        with_mask(dense.attention, torch.tensor(True)),
        [torch.randn(shape).to(dtype) for shape in shapes],
    )
