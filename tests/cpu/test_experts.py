"""Layouts that use little of their dense operands, or use each part only a few times."""

import ctypes
import itertools
import mmap
import multiprocessing

import pytest
import torch

import popsparse_py as ps

from support import dense, targets

CPU = targets.load("cpu")


def routed(routes, hidden, block):
    """`routes` lists the experts of each token."""
    experts = 1 + max(max(route, default=0) for route in routes)
    mask = torch.zeros(len(routes), experts, hidden, dtype=torch.bool)
    for token, route in enumerate(routes):
        mask[token, list(route)] = True
    return ps.Layout.from_dense_mask(mask.flatten(1), block)


def by_rows(x):
    return x.contiguous()


def by_columns(x):
    return x.mT.contiguous().mT


def spaced(x):
    return torch.stack([x, x], -1)[..., 0]


def check_mixture(target, layout, features, arrange=by_rows, dtype=torch.float32, batch=()):
    """Both products and their gradients, on the layout and on its transpose."""
    *groups, tokens, hidden = layout.to_dense_mask().shape
    mask = layout.to_dense_mask()

    def plain(x, up, down):
        return ps.masked_matmul(arrange(x), arrange(up), layout) @ arrange(down)

    def transposed(x, up, down):
        return (arrange(down).mT @ ps.masked_matmul(arrange(up).mT, arrange(x).mT, layout.T)).mT

    shapes = [(*batch, *groups, tokens, features), (*groups, features, hidden)]
    inputs = [torch.randn(shape).to(dtype) for shape in [*shapes, (*groups, hidden, features)]]
    for mixture in plain, transposed:
        dense.assert_matches(target, mixture, lambda x, up, down: (x @ up * mask) @ down, inputs)
    # Slots that are masked, or beyond the matrix, hold zeros.
    x, up = map(arrange, inputs[:2])
    product = x.double() @ up.double()
    dense.assert_close(ps.masked_matmul(x, up, layout).values, dense.to_values(product, layout))
    flipped = ps.masked_matmul(up.mT, x.mT, layout.T)
    dense.assert_close(flipped.values, dense.to_values(product.mT, layout.T))


ONE_TOKEN = [(1, 3)]
NEIGHBOURS = [(0, 1), (1,), (), (1, 2), (4,), (2, 4), (1, 4)]
MANY = [(token % 2, 3) for token in range(21)]


@pytest.mark.parametrize("arrange", [by_rows, by_columns, spaced])
@pytest.mark.parametrize("routes", [ONE_TOKEN, NEIGHBOURS, MANY], ids=["one", "few", "many"])
def test_equals_dense(kernels, routes, arrange):
    for block, hidden, features in [
        ((1, 64), 128, 131),
        ((2, 70), 99, 150),  # experts share blocks, and the last is ragged
        ((16, 32), 96, 133),
        ((70, 128), 125, 37),
        (1, 67, 260),
        ((4, 16), 48, 19),  # these are too small for rectangles
        ((1, 3), 7, 70),
        (8, 20, 3),
    ]:
        check_mixture(kernels, routed(routes, hidden, block), features, arrange)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("arrange", [by_rows, by_columns])
def test_other_dtypes(kernels, arrange, dtype):
    for routes in ONE_TOKEN, NEIGHBOURS, MANY:
        check_mixture(kernels, routed(routes, 99, (2, 64)), 131, arrange, dtype)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "routes, hidden, block, features",
    [
        ([(1,)], 4200, (1, 128), 130),
        ([(1,)], 4200, (1, 4200), 130),
        ([(0,), (0, 2)], 64, (1, 64), 2100),
        ([(token % 9 // 8,) for token in range(4200)], 64, (1, 64), 128),
        ([(token // 130,) for token in range(140)], 600, (130, 100), 48),
    ],
    ids=["wide experts", "a wide block", "many features", "many tokens", "tall blocks"],
)
def test_sizes_at_which_the_work_is_split(set_threads, threads, routes, hidden, block, features):
    set_threads(threads)
    for arrange in by_rows, by_columns:
        check_mixture(CPU, routed(routes, hidden, block), features, arrange)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("block, features", [((1, 64), 160), (8, 20), (4, 2)])
def test_groups_of_which_most_are_empty(kernels, set_threads, threads, block, features):
    set_threads(threads)
    mask = torch.zeros(9, 5, 300, dtype=torch.bool)
    mask[2, :3] = mask[7, 1:, 130:] = True
    check_mixture(kernels, ps.Layout.from_dense_mask(mask, block), features, batch=(2,))


def test_the_same_bits_every_time(set_threads):
    set_threads(3)
    layout = routed([(token % 5, 5 + token % 7) for token in range(50)], 128, (1, 64))
    x, up, down = torch.randn(50, 200), torch.randn(200, 1536), torch.randn(1536, 200)
    first, *others = (ps.masked_matmul(x, up, layout) @ down for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("arrange", [by_rows, by_columns])
@pytest.mark.parametrize("tokens", [1, 4, 20])
def test_long_sums_are_as_accurate_as_torch(tokens, arrange):
    x, weights = torch.randn(tokens, 2**14), arrange(torch.randn(2**14, 128))
    exact = x.double() @ weights.double()
    hidden = ps.BlockSparseTensor.from_dense(x, routed([(0,)] * tokens, 2**14, (1, 128)))
    sampled = ps.masked_matmul(x, weights, routed([(0,)] * tokens, 128, (1, 128))).to_dense()
    for ours in sampled, hidden @ weights:
        assert (ours - exact).norm() <= 2 * (x @ weights - exact).norm()


def guarded(rows, cols, readable):
    """A matrix that faults when read outside the rows `readable`, or past its end."""
    size, page = rows * cols * 4, mmap.PAGESIZE
    lead = -size % page
    memory = mmap.mmap(-1, lead + size + page)
    matrix = torch.frombuffer(memory, dtype=torch.float32, count=rows * cols, offset=lead)
    protect = ctypes.CDLL(None).mprotect
    protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    start = matrix.data_ptr() - lead
    first = (lead + readable.start * cols * 4) // page * page
    end = lead + readable.stop * cols * 4
    assert protect(start, len(memory), 0) == 0
    assert protect(start + first, end - first, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    matrix = matrix.view(rows, cols)
    matrix[readable].normal_()
    return matrix


def in_a_child(check):
    """So that a fault fails one test."""

    def run():
        torch.set_num_threads(1)  # a fork has lost its OpenMP team
        check()

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode == 0


def read_one_expert(tokens, block, features, expert):
    hidden = 256 - 3 * (expert == 15)  # the last expert ends inside a block, at the guard
    own = slice(256 * expert, 256 * expert + hidden)
    mask = torch.zeros(tokens, 4093, dtype=torch.bool)
    mask[:, own] = True
    layout = ps.Layout.from_dense_mask(mask, block)
    x, weights = torch.randn(tokens, features), guarded(4093, features, own)
    scores = x.double() @ weights[own].double().T
    sparse = ps.masked_matmul(x, weights.T, layout)
    dense.assert_close(sparse.to_dense()[:, own], scores)
    dense.assert_close(ps.masked_matmul(weights, x.T, layout.T).to_dense()[own].T, scores)
    dense.assert_close(sparse @ weights, scores @ weights[own].double())
    dense.assert_close((weights.T @ sparse.mT).T, scores @ weights[own].double())


def test_the_weights_of_other_experts_are_never_read(kernels):
    """Weights that are small beside the list of blocks may be copied whole; these are not."""

    def check():
        blocks = [(1, 128), (16, 128), 32, 4, (1, 4)]
        for tokens, block in [*itertools.product([1, 5, 20], blocks), (300, 32)]:
            for features, expert in itertools.product([3, 20, 131], [1, 15]):
                read_one_expert(tokens, block, features, expert)

    in_a_child(check)


def test_the_weights_of_empty_groups_are_never_read(kernels):
    def check():
        mask = torch.zeros(4, 3, 128, dtype=torch.bool)
        mask[2] = True
        weights = guarded(4 * 128, 64, slice(256, 384)).view(4, 128, 64)
        x = torch.randn(3, 64)
        out = ps.masked_matmul(x, weights.mT, ps.Layout.from_dense_mask(mask, (1, 64))) @ weights
        expected = torch.zeros(4, 3, 64, dtype=torch.float64)
        expected[2] = x.double() @ weights[2].double().T @ weights[2].double()
        dense.assert_close(out, expected)

    in_a_child(check)


@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_nothing_is_read_past_a_ragged_edge(kernels, tokens):
    def check():
        layout = routed([(1,)] * tokens, 99, (1, 64))
        x, mask = torch.randn(tokens, 131), layout.to_dense_mask()
        up, down = guarded(131, 198, slice(0, 131)), guarded(131, 198, slice(0, 131)).T
        expected = (x.double() @ up.double() * mask) @ down.double()
        dense.assert_close(ps.masked_matmul(x, up, layout) @ down, expected)

    in_a_child(check)
