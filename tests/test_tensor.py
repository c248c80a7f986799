"""BlockSparseTensor as a container."""

import pickle

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import BlockSparseTensor
from popsparse_py import patterns as P

from support import dense, targets, torch_functions
from support.problems import Problem

LAYOUT = ps.Layout.from_pattern(P.band(2, 1), (7, 9), (2, 4))


def poisoned(layout=LAYOUT):
    values = torch.randn(layout.num_blocks, *layout.block)
    return BlockSparseTensor(values.masked_fill(~dense.kept_slots(layout), float("nan")), layout)


@hypothesis.given(strategies.integers(0, 2**31))
def test_dense_round_trip_and_transpose(seed):
    problem = Problem(targets.load("cpu"), seed)
    groups, batch = problem.choice([(), (1,), (2,)]), problem.choice([(), (3,), (2, 1)])
    layout = problem.layout((problem.size(40), problem.size(40)), groups)
    matrices = problem.tensor(*batch, *groups, *layout.shape)
    expected = matrices.masked_fill(~layout.to_dense_mask(), 0)
    sparse = BlockSparseTensor.from_dense(
        matrices.masked_fill(~layout.to_dense_mask(), float("nan")), layout
    )
    assert sparse.shape == matrices.shape and sparse.mT.shape == matrices.mT.shape
    assert torch.equal(sparse.values, dense.to_values(matrices, layout))
    assert torch.equal(sparse.to_dense(), expected)
    assert torch.equal(sparse.mT.to_dense(), expected.mT)
    assert torch.equal(sparse.mT.values, dense.to_values(matrices.mT, layout.T))
    assert sparse.mT.layout == layout.T and sparse.mT.mT.values is sparse.values


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.complex64])
def test_any_dtype_is_stored(dtype):
    matrix = torch.randint(2, (7, 9)).to(dtype)
    sparse = BlockSparseTensor.from_dense(matrix, LAYOUT)
    assert torch.equal(sparse.to_dense(), matrix * LAYOUT.to_dense_mask())
    assert sparse.dtype == dtype and sparse.to(torch.complex128).dtype == torch.complex128


@pytest.mark.parametrize("block", [1, 2, (3, 5)])
def test_from_coo_sums_repeats_and_differentiates(block):
    values = torch.tensor([[1.0, 2, 4, 0], [8, 16, 32, 64]], requires_grad=True)
    sparse = BlockSparseTensor.from_coo([3, 0, 3, 1], np.array([1, 2, 1, 1]), values, (4, 3), block)
    expected = torch.zeros(2, 4, 3)
    expected[:, 3, 1], expected[:, 0, 2], expected[1, 1, 1] = (
        torch.tensor([5.0, 40]),
        values[:, 1],
        64,
    )
    assert torch.equal(sparse.to_dense(), expected) and sparse.layout.density == 3 / 12
    upstream = torch.randn(2, 4, 3)
    (grad,) = torch.autograd.grad(sparse.to_dense(), values, upstream)
    assert torch.equal(grad, upstream[:, [3, 0, 3, 1], [1, 2, 1, 1]])


def test_sums_and_scaling_ignore_and_zero_the_masked_slots():
    a, b = poisoned(), poisoned(pickle.loads(pickle.dumps(LAYOUT)))
    x, y = a.to_dense(), b.to_dense()
    results = [
        (a + b, x + y),
        (a - b, x - y),
        (a * 2, x * 2),
        (np.float32(2) * a, x * 2),
        (a / 4, x / 4),
    ]
    results += [((a.mT + b.mT).mT, x + y), (-a, -x), (torch.tensor(3.0) * a, x * 3)]
    for result, expected in results:
        assert torch.equal(result.values, dense.to_values(expected, LAYOUT))


def test_a_learned_scale_gets_a_finite_gradient():
    sparse, scale = poisoned(), torch.tensor(2.0, requires_grad=True)
    (sparse * scale).to_dense().sum().backward()
    torch.testing.assert_close(scale.grad, sparse.to_dense().sum())


def test_pickle_keeps_a_transpose():
    sparse = poisoned().mT
    assert torch.equal(pickle.loads(pickle.dumps(sparse)).to_dense(), sparse.to_dense())


@pytest.mark.parametrize("name", ["float8_e4m3fn", "uint16"])
def test_dtypes_without_arithmetic_are_stored(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    dtype, matrix = getattr(torch, name), torch.randint(8, (7, 9)).float()
    restored = BlockSparseTensor.from_dense(matrix.to(dtype), LAYOUT).to_dense()
    assert restored.dtype == dtype
    assert torch.equal(restored.float(), matrix * LAYOUT.to_dense_mask())
    summed = BlockSparseTensor.from_coo([0, 0], [0, 0], torch.tensor([1, 2]).to(dtype), (1, 1))
    assert summed.dtype == dtype and summed.to_dense().float().item() == 3


@pytest.mark.parametrize("divisor", [3, 0])
def test_division_rounds_as_torchs_does(divisor):
    sparse = poisoned()
    expected = (sparse.to_dense() / divisor).masked_fill(~LAYOUT.to_dense_mask(), 0)
    assert torch.equal((sparse / divisor).to_dense(), expected)


USES = {
    "left product": lambda t: t @ torch.ones(16, 2),
    "right product": lambda t: torch.ones(2, 16) @ t,
    "batched product": lambda t: t.mT @ torch.ones(3, 16, 2),
    "linear": lambda t: functional.linear(torch.ones(16), t),
    "values": lambda t: t.values,
    "transposed values": lambda t: t.mT.values,
    "to_dense": lambda t: t.to(torch.float64).to_dense(),
    "softmax": lambda t: t.softmax(),
    "sum": lambda t: t + t,
    "scaling": lambda t: t.detach() * 2,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_values_that_were_resized_under_a_tensor_are_refused(use, backend):
    layer = ps.nn.BlockSparseLinear.from_dense(torch.nn.Linear(16, 16), 4)
    sparse = BlockSparseTensor(layer.weight, layer.layout)
    use(sparse)
    ps.pruning.prune(layer, None, 1 / 16)  # one block, which would broadcast
    with ps.use_backend(backend), pytest.raises(ValueError, match=r"must be \[\.\.\., 16, 4, 4\]"):
        use(sparse)


@pytest.mark.parametrize("name", torch_functions.CASES)
def test_torchs_functions_equal_those_on_the_dense_matrix(name):
    torch_functions.check(name, lambda function: function)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda s: torch.exp(s), TypeError, r"exp does not take.*to_dense"),
        (lambda s: torch.matmul(s, s.mT), TypeError, "dense operand must be"),
        (lambda s: torch.mm(s, torch.ones(9, 1), out=torch.ones(7, 1)), TypeError, "no out"),
        (lambda s: torch.bmm(s, torch.ones(1, 9, 2)), ValueError, "3 dimensions"),
        (lambda s: torch.softmax(s, 2), ValueError, "dim must be"),
        (lambda s: functional.linear(s, torch.ones(2, 3, 9)), ValueError, "one matrix"),
    ],
)
def test_torchs_functions_name_what_they_refuse(call, error, words):
    with pytest.raises(error, match=words):
        call(poisoned())


def test_softmax_over_the_batch_is_refused():
    with pytest.raises(ValueError, match="last two dimensions"):
        torch.softmax(BlockSparseTensor.from_dense(torch.ones(2, 7, 9), LAYOUT), 0)


def test_requires_grad_gives_a_gradient_on_the_same_layout():
    sparse, x = poisoned().mT, torch.randn(7, 3)
    assert sparse.grad is None and sparse.requires_grad_() is sparse and sparse.requires_grad
    matrix = sparse.to_dense().detach().requires_grad_()
    for each in sparse, matrix:
        (each @ x).square().sum().backward()
    torch.testing.assert_close(sparse.grad.to_dense(), matrix.grad * LAYOUT.T.to_dense_mask())
    assert not sparse.requires_grad_(False).requires_grad
