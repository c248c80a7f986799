import pytest
import torch

import popsparse_py as ps
from popsparse_py import interop

from support import dense

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")
NEEDS_CSR_GRADIENTS = pytest.mark.skipif(
    torch.__version__ < "2.1", reason="torch 2.0 does not differentiate the values of CSR"
)


def block_coo(matrix):
    return matrix.unflatten(1, (-1, 3)).unflatten(0, (-1, 2)).transpose(1, 2).to_sparse(2)


def densified(tensor):
    if tensor.dense_dim():
        return tensor.to_dense().transpose(1, 2).flatten(2).flatten(0, 1)
    return tensor.to_dense()


SOURCES = {
    "coo": (torch.Tensor.to_sparse, (1, 1)),
    "csr": (torch.Tensor.to_sparse_csr, (1, 1)),
    "csc": (torch.Tensor.to_sparse_csc, (1, 1)),
    "bsr": (lambda matrix: matrix.to_sparse_bsr((2, 3)), (2, 3)),
    "bsc": (lambda matrix: matrix.to_sparse_bsc((2, 3)), (2, 3)),
    "block_coo": (block_coo, (2, 3)),
}
FORMATS = ["coo", "csr", "csc", "bsr", "block_coo"]


@pytest.fixture
def matrix():
    stored = (torch.rand(5, 4) < 0.4).repeat_interleave(2, 0).repeat_interleave(3, 1)
    return torch.randn(10, 12) * stored


@pytest.mark.parametrize("block", [None, 1, 4, (2, 3)])
@pytest.mark.parametrize("kind", SOURCES)
def test_from_every_layout(matrix, kind, block):
    convert, own_block = SOURCES[kind]
    tensor = interop.from_torch(convert(matrix), block)
    assert tensor.layout == ps.Layout.from_dense_mask(matrix != 0, block or own_block)
    assert torch.equal(tensor.to_dense(), matrix)


@pytest.mark.parametrize("block", [None, 4])
@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr"])
def test_a_batch_becomes_groups(matrix, kind, block):
    convert, own_block = SOURCES[kind]
    stack = torch.stack([matrix, matrix.flip(0), matrix.flip(1)])
    tensor = interop.from_torch(convert(stack), block)
    assert tensor.layout == ps.Layout.from_dense_mask(stack != 0, block or own_block)
    assert torch.equal(tensor.to_dense(), stack)


def test_repeats_are_summed_and_get_gradients():
    values = torch.tensor([1.0, 2, 4], requires_grad=True)
    tensor = interop.from_torch(torch.sparse_coo_tensor([[1, 0, 1], [2, 0, 2]], values, (2, 3)), 2)
    assert tensor.to_dense().tolist() == [[2, 0, 0], [0, 0, 5]]
    (tensor @ torch.tensor([10.0, 20, 30])).sum().backward()
    assert values.grad.tolist() == [30, 10, 30]


def repeated(kind, values):
    """A 1 x 1 matrix that lists its element once for each value."""
    zeros, offsets = torch.zeros(len(values), dtype=torch.long), torch.tensor([0, len(values)])
    if kind == "wrap":
        return ps.SparseCS.wrap((1, 1), values[None], None, offsets, zeros, None)
    if kind == "coo":
        return interop.from_torch(torch.sparse_coo_tensor(zeros.expand(2, -1), values, (1, 1)))
    return interop.from_torch(torch.sparse_csr_tensor(offsets, zeros, values, (1, 1)), 2)


@pytest.mark.parametrize("kind", ["coo", "csr", "wrap"])
def test_sums_of_repeats_neither_stall_nor_wrap(kind):
    assert repeated(kind, torch.ones(1024, dtype=torch.bfloat16)).to_dense().item() == 1024
    assert repeated(kind, torch.tensor([100, 100, -90], dtype=torch.int8)).to_dense().item() == 110
    assert repeated(kind, torch.tensor([2**62, 1, -(2**62)])).to_dense().item() == 1
    for value, dtype in [(100, torch.int8), (200, torch.uint8), (2**62, torch.int64)]:
        with pytest.raises(ValueError, match=f"{dtype} cannot hold"):
            repeated(kind, torch.tensor([value] * 2, dtype=dtype))


@NEEDS_CSR_GRADIENTS
def test_gradients_reach_a_csr_tensor(matrix):
    source = matrix.to_sparse_csr().requires_grad_()
    (interop.from_torch(source, 4) @ torch.arange(12.0)).sum().backward()
    assert torch.equal(source.grad.to_dense(), torch.arange(12.0) * (matrix != 0))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("transposed", [False, True])
def test_to_every_format(format, transposed):
    layout = ps.Layout.from_dense_mask(torch.rand(10, 12) < 0.2, (2, 3))
    values = torch.randn(layout.num_blocks, 2, 3)
    expected = dense.to_matrices(values, layout)
    tensor = ps.BlockSparseTensor(values.masked_fill(~dense.kept_slots(layout), torch.nan), layout)
    tensor, expected = (tensor.mT, expected.mT) if transposed else (tensor, expected)
    result = interop.to_torch(tensor, format)
    assert result.layout is getattr(torch, "sparse_" + format.replace("block_", ""))
    assert torch.equal(densified(result), expected)
    if format in ("coo", "csr", "csc"):
        assert torch.equal(result.values(), SOURCES[format][0](expected).values())
    assert torch.equal(interop.from_torch(result).to_dense(), expected)


@pytest.mark.parametrize(
    "format", ["coo", "block_coo", pytest.param("csr", marks=NEEDS_CSR_GRADIENTS)]
)
def test_gradients_pass_back_from_torch(matrix, format):
    layout = ps.Layout.from_dense_mask(matrix > 0, (2, 3))
    values = torch.randn(layout.num_blocks, 2, 3, requires_grad=True)
    result = interop.to_torch(ps.BlockSparseTensor(values, layout), format)
    result.values().square().sum().backward()
    assert torch.equal(values.grad, 2 * values * dense.kept_slots(layout))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (0,)])
@pytest.mark.parametrize("groups", [(), (3,)])
def test_coo_holds_batches_and_groups(batch, groups):
    layout = ps.Layout.from_dense_mask(torch.rand(*groups, 5, 7) < 0.4, 4)
    tensor = ps.BlockSparseTensor(torch.randn(*batch, layout.num_blocks, 4, 4), layout)
    result = interop.to_torch(tensor, torch.sparse_coo)
    assert torch.equal(result.to_dense(), tensor.to_dense())
    for block in (None, 4):
        back = interop.from_torch(result, block)
        assert torch.equal(back.to_dense(), tensor.to_dense())
    if groups and 0 not in batch:
        assert back.layout == layout


@pytest.mark.parametrize("kind", ["coo", "csr", "csc", "bsr"])
def test_a_batch_of_groups_shares_one_layout(matrix, kind):
    convert, own_block = SOURCES[kind]
    groups = torch.stack([matrix, matrix.flip(0), matrix.flip(1)])
    tensor = interop.from_torch(convert(torch.stack([groups, 2 * groups])))
    assert tensor.layout == ps.Layout.from_dense_mask(groups != 0, own_block)
    assert torch.equal(tensor.to_dense(), torch.stack([groups, 2 * groups]))


def test_gradients_pass_through_a_batch_of_groups():
    layout = ps.Layout.from_dense_mask(torch.rand(3, 5, 7) < 0.4, 4)
    values = torch.randn(2, layout.num_blocks, 4, 4, requires_grad=True)
    back = interop.from_torch(interop.to_torch(ps.BlockSparseTensor(values, layout)), 4)
    back.values.square().sum().backward()
    assert torch.equal(values.grad, 2 * values * dense.kept_slots(layout))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["bool", "bfloat16", "complex64", "uint16", "float8_e4m3fn"])
def test_dtypes_round_trip(format, name):
    if not hasattr(torch, name):
        pytest.skip("this torch lacks the dtype")
    layout = ps.Layout.from_pattern(ps.patterns.causal(), (4, 4), 2)
    tensor = ps.BlockSparseTensor.from_dense(torch.ones(4, 4).to(getattr(torch, name)), layout)
    back = interop.from_torch(interop.to_torch(tensor, format), 2)
    assert back.dtype == tensor.dtype and back.values.tolist() == tensor.values.tolist()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("side, entries", [(8, 0), (10**6, 1000)])
def test_empty_and_huge_matrices_round_trip(format, side, entries):
    rows, cols = torch.randint(side, (2, entries))
    tensor = ps.BlockSparseTensor.from_coo(rows, cols, torch.randn(entries), (side, side), 4)
    back = interop.from_torch(interop.to_torch(tensor, format), 4)
    assert torch.equal(back.values, tensor.values)
    assert all(map(torch.equal, back.layout.block_indices(), tensor.layout.block_indices()))


@pytest.mark.parametrize(
    "make, error, words",
    [
        (lambda: torch.eye(3), TypeError, "must be sparse"),
        (lambda: [[1]], TypeError, "got list"),
        (lambda: torch.ones(3).to_sparse(), ValueError, r"must be \[M, N\]"),
        (lambda: torch.ones(3, 3).to_sparse(1), ValueError, "1 dense"),
        (lambda: torch.eye(4).view(2, 1, 2, 4).to_sparse(), ValueError, "same positions"),
        (lambda: torch.eye(4).view(2, 1, 2, 4).to_sparse_csr(), ValueError, "same positions"),
        (lambda: torch.eye(2, 1).view(2, 1, 1, 1).to_sparse(), ValueError, "same positions"),
        (lambda: torch.sparse_coo_tensor([[0], [4]], [1.0], (3, 3)), ValueError, "got 4"),
        (lambda: torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 3)), ValueError, "got 7"),
        (
            lambda: torch.sparse_csr_tensor([0, 9, 1], [0], [1.0], (2, 3)),
            ValueError,
            "must be sorted",
        ),
    ],
)
def test_bad_sources(make, error, words):
    source = make()
    with pytest.raises(error, match=words):
        interop.from_torch(source)


def test_bad_targets():
    ragged = interop.from_torch(torch.eye(3).to_sparse(), 2)
    with pytest.raises(ValueError, match="must divide the shape"):
        interop.to_torch(ragged, "block_coo")
    with pytest.raises(ValueError, match="format must be one of"):
        interop.to_torch(ragged, torch.strided)
    with pytest.raises(ValueError, match="one matrix"):
        interop.to_torch(interop.from_torch(torch.ones(2, 3, 3).to_sparse()), "csr")


def test_samples_may_list_their_positions_in_different_orders():
    offsets, cols = [[[0, 2]], [[0, 2]]], [[[0, 2]], [[2, 0]]]
    source = torch.sparse_csr_tensor(offsets, cols, [[[1.0, 2]], [[3, 4]]], (2, 1, 1, 3))
    assert interop.from_torch(source).to_dense().tolist() == [[[[1, 0, 2]]], [[[4, 0, 3]]]]
