import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense


def assert_all_steps_match(target, layout, inner=5):
    rows, cols = layout.shape
    mask = layout.to_dense_mask()
    return dense.assert_matches(
        target,
        lambda a, b, c: ps.masked_matmul(a, b, layout).softmax() @ c,
        lambda a, b, c: dense.softmax(a @ b, mask) @ c,
        [torch.randn(rows, inner), torch.randn(inner, cols), torch.randn(cols, 7)],
    )


@pytest.mark.parametrize("block", [1, 4, 12, (1, 4), (32, 16)])
def test_odd_block_sizes(target, block):
    assert_all_steps_match(target, ps.Layout.from_pattern(P.band(9, 3), (37, 41), block))


@pytest.mark.parametrize("stored", [[[1, 0], [0, 0]], [[0, 0], [0, 0]]])
def test_empty_block_rows_and_columns_give_exact_zeros(target, stored):
    out, (a, b, c) = assert_all_steps_match(target, ps.Layout.from_block_mask(stored, 16))
    assert not out[16:].any() and not a[16:].any() and not b[:, 16:].any() and not c[16:].any()


@pytest.mark.parametrize("inner", [1, 16, 17, 48])
@pytest.mark.parametrize("flip_a", [False, True])
@pytest.mark.parametrize("flip_b", [False, True])
def test_small_inner_dimension(target, inner, flip_a, flip_b):
    layout = ps.Layout.from_block_mask([[1, 0, 1], [0, 1, 1]], 16)
    a = torch.randn(inner, 32).mT if flip_a else torch.randn(32, inner)
    b = torch.randn(48, inner).mT if flip_b else torch.randn(inner, 48)
    dense.assert_matches(
        target,
        lambda a, b: ps.masked_matmul(a, b, layout).values,
        lambda a, b: dense.to_values(a @ b, layout),
        [a, b],
    )


@pytest.mark.parametrize("groups", [(), (2,)])
def test_vectors_and_matrices_broadcast_over_groups(target, groups):
    layout = ps.Layout.from_dense_mask(torch.rand(*groups, 20, 20) < 0.5, 16)
    values = torch.randn(layout.num_blocks, 16, 16)
    for other in (torch.randn(20), torch.randn(20, 20)):
        dense.assert_matches(
            target,
            lambda w, x: ps.BlockSparseTensor(w, layout) @ x + x @ ps.BlockSparseTensor(w, layout),
            lambda w, x: dense.to_matrices(w, layout) @ x + x @ dense.to_matrices(w, layout),
            [values, other],
        )


def test_softmax_of_a_scaled_transpose(target):
    layout = ps.Layout.from_pattern(P.band(5, 11), (20, 35), 16)
    dense.assert_matches(
        target,
        lambda x: (ps.BlockSparseTensor.from_dense(x, layout).mT * 0.5).softmax().to_dense(),
        lambda x: dense.softmax(x.mT * 0.5, layout.to_dense_mask().mT),
        [torch.randn(2, 20, 35)],
    )


def test_softmax_of_extreme_scores(target):
    layout = ps.Layout.from_block_mask([[1]], 16)
    values = torch.full((1, 16, 16), -1e30)
    values[0, 0, 3], values[0, 1], values[0, 2, :2] = 1e30, -float("inf"), 5e4
    out, _ = target.run(lambda x: ps.BlockSparseTensor(x, layout).softmax().values, [values])
    dense.assert_close(out, dense.softmax(values.double(), torch.tensor(True)))
