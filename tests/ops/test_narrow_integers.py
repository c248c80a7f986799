"""Integers of fewer than 32 bits, for which PopLibs lacks most codelets."""

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

INTEGERS = [torch.uint8, torch.int8, torch.int16]
LAYOUT = ps.Layout.from_pattern(P.band(2, 1), (7, 6), 4)
KEPT = LAYOUT.to_dense_mask()


def sparse(x):
    return ps.BlockSparseTensor.from_dense(x, LAYOUT)


def band_part_in_place(x):
    copy = x.clone()
    ps.band_part(copy, 2, 1, out=copy)
    return copy


def from_repeated_coordinates(x):
    return ps.BlockSparseTensor.from_coo([0, 0, 1], [1, 1, 0], x[:, 0, :3], (2, 2)).to_dense()


def sums_of_repeats(x):
    out = x.new_zeros(2, 2, 2)
    out[:, 0, 1], out[:, 1, 0] = x[:, 0, 0] + x[:, 0, 1], x[:, 0, 2]
    return out


# Ours, and the same in dense torch, of [2, 7, 6].
OPERATIONS = {
    "from_dense": (lambda x: sparse(x).values, lambda x: dense.to_values(x, LAYOUT)),
    "to_dense": (lambda x: sparse(x).to_dense(), lambda x: x * KEPT),
    "transpose": (lambda x: sparse(x).mT.values, lambda x: dense.to_values(x.mT, LAYOUT.T)),
    "sum": (lambda x: (sparse(x) + sparse(x[0])).to_dense(), lambda x: (x + x[0]) * KEPT),
    "wider sum": (
        lambda x: (sparse(x.short()) + sparse(x)).to_dense(),
        lambda x: (x.short() + x) * KEPT,
    ),
    "multiple": (lambda x: (sparse(x) * x[0, 0, 0]).to_dense(), lambda x: x * x[0, 0, 0] * KEPT),
    "quotient": (lambda x: (sparse(x) / 4).to_dense(), lambda x: x / 4 * KEPT),
    "from_coo": (from_repeated_coordinates, sums_of_repeats),
    "band_part": (lambda x: ps.band_part(x, 2, 1), lambda x: x * KEPT),
    "band_part in place": (band_part_in_place, lambda x: x * KEPT),
}


@pytest.mark.parametrize("dtype", [torch.bool, *INTEGERS], ids=str)
@pytest.mark.parametrize("name", OPERATIONS)
def test_values_keep_their_type(target, name, dtype):
    ours, reference = OPERATIONS[name]
    x = torch.randint(-99, 99, (2, 7, 6)).to(dtype)
    out, _ = target.run(ours, [x])
    torch.testing.assert_close(out, reference(x), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("name", ["key_mask", "segment_ids"])
def test_attention_takes_them_for_each_token(target, name, dtype):
    ids = torch.randint(2, (2, 6))
    dense.assert_matches(
        target,
        lambda x, ids: ps.attention(x, x, x, P.full(), **{name: ids}),
        lambda x, ids: dense.attention(x, x, x, torch.tensor(True), **{name: ids != 0}),
        [torch.randn(2, 1, 6, 4)],
        ids=ids.to(dtype),
    )
