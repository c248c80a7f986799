import pytest
import torch

from popsparse_py import csr


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def by_falling_length(matrix):
    return sorted(range(len(matrix)), key=lambda row: -int(matrix[row].count_nonzero()))


@pytest.fixture(params=[(6, 6), (4, 13), (13, 4), (1, 1)], ids=str)
def matrix(request):
    """Its last row and column are empty, which is what offsets of the wrong size get wrong."""
    matrix = torch.randn(request.param) * (torch.rand(request.param) < 0.5)
    matrix[-1], matrix[:, -1] = 0, 0
    return matrix


def test_dense_to_csr(matrix):
    values, *indices = csr.dense_to_csr(matrix)
    assert torch.equal(values, matrix[matrix != 0])
    assert [x.tolist() for x in indices] == [
        by_falling_length(matrix),
        [0, *matrix.count_nonzero(1).cumsum(0).tolist()],
        matrix.nonzero()[:, 1].tolist(),
    ]
    assert {x.dtype for x in indices} == {torch.int32}


def test_a_mask_gives_float32_unless_it_is_a_batch():
    mask = torch.eye(3, dtype=torch.bool)
    assert csr.dense_to_csr(mask, torch.device("cpu"))[0].dtype == torch.float32
    values = csr.dense_to_csr(mask.expand(2, 3, 3))[0]
    assert (values.dtype, values.shape) == (torch.bool, (2, 3))


@pytest.mark.parametrize(
    "value, dtype, expected",
    [
        (1e300, torch.float64, torch.float64),
        (2**24 + 1, torch.int32, torch.int32),
        (-(2**63), torch.int64, torch.int64),
        (2**24, torch.int64, torch.float32),
        (1 + 2j, torch.complex64, torch.complex64),
        (2.0**100, torch.bfloat16, torch.float32),
    ],
)
def test_dense_to_csr_loses_no_value(value, dtype, expected):
    values = csr.dense_to_csr(torch.tensor([[0, value]], dtype=dtype))[0]
    assert (values.tolist(), values.dtype) == ([value], expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_coo_and_back(matrix, dtype):
    rows, cols = matrix.nonzero().to(dtype).T
    offsets, same_cols = csr.coo_to_csr(*matrix.shape, rows, cols)
    assert offsets.tolist() == [0, *matrix.count_nonzero(1).cumsum(0).tolist()]
    back, _ = csr.csr_to_coo(*matrix.shape, offsets, same_cols)
    assert torch.equal(back, rows) and same_cols is cols
    assert offsets.dtype == back.dtype == dtype


def test_transpose(matrix):
    batch = torch.stack([matrix, matrix * 2])
    values, row_indices, *structure = csr.dense_to_csr(batch)
    info = csr.transpose_info(*matrix.shape, row_indices, *structure)
    assert [x.dtype for x in info] == [torch.int32] * 3 + [torch.int64]
    expected_values, expected_rows, *expected_structure = csr.dense_to_csr(batch.mT)
    for result in (
        csr.transpose(*matrix.shape, row_indices, values, *structure),
        csr.transpose_with_info(values, info),
    ):
        expected = [expected_rows, expected_values, *expected_structure]
        assert [x.tolist() for x in result] == [x.tolist() for x in expected]


def test_transpose_is_differentiable():
    values, row_indices, *structure = csr.dense_to_csr(torch.rand(1, 3, 4).double())
    assert torch.autograd.gradcheck(
        lambda x: csr.transpose(3, 4, row_indices, x, *structure)[1], values.requires_grad_()
    )


@pytest.mark.parametrize(
    "function, arguments, words",
    [
        (csr.coo_to_csr, (2, 2, integers(1, 0), integers(0, 0)), "must be sorted, got 0 after 1"),
        (csr.coo_to_csr, (2, 3, integers(2), integers(0)), r"row_indices must lie in \[0, 2\)"),
        (csr.coo_to_csr, (2, 2, integers(0, 1), integers(0)), "one length"),
        (csr.coo_to_csr, (2**40, 2, integers(0), integers(0)), "m must be at most"),
        (csr.csr_to_coo, (2, 2, integers(0, 1), integers(0)), "must hold 3 numbers, got 2"),
        (csr.csr_to_coo, (1, 2, integers(0, 2), integers(0)), "from 0 to the 1 entries"),
        (csr.transpose_info, (1, 2, None, integers(0, 1), integers(2)), "column_indices must lie"),
        (csr.transpose, (1, 2, None, torch.ones(1, 2), integers(0, 1), integers(0)), "values must"),
    ],
)
def test_inconsistent_arguments(function, arguments, words):
    with pytest.raises(ValueError, match=words):
        function(*arguments)
