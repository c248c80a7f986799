import itertools
import math
import pickle
import random

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._compat import versions
from popsparse_py._layout.lowering import neighborhood

from support import dense


def brute_force(sides, kernel):
    """Along each axis, a query sees the `size` coordinates that are nearest to its own."""
    mask = np.zeros((*sides, *sides), bool)
    for query in itertools.product(*map(range, sides)):
        axes = zip(query, sides, kernel)
        nearest = [np.argsort(abs(np.arange(side) - at))[:size] for at, side, size in axes]
        mask[query][np.ix_(*nearest)] = True
    return torch.from_numpy(mask.reshape(math.prod(sides), -1))


@hypothesis.given(strategies.integers(0, 2**31))
def test_any_grid_at_any_offset_equals_brute_force(seed):
    rng = random.Random(seed)
    build, axes, longest = rng.choice([(P.neighborhood_2d, 2, 20), (P.neighborhood_3d, 3, 8)])
    sides = [rng.randint(1, longest) for _ in range(axes)]
    kernel = [rng.randrange(1, side + 1, 2) for side in sides]
    margin, pattern = 20, build(*sides, kernel)
    whole = torch.nn.functional.pad(brute_force(sides, kernel), (margin,) * 4)
    top, left = rng.randrange(2 * margin), rng.randrange(2 * margin)
    expected, block = whole[top:, left:], rng.choice([1, 5, 8, 16, 64, (1, 64), (3, 8), (4, 12)])
    offsets = {"row_offset": top - margin, "col_offset": left - margin}
    causal = torch.ones_like(whole).tril()[top:, left:]
    for combined, mask in [
        (pattern, expected),
        (~pattern, ~expected),
        (pattern & P.causal(), expected & causal),
        (pattern | P.causal(), expected | causal),
    ]:
        layout = ps.Layout.from_pattern(combined, mask.shape, block, **offsets)
        assert layout == ps.Layout.from_dense_mask(mask, block)


@pytest.mark.parametrize("sides", [(16, 32, 32), (17, 31, 31)])
def test_a_video_is_lowered_with_few_elements_judged_singly(sides, monkeypatch):
    judged, keeps = [], neighborhood._Window.keeps

    def counted(self, i, j):
        judged.append(np.broadcast(i, j).size)
        return keeps(self, i, j)

    monkeypatch.setattr(neighborhood._Window, "keeps", counted)
    tokens = math.prod(sides)
    layout = ps.Layout.from_pattern(P.neighborhood_3d(*sides, 7), (tokens, tokens), 64)
    assert layout.density == 7**3 / tokens
    assert sum(judged) < layout.num_blocks * 64 * 64 / 5


def test_it_is_a_value():
    pattern = P.neighborhood_3d(4, 5, 6, 3)
    assert pattern == P.neighborhood_3d(4, 5, 6, [3, 3, 3]) == pickle.loads(pickle.dumps(pattern))
    assert repr(pattern) == "neighborhood_3d(4, 5, 6, (3, 3, 3))"


@pytest.mark.parametrize("compiled", [False, True])
def test_attention(compiled):
    if compiled and not versions.HAS_OPERATORS:
        pytest.skip("needs torch 2.4 or later")

    def attend(q, k, v):
        return ps.attention(q, k, v, P.neighborhood_3d(4, 5, 6, (3, 1, 5)), q_offset=20)

    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    q, (k, v) = torch.randn(1, 2, 100, 8), torch.randn(2, 1, 2, 120, 8)
    mask = brute_force((4, 5, 6), (3, 1, 5))[20:]
    dense.assert_close(run(q, k, v), dense.attention(q, k, v, mask))


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        ((2, 9, 9, 3), ValueError, "fit in 2 x 9 x 9"),
        ((9, 9, 9, (3, 4, 3)), ValueError, "must be odd"),
        ((9, 9, 9, (3, 3)), ValueError, "one integer or 3 of them"),
        ((9, 9, 9, 3.0), TypeError, "kernel must be an integer"),
        ((0, 9, 9, 1), ValueError, "frames must be at least 1"),
        ((2**21, 2**20, 2**20, 1), ValueError, "past the limit"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        P.neighborhood_3d(*arguments)
