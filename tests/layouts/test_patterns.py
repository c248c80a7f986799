import pickle
import random
import sys

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py._layout import lowering
from popsparse_py._layout.index import Geometry
from popsparse_py._layout.lowering import quadtree, random_choice
from popsparse_py._ops.export import mask_args
from popsparse_py._utils import checks


def document(position):
    ends = torch.tensor([5, 5, 25, 26, 60])
    return (position[..., None] >= ends).sum(-1)


def among(position, tokens):
    return (position[..., None] == torch.tensor(tokens)).any(-1)


def near(query, key, side, kernel):
    start = (query - kernel // 2).clamp(0, side - kernel)
    return (key >= start) & (key < start + kernel)


DEFINITIONS = [
    (P.full(), lambda i, j: i == i),
    (P.band(3, 7), lambda i, j: (i - j <= 3) & (j - i <= 7)),
    (P.band(-1, 2), lambda i, j: j - i <= 2),
    (P.band(0, -5), lambda i, j: i <= j),
    (P.band(sys.maxsize, 10**30), lambda i, j: i == i),
    (P.causal(), lambda i, j: j <= i),
    (P.sliding_window(9), lambda i, j: (i - j >= 0) & (i - j < 9)),
    (P.sliding_window(0), lambda i, j: i != i),
    (P.nearly_diagonal(5), lambda i, j: (i - j).abs() <= 2),
    (P.nearly_diagonal(-2), lambda i, j: i != i),
    (P.strided(7), lambda i, j: (i - j) % 7 == 0),
    (P.strided(1), lambda i, j: i == i),
    (P.global_tokens(3), lambda i, j: among(i, [0, 1, 2]) | among(j, [0, 1, 2])),
    (P.global_tokens([40, 2, 3, 2]), lambda i, j: among(i, [2, 3, 40]) | among(j, [2, 3, 40])),
    (P.global_tokens([]), lambda i, j: i != i),
    (P.block_diagonal(12), lambda i, j: i // 12 == j // 12),
    (
        P.documents([5, 0, 20, 1, 34]),
        lambda i, j: (document(i) == document(j)) & (i < 60) & (i >= 0) & (j >= 0),
    ),
    (P.prefix_lm(11), lambda i, j: (j <= i) | (j < 11)),
    (P.from_function(lambda i, j: (i * j) % 5 < 2), lambda i, j: (i * j) % 5 < 2),
    (P.fixed(10, 3), lambda i, j: (j <= i) & ((i // 10 == j // 10) | (j % 10 >= 7))),
    (
        P.longformer(4, [7], dilation=3),
        lambda i, j: (((i - j).abs() <= 6) & ((i - j) % 3 == 0)) | (i == 7) | (j == 7),
    ),
    (
        P.neighborhood_2d(7, 11, (3, 5)),
        lambda i, j: (
            near(i // 11, j // 11, 7, 3) & near(i % 11, j % 11, 11, 5) & (i >= 0) & (i < 77)
        ),
    ),
]


def mask_of(pattern, size, block=1, **offsets):
    return ps.Layout.from_pattern(pattern, (size, size), block, **offsets).to_dense_mask()


def assert_lowers_exactly(pattern, keeps, rng):
    shape = rng.randint(0, 130), rng.randint(0, 130)
    block = rng.choice([1, 2, 5, 16, 200, (1, 4), (8, 3)])
    top, left = (rng.choice([0, 0, rng.randint(-9, 40)]) for _ in range(2))
    i, j = torch.arange(shape[0])[:, None] + top, torch.arange(shape[1]) + left
    expected = keeps(i, j).expand(shape)
    layout = ps.Layout.from_pattern(pattern, shape, block, row_offset=top, col_offset=left)
    assert torch.equal(layout.to_dense_mask(), expected)
    assert layout == ps.Layout.from_dense_mask(expected, block)


@pytest.mark.parametrize("pattern, keeps", DEFINITIONS)
def test_each_pattern_and_its_complement(pattern, keeps):
    rng = random.Random(0)
    for _ in range(10):
        assert_lowers_exactly(pattern, keeps, rng)
        assert_lowers_exactly(~pattern, lambda i, j: ~keeps(i, j), rng)


def shifted(pattern, keeps, n):
    return pattern.shifted(n), lambda i, j: (i >= n) & (j >= n) & keeps(i - n, j - n)


@pytest.mark.parametrize("pattern, keeps", DEFINITIONS)
def test_each_pattern_shifted(pattern, keeps):
    rng = random.Random(0)
    for n in (0, 1, 5, 37, 500):
        assert_lowers_exactly(*shifted(pattern, keeps, n), rng)


def test_a_shifted_function_sees_no_skipped_position():
    def keeps(i, j):
        assert min(i.min(), j.min()) >= 0 and max(i.max(), j.max()) < 7
        return i == j

    expected = torch.block_diag(torch.zeros(3, 3), torch.eye(7)).bool()
    assert torch.equal(mask_of(P.from_function(keeps).shifted(3), 10, 4), expected)


def test_a_shifted_pattern_is_a_value():
    pattern = (P.causal() & P.strided(2).shifted(3)).shifted(1) | ~P.full().shifted(2)
    assert eval(repr(pattern), vars(P)) == pattern == pickle.loads(pickle.dumps(pattern))
    assert mask_args.read_patterns(mask_args.write_patterns([pattern._spec])) == pattern
    assert P.causal().shifted(1) != P.causal().shifted(2)
    with pytest.raises(ValueError, match="n must be at least 0"):
        P.causal().shifted(-1)


def combination(rng, depth):
    if depth == 0:
        return rng.choice(DEFINITIONS)
    (a, f), (b, g) = combination(rng, depth - 1), combination(rng, rng.randrange(depth))
    return rng.choice(
        [
            (a & b, lambda i, j: f(i, j) & g(i, j)),
            (a | b, lambda i, j: f(i, j) | g(i, j)),
            (~a, lambda i, j: ~f(i, j)),
            shifted(a, f, rng.randrange(20)),
        ]
    )


@hypothesis.settings(max_examples=150)
@hypothesis.given(strategies.integers(0, 2**31))
def test_combinations(seed):
    rng = random.Random(seed)
    assert_lowers_exactly(*combination(rng, 3), rng)


@pytest.mark.parametrize("pattern", [P.random_blocks(90, 8, 3, seed=5), P.bigbird(90, 4, seed=5)])
def test_random_patterns_do_not_depend_on_how_they_are_lowered(pattern):
    whole = mask_of(pattern, 180, row_offset=-9, col_offset=-9)
    rng = random.Random(0)
    for _ in range(20):
        assert_lowers_exactly(pattern, lambda i, j: whole[i + 9, j + 9], rng)
        assert_lowers_exactly(*shifted(pattern, lambda i, j: whole[i + 9, j + 9], 13), rng)


def columns_of(pattern, size, block):
    stored = ps.Layout.from_pattern(pattern, (size, size), block).to_block_mask()
    return [row.nonzero().flatten().tolist() for row in stored]


def test_random_choices_are_pinned():
    assert columns_of(P.random_blocks(24, 4, 2, seed=1), 24, 4) == [
        [0, 1],
        [1, 5],
        [1, 5],
        [3, 4],
        [1, 4],
        [1, 4],
    ]
    assert columns_of(P.bigbird(40, 4, 3, 1, 1, seed=1), 40, 4)[7:] == [
        [0, 4, 6, 7, 8],
        [0, 6, 7, 8, 9],
        [0, 7, 8, 9],
    ]


def test_random_blocks_are_distinct_and_even():
    mask = mask_of(P.random_blocks(400, 1, 100), 400)
    assert (mask.sum(1) == 100).all()
    assert mask.sum(0).min() > 65 and mask.sum(0).max() < 135
    assert not torch.equal(mask, mask_of(P.random_blocks(400, 1, 100, seed=1), 400))
    assert mask_of(P.random_blocks(5, 1, 100), 5).all()


@pytest.mark.parametrize("size", [1, 3, 7, 30])
def test_bigbird_adds_random_blocks_outside_its_window_and_globals(size):
    mask, fixed = (
        mask_of(P.bigbird(size, 1), size),
        mask_of(P.band(1, 1) | P.global_tokens(2), size),
    )
    assert mask[fixed].all()
    assert torch.equal(mask.sum(1), (fixed.sum(1) + 3).clamp(max=size))


def test_a_function_sees_only_undecided_blocks_inside_the_shape_in_bounded_chunks():
    sizes = []

    def fn(i, j):
        assert i.max() < 100_001 and j.max() < 100_001 and (i // 16 - j // 16).abs().max() <= 1
        sizes.append(torch.broadcast_shapes(i.shape, j.shape).numel())
        return (i + j) % 2 == 0

    pattern = (P.from_function(fn) & P.band(5, 5)) | P.block_diagonal(32)
    ps.Layout.from_pattern(pattern, (100_001, 100_001), 16)
    assert sum(sizes) == 2 * 3125 * 256
    sizes.clear()
    ps.Layout.from_pattern(P.band(5, 5) & P.from_function(fn), (100_001, 100_001), 16)
    assert len(sizes) > 1 and max(sizes) <= 2**22


def test_attention_never_caches_a_function():
    reach = [0]
    pattern, x = P.from_function(lambda i, j: (i - j).abs() <= reach[0]), torch.randn(1, 1, 8, 4)
    assert torch.equal(ps.attention(x, x, x, pattern), x)
    reach[0] = 2
    assert torch.equal(ps.attention(x, x, x, pattern), ps.attention(x, x, x, P.band(2, 2)))


def test_patterns_are_values():
    def build():
        return P.causal() & ~(P.documents(torch.tensor([3, 4])) | P.global_tokens(range(2)))

    assert build() == build() == pickle.loads(pickle.dumps(build()))
    assert len({build(), build(), P.causal()}) == 2
    assert repr(build()) == "causal() & ~(documents((3, 4)) | global_tokens((0, 1)))"


def test_a_long_union_does_not_recurse():
    pattern = P.sliding_window(0)
    for token in range(1200):
        pattern |= P.band(token % 3, 0)
    assert torch.equal(mask_of(pattern, 8, 4), mask_of(P.band(2, 0), 8))


@pytest.mark.parametrize(
    "build, error, words",
    [
        (lambda: P.causal() and P.full(), TypeError, "no truth value"),
        (lambda: P.causal() & True, TypeError, "unsupported"),
        (lambda: P.band(1.5, 0), TypeError, "lower must be an integer"),
        (lambda: P.sliding_window(-1), ValueError, "size must be at least 0"),
        (lambda: P.nearly_diagonal(2), ValueError, "must be odd"),
        (lambda: P.strided(0), ValueError, "stride must be at least 1"),
        (lambda: P.global_tokens([-1]), ValueError, "tokens must be at least 0"),
        (lambda: P.global_tokens(torch.tensor([True])), TypeError, "tokens must be an integer"),
        (lambda: P.documents(5), TypeError, "lengths must be a sequence"),
        (lambda: P.from_function(3), TypeError, "callable"),
        (lambda: P.fixed(4, 5), ValueError, "summary must be at most 4"),
        (lambda: P.longformer(3), ValueError, "must be even"),
        (lambda: P.bigbird(64, window_blocks=2), ValueError, "must be odd"),
        (lambda: P.random_blocks(2**40, 1, 1), ValueError, "limit"),
        (lambda: P.neighborhood_2d(3, 9, 5), ValueError, "fit in 3 x 9"),
        (lambda: mask_of(P.from_function(lambda i, j: i / 2), 4), TypeError, "return booleans"),
        (
            lambda: mask_of(P.from_function(lambda i, j: torch.ones(7) > 0), 4, 2),
            ValueError,
            "broadcasts",
        ),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build()


@pytest.mark.parametrize("block", [(1, 1024), (1, 8), 4])
def test_several_offsets_equal_separate_lowerings(block):
    patterns = [pattern for pattern, _ in DEFINITIONS]
    patterns += [P.random_blocks(90, 4, 5), P.bigbird(90, 2), P.neighborhood_3d(3, 5, 6, 3)]
    specs = [pattern._spec for pattern in patterns]
    offsets = [lowering.Offset(*pair) for pair in [(70, 0), (3, 9), (-2, -7), (5, 0), (70, 0)]]
    shape, block = (6, 75), checks.block(block)
    together = lowering.lower(specs, Geometry(shape, block, 5 * len(specs), True), offsets)
    separate = [
        ps.Layout.from_pattern(patterns, shape, block, row_offset=row, col_offset=col)
        for row, col in offsets
    ]
    masks = torch.cat([layout.to_dense_mask() for layout in separate])
    assert ps.Layout(together) == ps.Layout.from_dense_mask(masks, block)
    assert together.samples == 5


@pytest.mark.parametrize("count", [0, 1, 7, 29, 30, 31])
def test_all_steps_at_once_draw_what_floyds_loop_draws(count):
    def mix(number):
        return int(random_choice.mix(np.array([number % 2**64], np.uint64))[0])

    rows, choices = np.arange(100, 160), np.arange(60) % 3 * 15
    drawn = random_choice.draw(rows, choices, count, seed=9)
    for row, among, found in zip(rows.tolist(), choices.tolist(), drawn.tolist()):
        taken = []
        for step, highest in enumerate(range(among - count, among)):
            if highest >= 0:
                tried = mix(mix(mix(9) + row) + step) % (highest + 1)
                taken.append(highest if tried in taken else tried)
        assert [number for number in found if number >= 0] == taken


def test_large_blocks_of_a_diagonal_pattern_share_their_tiles(monkeypatch):
    monkeypatch.setattr(quadtree, "_ELEMENTS_AT_ONCE", 50)
    rng = random.Random(0)
    for _ in range(20):
        pattern = P.band(30, 9) & ~P.strided(7)
        assert_lowers_exactly(
            pattern, lambda i, j: (i - j <= 30) & (j - i <= 9) & ((i - j) % 7 != 0), rng
        )
