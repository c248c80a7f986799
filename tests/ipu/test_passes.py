"""Results and gradients, however a bound divides the work: into stages, loops and look-ups."""

import collections

import pytest
import torch
from ipu.standin import session

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense, targets


def window(groups, length):
    """Some rows are empty, and the others of several lengths."""
    masks = [
        ps.Layout.from_pattern(P.sliding_window(7 + 2 * n), (length, length), 1).to_dense_mask()
        for n in range(groups)
    ]
    mask = torch.stack(masks).squeeze(0)
    mask[..., 20:29, :] = False
    return ps.Layout.from_dense_mask(mask, (4, 2))


def attention(layout, batch, dtype):
    length = layout.shape[0]
    inputs = [
        torch.randn(batch, heads, length, n).to(dtype) for heads, n in [(2, 4), (1, 4), (1, 3)]
    ]
    masks = {
        "key_mask": torch.rand(batch, length) < 0.7,
        "segment_ids": torch.randint(2, (batch, length)),
    }

    def with_mask(attend, mask):
        return lambda *x, **rest: dense.joined(attend(*x, mask, softcap=3, return_lse=True, **rest))

    mask = layout.to_dense_mask()
    return with_mask(ps.attention, layout), with_mask(dense.attention, mask), inputs, masks


def steps(layout, batch, dtype):
    """Every other op, and its gradients."""
    length, mask = layout.shape[0], layout.to_dense_mask()
    return (
        lambda a, b, c: (ps.masked_matmul(a, b, layout) * 0.5).softmax() @ c,
        lambda a, b, c: dense.softmax(a @ b * 0.5, mask) @ c,
        [
            torch.randn(batch, *mask.shape[:-2], *shape).to(dtype)
            for shape in [(length, 4), (4, length), (length, 4)]
        ],
        {},
    )


@pytest.mark.parametrize("problem", [attention, steps])
@pytest.mark.parametrize(
    "groups, batch, length, dtype",  # the last block is ragged
    [(1, 4, 191, torch.float32), (2, 3, 191, torch.float16), (1, 1, 511, torch.float32)],
)
def test_every_schedule_equals_dense(target, monkeypatch, problem, groups, batch, length, dtype):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")  # on 4 tiles, small rows are worth a loop
    fn, reference, inputs, masks = problem(window(groups, length), batch, dtype)
    forms, is_standin = collections.Counter(), target is targets.load("ipu")
    for bound in (1, 6_000, 12_000, 25_000, 50_000, 100_000):
        with ps.ipu.limit_temporary_memory(bound):
            dense.assert_matches(target, fn, reference, inputs, slack=2, **masks)
        if is_standin:
            forms["loop" if session.counters()["Repeat"] else "stages"] += 1
            forms["look-up"] += session.counters()["multiSlice"]
    if is_standin:
        assert forms["stages"] and forms["loop"] and forms["look-up"]


@pytest.mark.parametrize("dense_first", [False, True])
def test_a_line_that_is_too_much_for_the_bound_is_divided(standin, monkeypatch, dense_first):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    layout, bound = ps.Layout.from_pattern(P.causal(), (31, 31), 2), 8000
    values, x = torch.randn(layout.num_blocks, 2, 2), torch.randn(2, 31, 101)
    assert x[0].numel() * x.element_size() > bound  # which the last block row reads

    def multiply(matrix, x):
        return x.mT @ matrix if dense_first else matrix @ x

    with ps.ipu.limit_temporary_memory(bound):
        dense.assert_matches(
            standin,
            lambda w, x: multiply(ps.BlockSparseTensor(w, layout), x),
            lambda w, x: multiply(dense.to_matrices(w, layout), x),
            [values, x],
        )
    assert max(op.temporaries for op in session.footprints()) <= 2 * bound / 4


@pytest.mark.parametrize(
    "block, dtype, bound, rounds",  # ops in rounds, of the forward op and its two gradients
    [
        ((16, 16), torch.float16, None, 0),
        ((16, 16), torch.float16, 100_000, 3),
        ((4, 32), torch.float16, 100_000, 3),
        ((6, 16), torch.float32, 200_000, 3),
    ],
)
def test_a_linear_layer_equals_dense_when_regrouped(
    standin, monkeypatch, block, dtype, bound, rounds
):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    mask = torch.rand(61, 90) < 0.5
    mask[16:32], mask[:16, 32:64] = False, False
    layout = ps.Layout.from_dense_mask(mask, block)
    inputs = [torch.randn(layout.num_blocks, *block).to(dtype), torch.randn(451, 90).to(dtype)]
    with ps.ipu.limit_temporary_memory(bound):
        dense.assert_matches(
            standin,
            lambda w, x: x @ ps.BlockSparseTensor(w, layout).mT,
            lambda w, x: x @ dense.to_matrices(w, layout).mT,
            inputs,
        )
    counts = session.counters()
    assert counts["Function"] - counts["matMulGrouped"] == rounds


def test_a_batch_of_matrices_equals_dense_in_rounds(standin, monkeypatch):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    layout = ps.Layout.from_pattern(P.causal(), (47, 47), 8)
    with ps.ipu.limit_temporary_memory(100_000):
        dense.assert_matches(
            standin,
            lambda w, x: x @ ps.BlockSparseTensor(w, layout),
            lambda w, x: x @ dense.to_matrices(w, layout),
            [torch.randn(4, layout.num_blocks, 8, 8), torch.randn(4, 150, 47)],
        )
    counts = session.counters()
    assert counts["Function"] > counts["matMulGrouped"]
