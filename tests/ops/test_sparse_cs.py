import copy
import pickle

import numpy as np
import pytest
import torch

import popsparse_py as ps
from popsparse_py._compat import tracing

from support import dense

SHAPES = [(7, 7), (5, 11), (11, 5)]
EXAMPLE = torch.tensor([[0.0, 1, 0, 0, 0], [2, 0, 3, 0, 4], [0, 0, 5, 6, 0]])


def random_mask(shape):
    mask = torch.rand(shape) < 0.4
    mask[1], mask[:, 2] = False, False
    return mask


def with_values(s, values):
    return ps.SparseCS.wrap(
        s.shape, values, s.row_indices, s.row_offsets, s.column_indices, s._transp_info
    )


def spread(values, mask):
    return values.new_zeros(len(values), *mask.shape).masked_scatter(mask, values)


@pytest.mark.parametrize("shape", SHAPES)
def test_attention_as_xformers_composes_it(target, shape):
    mask = random_mask(shape)
    pattern = ps.SparseCS(mask)

    def attend(q, k, v):
        weights = (pattern.matmul_with_mask(q, k.transpose(1, 2)) * 0.5).softmax()
        return with_values(weights, weights.values * 2).spmm(v)

    dense.assert_matches(
        target,
        attend,
        lambda q, k, v: dense.softmax(q @ k.mT * 0.5, mask) * 2 @ v,
        [torch.randn(3, shape[0], 4), torch.randn(3, shape[1], 4), torch.randn(3, shape[1], 6)],
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("batch", [1, 3])
def test_product_of_a_transpose(target, shape, batch):
    mask = random_mask(shape)
    pattern = ps.SparseCS(mask)
    dense.assert_matches(
        target,
        lambda values, b: with_values(pattern, values).transpose().spmm(b),
        lambda values, b: spread(values, mask).mT @ b,
        [torch.randn(batch, int(mask.sum())), torch.randn(3, shape[0], 4)],
    )


def test_sum_of_patterns_built_separately(target):
    mask = random_mask((5, 11))
    first, second = ps.SparseCS(mask), ps.SparseCS(mask.clone())
    dense.assert_matches(
        target,
        lambda x, y: (with_values(first, x) + 3 * with_values(second, y)).to_dense(),
        lambda x, y: spread(x + 3 * y, mask),
        list(torch.randn(2, 2, int(mask.sum()))),
    )


def test_a_matrix_built_beforehand_follows_its_operand(target):
    s = ps.SparseCS(EXAMPLE)
    dense.assert_matches(
        target,
        lambda b: s.to(b.device).spmm(b),
        lambda b: EXAMPLE.double() @ b,
        [torch.randn(2, 5, 3)],
    )


def test_no_entries_at_all(target):
    pattern = ps.SparseCS(torch.eye(4)) & torch.zeros(4, 4)
    assert pattern.values.shape == (1, 0)
    dense.assert_matches(
        target,
        lambda x: pattern.matmul_with_mask(x, x).softmax().transpose().spmm(x),
        lambda x: x * 0,
        [torch.randn(2, 4, 4)],
    )


@pytest.mark.parametrize("size", [3, 5])
def test_no_entry_is_dropped(size):
    s = ps.SparseCS(torch.eye(size))
    assert s.values.shape == (1, size)
    assert torch.equal(s.to_dense(), torch.eye(size)[None])


def test_members():
    s = ps.SparseCS(torch.stack([EXAMPLE, -EXAMPLE]).double())
    assert (s.shape, s.ndim, s.dtype, s.is_sparse) == ((3, 5), 3, torch.float64, True)
    assert s.values.tolist() == [[1, 2, 3, 4, 5, 6], [-1, -2, -3, -4, -5, -6]]
    indices = [s.row_indices, s.row_offsets, s.column_indices, *s._transp_info]
    assert [x.tolist() for x in indices] == [
        [1, 2, 0],
        [0, 1, 4, 6],
        [1, 0, 2, 4, 2, 3],
        [2, 0, 1, 3, 4],
        [0, 1, 2, 4, 5, 6],
        [1, 0, 1, 2, 2, 1],
        [1, 0, 2, 4, 5, 3],
    ]
    assert [x.dtype for x in indices] == [torch.int32] * 6 + [torch.int64]
    assert torch.equal(s.transpose().row_offsets, s._transp_info[1])
    assert torch.equal(s.transpose().transpose().values, s.values)
    assert torch.equal((np.float32(2) * s).values, s.values * 2)
    assert "nnz=6" in repr(s)


def test_devices():
    for s in (ps.SparseCS(EXAMPLE, "meta"), ps.SparseCS(EXAMPLE).to(torch.device("meta"))):
        assert s.device.type == s.row_offsets.device.type == s._transp_info[3].device.type == "meta"
        b = torch.empty(2, 5, 4, device="meta")
        assert with_values(s, s.values * 2).softmax().spmm(b).shape == (2, 3, 4)


def test_gradients_reach_the_values_and_the_source_matrix():
    b = torch.randn(1, 5, 2)
    expected = b.sum(2).expand(3, 5) * (EXAMPLE != 0)
    s = ps.SparseCS(EXAMPLE)
    s.values.requires_grad_()
    s.spmm(b).sum().backward()
    dense.assert_close(s.values.grad[0], expected[EXAMPLE != 0])
    source = EXAMPLE.clone().requires_grad_()
    ps.SparseCS(source).spmm(b).sum().backward()
    dense.assert_close(source.grad, expected)


def test_wrap_reuses_the_layout_only_for_its_own_indices():
    s, other = ps.SparseCS(EXAMPLE), ps.SparseCS(EXAMPLE.flip(1))
    values = torch.randn(4, 6)
    wrapped = with_values(s, values)
    assert wrapped.values is values
    assert wrapped.to_block_sparse().layout is s.to_block_sparse().layout
    mixed = ps.SparseCS.wrap(
        s.shape, values, s.row_indices, s.row_offsets, other.column_indices, s._transp_info
    )
    assert mixed.values is values
    assert torch.equal(mixed.to_dense(), spread(values, EXAMPLE.flip(1) != 0))


def test_wrap_sorts_columns_and_sums_repeats():
    values = torch.tensor([[1.0, 2, 4, 8]])
    offsets, columns = torch.tensor([0, 3, 4]), torch.tensor([2, 0, 2, 1])
    s = ps.SparseCS.wrap((2, 3), values, None, offsets, columns, None)
    assert s.to_dense().tolist() == [[[2, 0, 5], [0, 8, 0]]]


def test_writing_to_the_indices_cannot_reach_the_kernels():
    s = ps.SparseCS(EXAMPLE)
    for indices in (s.row_offsets, s.column_indices, *s._transp_info):
        indices.fill_(10**9)
    b = torch.ones(1, 5, 2, requires_grad=True)
    s.spmm(b).sum().backward()
    assert torch.equal(b.grad[0, :, 0], EXAMPLE.sum(0))


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 5), (1, 1, 5), (5,), (3, 1)])
def test_logical_and(shape):
    other = (torch.rand(shape[-2:]) < 0.6).expand(shape) * 0.5
    s = ps.SparseCS(EXAMPLE)
    s.values[0, 1] = 0
    expected = torch.logical_and(s.to_dense(), other)
    for result in (s & other, s.logical_and(other)):
        assert result.dtype == torch.bool and result.values.all()
        assert torch.equal(result.to_dense(), expected)


def test_copies_are_equal_and_independent():
    s = ps.SparseCS(EXAMPLE)
    for clone in (copy.deepcopy(s), pickle.loads(pickle.dumps(s))):
        assert torch.equal(clone.to_dense(), s.to_dense())
        clone.values.zero_()
        assert s.values.all()
    assert len(pickle.loads(pickle.dumps(s._transp_info))) == 4


def rewrapped(s, **change):
    names = ("shape", "values", "row_indices", "row_offsets", "column_indices", "_transp_info")
    return ps.SparseCS.wrap(**{**{name: getattr(s, name) for name in names}, **change})


@pytest.mark.parametrize(
    "misuse, error, words",
    [
        (lambda s: ps.SparseCS(torch.stack([EXAMPLE, EXAMPLE.flip(0)])), ValueError, "matrix 1"),
        (lambda s: ps.SparseCS(torch.ones(3)), ValueError, "2 or 3 dimensions"),
        (lambda s: ps.SparseCS(torch.ones(0, 3, 3)), ValueError, "at least one matrix"),
        (lambda s: ps.SparseCS(EXAMPLE.numpy()), TypeError, "matrix must be a torch.Tensor"),
        (lambda s: s + ps.SparseCS(EXAMPLE.flip(1)), ValueError, "same elements"),
        (lambda s: s + EXAMPLE, TypeError, "unsupported operand"),
        (lambda s: s * s, TypeError, "unsupported operand"),
        (lambda s: s * EXAMPLE, TypeError, "scalar"),
        (lambda s: s & s, TypeError, "other must be a torch.Tensor"),
        (lambda s: s & torch.ones(2, 1, 3, 5), ValueError, "must broadcast"),
        (lambda s: s & torch.ones(5, 3), ValueError, "must broadcast"),
        (lambda s: s & torch.stack([EXAMPLE, EXAMPLE * 0]), ValueError, "same sparsity pattern"),
        (lambda s: s.spmm(torch.ones(1, 3, 2)), ValueError, "inner sizes"),
        (lambda s: s.matmul_with_mask(EXAMPLE, torch.ones(5)), ValueError, "b must have 2 or 3"),
        (lambda s: rewrapped(s, values=torch.ones(1, 5)), ValueError, r"must be \[B, nnz\]"),
        (lambda s: rewrapped(s, shape=(3, 4)), ValueError, r"lie in \[0, 4\), got 4"),
        (lambda s: rewrapped(s, shape=(4, 5)), ValueError, "must hold 5 numbers"),
        (lambda s: rewrapped(s, row_offsets=torch.tensor([0, 4, 1, 6])), ValueError, "be sorted"),
    ],
)
def test_misuse(misuse, error, words):
    with pytest.raises(error, match=words):
        misuse(ps.SparseCS(EXAMPLE))


def test_a_pattern_cannot_come_from_a_tensor_that_poptorch_traces(monkeypatch):
    monkeypatch.setattr(tracing, "running_on_ipu", lambda: True)
    assert torch.equal((ps.SparseCS(EXAMPLE) & EXAMPLE).to_dense()[0], EXAMPLE != 0)
    with pytest.raises(ValueError, match="PopTorch must know before it traces"):
        ps.SparseCS(EXAMPLE.to("meta"))
