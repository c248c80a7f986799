import sys

import numpy as np
import pytest
import torch

import popsparse_py as ps
from popsparse_py import interop

from support import dense

sparse = pytest.importorskip("scipy.sparse")

BLOCKS = [1, 4, (2, 3), (1, 4), 32]


@pytest.fixture
def matrix():
    return (torch.randn(12, 18) * (torch.rand(12, 18) < 0.2)).numpy()


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_from_every_format(matrix, kind, block):
    source = sparse.bsr_matrix(matrix, blocksize=(1, 1)).asformat(kind)
    tensor = interop.from_scipy(source, block)
    assert tensor.layout == ps.Layout.from_dense_mask(matrix != 0, block)
    assert tensor.dtype == torch.float32 and np.array_equal(tensor.to_dense(), matrix)


@pytest.mark.parametrize("block", BLOCKS)
def test_bsr_keeps_whole_blocks_in_any_order_and_sums_repeats(block):
    data = np.arange(24.0).reshape(4, 2, 3)
    source = sparse.bsr_array((data, [2, 0, 2, 1], [0, 3, 3, 4]), shape=(6, 9))
    tensor = interop.from_scipy(source, block)
    kept = np.kron([[1, 0, 1], [0, 0, 0], [0, 1, 0]], np.ones((2, 3)))
    assert tensor.layout == ps.Layout.from_dense_mask(kept, block)
    assert np.array_equal(tensor.to_dense(), source.toarray())


@pytest.mark.parametrize("make", [sparse.csr_array, sparse.csc_array])
def test_unsorted_repeats_are_summed_and_the_source_is_untouched(make):
    source = make(([1.0, 2.0, 4.0, 0.0], [2, 0, 2, 1], [0, 3, 3, 4]), shape=(3, 3))
    tensor = interop.from_scipy(source)
    assert np.array_equal(tensor.to_dense(), source.toarray())
    assert tensor.layout.num_blocks == 3  # the stored zero too
    tensor.values.zero_()
    assert source.indices.tolist() == [2, 0, 2, 1] and source.data.tolist() == [1, 2, 4, 0]


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("kind", ["csr", "csc", "coo"])
def test_to_elements_ignores_masked_slots(matrix, kind, block):
    layout = ps.Layout.from_dense_mask(matrix != 0, block)
    tensor = ps.BlockSparseTensor.from_dense(torch.from_numpy(matrix), layout)
    tensor.values.masked_fill_(~dense.kept_slots(layout), float("nan")).requires_grad_()
    for ours, expected in [(tensor, matrix), (tensor.mT, matrix.T)]:
        result = interop.to_scipy(ours, kind)
        assert (result.format, result.nnz) == (kind, np.count_nonzero(matrix))
        assert np.array_equal(result.toarray(), expected)


def test_to_bsr_is_a_copy_with_zeros_in_masked_slots():
    layout = ps.Layout.from_dense_mask(torch.eye(4, 6), 2)
    tensor = ps.BlockSparseTensor(torch.ones(2, 2, 2), layout)
    result = interop.to_scipy(tensor, "bsr")
    assert result.blocksize == (2, 2) and np.array_equal(result.toarray(), np.eye(4, 6))
    result.indices[:] = 2
    assert torch.equal(tensor.to_dense(), torch.eye(4, 6))


@pytest.mark.parametrize(
    "given, expected",
    [
        ("bool", torch.bool),
        ("int8", torch.int8),
        ("uint8", torch.uint8),
        ("uint32", torch.int64),
        ("longlong", torch.int64),
        ("complex64", torch.complex64),
    ],
)
def test_dtypes(given, expected):
    tensor = interop.from_scipy(sparse.csr_array(np.eye(3, dtype=given)), 2)
    assert tensor.dtype == expected
    assert np.array_equal(interop.to_scipy(tensor).toarray(), np.eye(3))


def test_conjugated_and_negated_views():
    values, layout = torch.tensor([[[1 + 2j]]]).conj(), ps.Layout.from_dense_mask([[1]], 1)
    for view, expected in [(values, 1 - 2j), (values.imag, -2)]:
        assert interop.to_scipy(ps.BlockSparseTensor(view, layout)).toarray().item() == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_become_float32(dtype):
    result = interop.to_scipy(ps.SparseCS(torch.eye(3).to(dtype)).to_block_sparse())
    assert result.dtype == np.float32 and np.array_equal(result.toarray(), np.eye(3))


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr"])
@pytest.mark.parametrize("shape", [(4, 6), (0, 6), (4, 0)])
def test_no_entries(kind, shape):
    tensor = interop.from_scipy(sparse.coo_array(shape).asformat(kind), 2)
    back = interop.to_scipy(tensor, kind)
    assert (back.shape, back.nnz) == (shape, 0)


@pytest.mark.parametrize("block", [1, 4])
def test_a_matrix_too_large_to_densify(block):
    side = 10**6
    rows, cols = np.random.RandomState(0).randint(side, size=(2, 1000))
    source = sparse.csr_array((np.arange(1.0, 1001), (rows, cols)), shape=(side, side))
    assert (interop.to_scipy(interop.from_scipy(source, block)) != source).nnz == 0


@pytest.mark.parametrize("kind", ["csr", "csc", "bsr"])
@pytest.mark.parametrize("field, words", [("indices", "must lie in"), ("indptr", "must be sorted")])
def test_corrupt_indices_are_refused(kind, field, words):
    source = sparse.bsr_matrix(np.eye(4), blocksize=(1, 1)).asformat(kind)
    getattr(source, field)[1] = 10**8
    with pytest.raises(ValueError, match=words):
        interop.from_scipy(source)


def test_misuse():
    tensor = interop.from_scipy(sparse.eye(3), 2)
    with pytest.raises(TypeError, match="scipy sparse matrix, got ndarray"):
        interop.from_scipy(np.eye(3))
    with pytest.raises(ValueError, match="fit in int64"):
        interop.from_scipy(sparse.csr_array(np.array([[2**63]], np.uint64)))
    with pytest.raises(TypeError, match="BlockSparseTensor, got Layout"):
        interop.to_scipy(tensor.layout)
    with pytest.raises(ValueError, match="format must be one of"):
        interop.to_scipy(tensor, "dia")
    with pytest.raises(ValueError, match="must divide the shape"):
        interop.to_scipy(tensor, "bsr")
    with pytest.raises(ValueError, match="one matrix"):
        interop.to_scipy(ps.SparseCS(torch.ones(2, 3, 3)).to_block_sparse())


def test_missing_scipy_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(ModuleNotFoundError, match=r"popsparse_py\[io\]"):
        interop.from_scipy(None)
