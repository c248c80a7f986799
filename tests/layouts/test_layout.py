import copy
import pickle
import random

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

import popsparse_py as ps
from popsparse_py import Layout
from popsparse_py import patterns as P
from popsparse_py._layout import builder, from_coo, from_mask

from support import dense, targets
from support.problems import Problem


@hypothesis.given(strategies.integers(0, 2**31))
def test_every_route_gives_the_same_layout(seed):
    problem = Problem(targets.load("cpu"), seed)
    groups, block = problem.choice([(), (1,), (3,)]), problem.choice(problem.target.blocks)
    mask = problem.mask((*groups, problem.size(), problem.size()), block)
    layout = Layout.from_dense_mask(mask, block)
    assert (layout.grouped, layout.groups) == (bool(groups), groups[0] if groups else 1)
    assert torch.equal(layout.to_dense_mask(), mask)
    assert layout.density == pytest.approx(mask.double().mean().item())
    assert dense.kept_slots(layout).flatten(1).any(1).all()
    stored = layout.to_block_mask()
    places = stored.reshape(layout.groups, *stored.shape[-2:]).nonzero()
    assert torch.equal(torch.stack(layout.block_indices(), 1), places)

    flipped = Layout.from_dense_mask(mask.mT, layout.block[::-1])
    assert flipped == layout.T
    twins = [layout.T.T, pickle.loads(pickle.dumps(layout)), Layout.from_tensor(layout.to_tensor())]
    if not groups:
        places = mask.nonzero().repeat(2, 1)
        twins.append(Layout.from_indices(*places[torch.randperm(len(places))].T, mask.shape, block))
    for twin in twins:
        assert twin == layout and hash(twin) == hash(layout)


def test_layouts_differ_by_shape_block_grouping_or_one_element():
    mask = torch.ones(8, 8).tril()
    other = mask.clone()
    other[5, 2] = 0
    padded = torch.nn.functional.pad(mask, (0, 1))
    variants = [(mask, 4), (mask, 2), (mask[None], 4), (other, 4), (padded, 4)]
    assert len({Layout.from_dense_mask(*variant) for variant in variants}) == len(variants)


def test_a_layout_is_immutable():
    mask = np.ones((4, 4), bool)
    layout = Layout.from_dense_mask(mask, 2)
    with pytest.raises(AttributeError, match="immutable"):
        layout.shape = (2, 2)
    mask[:] = False
    for result in (layout.to_tensor(), layout.to_block_mask(), *layout.block_indices()):
        result.zero_()
    assert copy.deepcopy(layout).to_dense_mask().all()


def test_repr_and_picture():
    layout = Layout.from_pattern(P.causal(), (12, 12), 4)
    assert (
        repr(layout) == "Layout(shape=(12, 12), block=(4, 4), num_blocks=6, tiles=1, density=0.542)"
    )
    assert layout.draw() == "░··\n█░·\n██░"
    assert Layout.from_pattern([P.full()], (10**5, 999), 50).draw(2) == "group 0\n█\n█"


@pytest.mark.parametrize("position", range(9 + 4 + 6 + 6 + 1))
@pytest.mark.parametrize("word", [-2, 0, 2**31 - 1])
def test_a_damaged_saved_layout_is_refused_or_valid(position, word):
    saved = Layout.from_pattern(P.causal(), (12, 12), 4).to_tensor()
    saved[position] = word
    try:
        layout = Layout.from_tensor(saved)
    except ValueError as error:
        assert any(cause in str(error) for cause in ("corrupt", "version", "limit"))
    else:
        assert layout == Layout.from_dense_mask(layout.to_dense_mask(), layout.block)


@pytest.mark.parametrize(
    "build, error, words",
    [
        (lambda: Layout(3), TypeError, "from_pattern"),
        (lambda: Layout.from_pattern(P.full(), (4, 4), 0), ValueError, "block must be at least 1"),
        (lambda: Layout.from_pattern(P.full(), (4, 4), 2.0), TypeError, "block must be an integer"),
        (lambda: Layout.from_pattern(P.full(), (4, -4), 2), ValueError, "shape must be at least 0"),
        (lambda: Layout.from_pattern(P.full(), (4, 4, 4), 2), ValueError, "shape must be a pair"),
        (lambda: Layout.from_pattern([], (4, 4), 2), ValueError, "at least one group"),
        (lambda: Layout.from_pattern("causal", (4, 4), 2), TypeError, "must be a Pattern"),
        (lambda: Layout.from_dense_mask(torch.ones(4), 2), ValueError, "2 or 3 dimensions"),
        (lambda: Layout.from_dense_mask([[0, -np.inf]], 1), ValueError, "only 0 .* and 1"),
        (lambda: Layout.from_dense_mask([["a"]], 1), TypeError, "booleans"),
        (lambda: Layout.from_indices([4], [0], (4, 4)), ValueError, r"rows must lie in \[0, 4\)"),
        (lambda: Layout.from_indices([0], [-1], (4, 4)), ValueError, "cols must lie in"),
        (lambda: Layout.from_indices([0.0], [0], (4, 4)), TypeError, "rows must hold integers"),
        (lambda: Layout.from_indices([0, 1], [0], (4, 4)), ValueError, "one length"),
        (lambda: Layout.from_tensor(torch.zeros(20)), ValueError, "int32"),
    ],
)
def test_bad_arguments(build, error, words):
    with pytest.raises(error, match=words):
        build()


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_empty_shapes(shape):
    layout = Layout.from_pattern(P.full(), shape, 4)
    assert layout == Layout.from_indices([], [], shape, 4) == layout.T.T
    assert (layout.num_blocks, layout.density, layout.to_dense_mask().shape) == (0, 0, shape)
    assert ps.BlockSparseTensor(torch.zeros(0, 4, 4), layout).to_dense().shape == shape


@hypothesis.given(strategies.integers(0, 2**31))
def test_a_broadcast_mask_equals_its_copy(seed):
    rng = random.Random(seed)
    shape = rng.randint(1, 3), rng.randint(0, 20), rng.randint(0, 20)
    block, dtype = rng.choice([1, 4, 32, (3, 5)]), rng.choice([torch.bool, torch.bfloat16])
    distinct = torch.rand([rng.choice([1, size]) for size in shape]) < rng.choice([0.3, 0.95])
    mask = distinct.to(dtype).expand(shape)
    layout = Layout.from_dense_mask(mask, block)
    assert layout == Layout.from_dense_mask(mask.contiguous(), block)
    assert Layout.from_block_mask(mask, 2) == Layout.from_block_mask(mask.contiguous(), 2)


@pytest.mark.parametrize("block", [1, 2, 8, (3, 5)])
def test_work_in_small_pieces_gives_the_same_result(block, monkeypatch):
    rows, cols = torch.randint(41, (2, 1500))
    matrix = torch.zeros(41, 41).index_put_((rows, cols), torch.arange(1.0, 1501), accumulate=True)
    expected = Layout.from_dense_mask(matrix > 0, block)
    for module, name in [
        (from_coo, "_ENTRIES_AT_ONCE"),
        (from_coo, "_TILES_AT_ONCE"),
        (from_mask, "_ELEMENTS_AT_ONCE"),
        (builder, "_IDS_AT_ONCE"),
        (builder, "_SLOTS_AT_ONCE"),
    ]:
        monkeypatch.setattr(module, name, 9)
    tensor = ps.BlockSparseTensor.from_coo(rows, cols, torch.arange(1.0, 1501), (41, 41), block)
    assert torch.equal(tensor.to_dense(), matrix)
    assert tensor.layout == expected == Layout.from_dense_mask(matrix > 0, block)
    assert Layout.from_indices(rows.to(torch.int8), cols.byte(), (41, 41), block) == expected
    other = Layout.from_dense_mask(matrix > 0, (7, 4))
    assert Layout(builder.reblocked(other._index, expected.block)) == expected


@pytest.mark.parametrize(
    "shape, cols, tile_ids, tiles, words",
    [
        ((2, 4), [1, 1], [0, 0], [1], "repeated or out of order"),
        ((2, 4), [0, 1], [1, 0], [1, 2], "unused or out of order"),
        ((2, 4), [0, 1], [0, 0], [1, 2], "unused or out of order"),
        ((2, 4), [0, 1], [0, 1], [1, 1], "empty, full or repeated"),
        ((2, 4), [0, 1], [0, 1], [1, 0], "empty, full or repeated"),
        ((2, 4), [0, 1], [0, 1], [1, 15], "empty, full or repeated"),
        ((2, 4), [0, 1], [0, 1], [1, 17], "outside the shape"),
        ((2, 3), [0, 1], [0, 1], [1, 2], "outside the shape"),
        ((2, 3), [0, 1], [0, -1], [1], "outside the shape"),
        ((1, 4), [0, 1], [0, 1], [4, 1], "outside the shape"),
        ((1, 4), [0, 1], [-1, 0], [1], "outside the shape"),
    ],
)
def test_a_saved_layout_must_be_canonical(shape, cols, tile_ids, tiles, words):
    saved = [1, *shape, 2, 2, 1, 0, 2, len(tiles), 0, 2, *cols, *tile_ids, *tiles]
    with pytest.raises(ValueError, match=f"corrupt: .*{words}"):
        Layout.from_tensor(torch.tensor(saved, dtype=torch.int32))


def test_a_layout_shares_no_memory_with_its_saved_form():
    saved = Layout.from_pattern(P.causal(), (9, 9), 4).to_tensor()
    layout = Layout.from_tensor(saved)
    saved.zero_()
    assert torch.equal(layout.to_dense_mask(), torch.ones(9, 9).tril() > 0)


def test_the_last_row_of_every_saved_group_is_checked():
    saved = Layout.from_dense_mask(torch.ones(3, 3, 2), 2).to_tensor()
    assert saved[-2:].tolist() == [0, 0b0011]  # the last block's tile id, and that tile
    saved[-2] = -1
    with pytest.raises(ValueError, match="outside the shape"):
        Layout.from_tensor(saved)


@pytest.mark.parametrize("triangle", [ps.SubBlockMask.NONE, ps.SubBlockMask.ZERO_UPPER_TRIANGLE])
@pytest.mark.parametrize("shape", [(9, 7), (12, 9), (10, 9)])
def test_a_block_mask_with_a_ragged_shape(triangle, shape):
    sparsity = torch.tensor([[[1, 1, 0], [0, 1, 1], [1, 0, 1]]] * 2)
    whole = ps.Layout.from_block_mask(sparsity, (4, 3), triangle).to_dense_mask()
    expected = ps.Layout.from_dense_mask(whole[:, : shape[0], : shape[1]], (4, 3))
    assert ps.Layout.from_block_mask(sparsity, (4, 3), triangle, shape=shape) == expected


@pytest.mark.parametrize("shape", [(8, 9), (13, 9), (12, 6)])
def test_a_shape_of_another_grid_is_refused(shape):
    with pytest.raises(ValueError, match=r"but sparsity has \(3, 3\)"):
        ps.Layout.from_block_mask(torch.ones(3, 3), (4, 3), shape=shape)


@pytest.mark.parametrize("block", [1, 4, (3, 16)])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_layout_and_a_pattern(block, share):
    kept = torch.rand(2, 37, 45) < share
    layout = ps.Layout.from_dense_mask(kept, block)
    for pattern in [
        P.causal(),
        P.full(),
        ~P.full(),
        P.strided(3) | P.random_blocks(40, 4, 2),
        P.from_function(lambda i, j: i * j % 5 == 1),
    ]:
        both = kept & ps.Layout.from_pattern(pattern, (37, 45), 8).to_dense_mask()
        assert layout & pattern == pattern & layout == ps.Layout.from_dense_mask(both, block)
    with pytest.raises(TypeError):
        layout & kept.numpy().tolist()
