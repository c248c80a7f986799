import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

from support import dense

COUNTS = [(0, 0), (1, 2), (-1, 0), (0, -1), (-1, -1), (-7, 1), (4, 6), (5, 7), (2**70, 0), (1, 99)]


def banded(x, lower, upper):
    rows, cols = x.shape[-2:]
    outside = [[0 <= lower < i - j or 0 <= upper < j - i for j in range(cols)] for i in range(rows)]
    return x.masked_fill(torch.tensor(outside), 0)


def test_the_published_example(target):
    out, _ = target.run(lambda x: ps.band_part(x, 1, 1), [torch.arange(1.0, 19).view(2, 3, 3)])
    assert out.tolist() == [
        [[1, 2, 0], [4, 5, 6], [0, 8, 9]],
        [[10, 11, 0], [13, 14, 15], [0, 17, 18]],
    ]


@pytest.mark.parametrize("lower, upper", COUNTS)
@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 7, 5)])
def test_values_and_gradients(target, shape, lower, upper):
    inputs = [torch.randn(shape)]
    dense.assert_matches(target, ps.band_part, banded, inputs, lower=lower, upper=upper)


@pytest.mark.parametrize("in_place", [False, True])
def test_gradients_pass_through_out(target, in_place):
    def through_out(x):
        doubled = x * 2
        out = doubled if in_place else x * 3
        ps.band_part(doubled, 1, 0, out=out)
        return out

    dense.assert_matches(target, through_out, lambda x: banded(x * 2, 1, 0), [torch.randn(2, 4, 5)])


def test_nan_outside_the_band_disappears(target):
    x = torch.full((3, 3), float("nan")).fill_diagonal_(1)
    x[2, 0] = float("inf")
    out, _ = target.run(lambda x: ps.band_part(x, 0, 0), [x])
    assert torch.equal(out, torch.eye(3))


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "uint8",
        "int16",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex64",
        "uint16",
        "uint64",
        "float8_e5m2",
    ],
)
def test_any_dtype(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    x = torch.ones(2, 3, 4).to(getattr(torch, name))
    expected = banded(torch.ones(2, 3, 4), 1, 0).to(x.dtype)
    for result in (ps.band_part(x, 1, 0), ps.band_part(x, 1, 0, out=x), x):
        assert result.dtype == x.dtype
        assert result.tolist() == expected.tolist()


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (3, 2, 1, 0), (0, 3, 1, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_any_strides_and_nothing_else_is_written(order, dtype):
    source, other = torch.randint(1, 9, (2, 2, 3, 4, 5, 2)).to(dtype)
    x, out = source[..., 0].permute(order), other[..., 0].permute(order)
    expected, neighbours = banded(x, 1, 0), source[..., 1].clone()
    assert torch.equal(ps.band_part(x, 1, 0), expected)
    assert ps.band_part(x, 1, 0, out=out) is out and torch.equal(out, expected)
    assert x.all()
    assert ps.band_part(x, 1, 0, out=x) is x and torch.equal(x, expected)
    assert torch.equal(source[..., 1], neighbours)


def test_out_may_overlap_x():
    x = torch.randn(40, 40)
    expected = banded(x, 3, 9)
    assert torch.equal(ps.band_part(x, 3, 9, out=x.mT), expected)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 2**20, 2**20)])
def test_empty_tensors(shape):
    assert ps.band_part(torch.empty(shape), 1, 1).shape == shape


def test_runs_without_data():
    assert ps.band_part(torch.empty(2, 3, 4, device="meta"), 1, 0).is_meta


def test_agrees_with_the_band_pattern():
    for lower, upper in COUNTS:
        layout = ps.Layout.from_pattern(P.band(lower, upper), (6, 9), 4)
        assert torch.equal(
            ps.band_part(torch.ones(6, 9), lower, upper) == 1, layout.to_dense_mask()
        )


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"x": [[1.0]]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.ones(3)}, ValueError, "at least 2 dimensions"),
        ({"lower": 1.0}, TypeError, "lower must be an integer"),
        ({"upper": None}, TypeError, "upper must be an integer"),
        ({"out": torch.ones(2, 3, 3)}, ValueError, "out must have x's shape"),
        ({"out": torch.ones(3, 3).double()}, TypeError, "out is torch.float64"),
        ({"out": torch.ones(3).expand(3, 3)}, ValueError, "expanded"),
    ],
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        ps.band_part(**{"x": torch.ones(3, 3), "lower": 1, "upper": 1, **change})
