"""Layouts with no blocks, and operands with no elements, which PopART would misread.

The empty operands are slices of an input, since PopTorch computes with empty constants itself.
"""

import copy

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

SOME = ps.Layout.from_pattern(P.causal(), (6, 6), 4)
NONE = ps.Layout.from_dense_mask(torch.zeros(6, 6, dtype=torch.bool), 4)
NO_ROWS = ps.Layout.from_dense_mask(torch.zeros(0, 6, dtype=torch.bool), 4)
NO_ENTRIES = ps.SparseCS(torch.zeros(6, 6))


def runners(target):
    """PopTorch runs the portable back end too."""
    if target.backend != "ipu":
        return [target]
    portable = copy.copy(target)
    portable.backend = "portable"
    return [target, portable]


def sparse(x, layout=SOME):
    return ps.BlockSparseTensor.from_dense(x, layout)


def sliced_values(x):
    return ps.BlockSparseTensor(x[:0, :4, :4], NONE)


def attend(x, mask=SOME, **options):
    return ps.attention(x[None], x[None], x[None], mask, **options)[0]


def every_option(q, keys):
    """For `q`, `[B, H, Lq, D]`, and none of them a constant."""
    of_queries, of_keys = q[:, 0].sum(-1) > 0, keys[:, 0].sum(-1) > 0
    return {
        "key_mask": of_keys,
        "segment_ids": (of_queries.int(), of_keys.int()),
        "bias": keys[:, :, None, :, 0],
        "dropout_p": 0.5,
        "softcap": 3.0,
    }


def attend_with_every_option(q, k, mask):
    return ps.attention(q, k, k, mask, **every_option(q, k))


# Each takes [2, 6, 6], and gives zeros of that shape.
ZEROS = {
    "to_dense": lambda x: sparse(x, NONE).to_dense(),
    "sliced values": lambda x: sliced_values(x).to_dense(),
    "product": lambda x: sparse(x, NONE) @ x,
    "product of a transpose": lambda x: x @ sliced_values(x).mT,
    "softmax": lambda x: ps.masked_matmul(x, x, NONE).mT.softmax().to_dense(),
    "arithmetic": lambda x: (sliced_values(x) * x[0, 0, 0] - sparse(x, NONE) / 2) @ x,
    "coordinates": lambda x: ps.BlockSparseTensor.from_coo([], [], x[:, 0, :0], (6, 6)).to_dense(),
    "SparseCS": lambda x: (NO_ENTRIES.matmul_with_mask(x, x) * 2).transpose().to_dense(),
    "sum of SparseCS": lambda x: (NO_ENTRIES.matmul_with_mask(x, x) + NO_ENTRIES.to(x.device)).spmm(
        x
    ),
    "inner size of a product": lambda x: x[..., :0] @ sparse(x[:, :0], NO_ROWS),
    "inner size of a sampled product": lambda x: ps.masked_matmul(x[..., :0], x[:, :0], SOME) @ x,
    "attention": lambda x: attend_with_every_option(x[None], x[None], NONE)[0],
    "no keys": lambda x: attend_with_every_option(x[None], x[None, :, :0], P.full())[0],
}


@pytest.mark.parametrize("name", ZEROS)
def test_a_sum_of_nothing_is_zero(target, name):
    inputs = [torch.randn(2, 6, 6)]
    for runner in runners(target):
        dense.assert_matches(runner, lambda x: x + ZEROS[name](x), lambda x: x * 1, inputs)


def test_the_lse_of_no_keys_is_minus_infinity(target):
    def lse(x):
        return ps.attention(x, x[:, :, :0], x[:, :, :0], P.full(), return_lse=True)[1]

    for runner in runners(target):
        out, _ = runner.run(lse, [torch.randn(1, 2, 6, 6)])
        assert torch.equal(out, torch.full((1, 2, 6), -float("inf")))


VALUES = {
    "from_dense": (lambda x: sparse(x, NONE), (2, 0, 4, 4)),
    "sampled": (lambda x: ps.masked_matmul(x, x, NONE), (2, 0, 4, 4)),
    "softmax": (lambda x: sliced_values(x).softmax(), (0, 4, 4)),
    "transpose": (lambda x: sliced_values(x).mT, (0, 4, 4)),
    "scaled": (lambda x: sliced_values(x) * 2, (0, 4, 4)),
    "sum with no batch": (lambda x: sparse(x[0]) + sparse(x[:0]), (0, 3, 4, 4)),
    "from_dense of no batch": (lambda x: sparse(x[:0]), (0, 3, 4, 4)),
    "sampled of no batch": (lambda x: ps.masked_matmul(x[:0], x[:0], SOME), (0, 3, 4, 4)),
}


@pytest.mark.parametrize("name", VALUES)
def test_empty_values_have_their_shape(target, name):
    make, shape = VALUES[name]
    for runner in runners(target):
        out, _ = runner.run(lambda x: make(x).values, [torch.randn(2, 6, 6)])
        assert out.shape == shape


EMPTY = {
    "product of no batch": (lambda x: sparse(x[0]) @ x[:0], (0, 6, 6)),
    "product of no matrices": (lambda x: sparse(x[:0]) @ x[0], (0, 6, 6)),
    "product of no vectors": (lambda x: x[:, :0] @ sparse(x[0]), (2, 0, 6)),
    "product of no rows": (lambda x: sparse(x[:, :0], NO_ROWS) @ x, (2, 0, 6)),
    "to_dense of no batch": (lambda x: sparse(x[:0]).to_dense(), (0, 6, 6)),
    "to_dense of no rows": (lambda x: sparse(x[:, :0], NO_ROWS).to_dense(), (2, 0, 6)),
    "merge": (lambda x: ps.merge_attention([x[:0]], [x[:0, :, 0]])[0], (0, 6, 6)),
    "band_part": (lambda x: ps.band_part(x[:, :0], 1, 1), (2, 0, 6)),
    "attention of no batch": (
        lambda x: attend_with_every_option(x[:0, None], x[:0, None], SOME),
        (0, 1, 6, 6),
    ),
    "attention of no queries": (
        lambda x: attend_with_every_option(x[None, :, :0], x[None], P.full()),
        (1, 2, 0, 6),
    ),
    "attention of no length": (lambda x: attend(x[:, :0], P.causal()), (2, 0, 6)),
    "attention of no depth": (lambda x: attend(x[..., :0]), (2, 6, 0)),
    "queries of no depth": (
        lambda x: ps.attention(x[None, ..., :0], x[None, ..., :0], x[None], SOME),
        (1, 2, 6, 6),
    ),
}


@pytest.mark.parametrize("name", EMPTY)
def test_other_empty_operands_work_or_under_poptorch_are_refused(target, name):
    make, shape = EMPTY[name]
    if target.backend != "ipu":
        assert target.run(make, [torch.randn(2, 6, 6)])[0].shape == shape
        return
    for runner in runners(target):
        with pytest.raises(ValueError, match="of 0 cannot run under PopTorch"):
            runner.run(make, [torch.randn(2, 6, 6)])
