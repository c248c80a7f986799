"""Memory and work follow the stored blocks, and sizes past the limits are refused before either."""

import tracemalloc

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

import popsparse_py as ps
from popsparse_py import BlockSparseTensor, Layout, interop
from popsparse_py import patterns as P
from popsparse_py._layout import bitmask, builder, from_coo, limits
from popsparse_py._layout.lowering import build, predicates, random_choice

MILLION = 2**20


def with_peak_megabytes(make):
    tracemalloc.start()  # NumPy, in which layouts are built, reports its memory here
    try:
        return make(), tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "pattern, blocks",
    [
        (P.sliding_window(256), 5 * 16384 - 10),
        (P.causal() & (P.sliding_window(256) | P.global_tokens(4)), 6 * 16384 - 15),
        (~(P.band(-1, 0) & ~P.block_diagonal(64)) & P.causal(), 16384),
        (P.random_blocks(MILLION, 64, 3), 3 * 16384),
    ],
)
def test_a_million_tokens(pattern, blocks):
    layout, peak = with_peak_megabytes(lambda: Layout.from_pattern(pattern, (MILLION, MILLION), 64))
    assert layout.num_blocks == blocks
    assert peak < 100


def test_a_document_mask_looks_only_at_the_documents_edges(monkeypatch):
    evaluated, tiles = [], predicates.Predicate.tiles

    def counted(self, boxes, block):
        evaluated.append(len(boxes.top))
        return tiles(self, boxes, block)

    monkeypatch.setattr(predicates.Predicate, "tiles", counted)
    layout = Layout.from_pattern(P.causal() & P.documents([4000] * 17), (65536, 65536), 64)
    assert 0 < sum(evaluated) < layout.num_blocks / 10


def test_indices_are_never_densified():
    rows, cols = torch.randint(100_000, (2, 100_000))
    layout, peak = with_peak_megabytes(lambda: Layout.from_indices(rows, cols, (100_000, 100_000)))
    assert layout.num_blocks == len((rows * 100_000 + cols).unique())
    assert peak < 20


def test_scattered_entries_cost_no_tile_each(monkeypatch):
    monkeypatch.setattr(from_coo, "_ENTRIES_AT_ONCE", 2**12)
    rows, cols = np.random.RandomState(0).randint(MILLION, size=(2, 100_000))
    layout, peak = with_peak_megabytes(lambda: Layout.from_indices(rows, cols, (MILLION,) * 2, 32))
    assert layout.density == 100_000 / MILLION**2
    saved = layout.to_tensor()
    others = [lambda: layout.T, layout.to_tensor, lambda: Layout.from_tensor(saved)]
    assert max(peak, *(with_peak_megabytes(make)[1] for make in others)) < 5 * saved.numel() * 4e-6


def test_only_distinct_tiles_count_towards_their_limit():
    places = np.arange(2000) * 4096
    layout = Layout.from_indices(places, places, (2**24, 2**24), 4096)
    assert "num_blocks=2000, tiles=1," in repr(layout)


def test_a_broadcast_mask_is_read_once():
    padding = torch.arange(MILLION) < 100
    mask = padding.float().expand(MILLION, MILLION)
    layout, peak = with_peak_megabytes(lambda: Layout.from_dense_mask(mask, 64))
    assert (layout.num_blocks, layout.density) == (2 * 16384, 100 / MILLION) and peak < 20


def test_a_new_block_size_lists_few_elements_at_a_time(monkeypatch):
    monkeypatch.setattr(builder, "_SLOTS_AT_ONCE", 2**14)
    layout = Layout.from_pattern(P.causal(), (1024, 1024), 8)
    index, peak = with_peak_megabytes(lambda: builder.reblocked(layout._index, (16, 16)))
    assert Layout(index) == Layout.from_pattern(P.causal(), (1024, 1024), 16) and peak < 4


@pytest.mark.parametrize(
    "pattern, offset, checksum",  # those of the first release, which drew every row
    [
        (P.random_blocks(8192, 1, 4096), 0, 10836574017),
        (P.bigbird(8192, 1, 3, 2, 1000, seed=3), 5000, 3446417248),
    ],
)
def test_only_the_rows_asked_for_are_drawn(pattern, offset, checksum, monkeypatch):
    drawn, draw = [], random_choice.draw
    monkeypatch.setattr(random_choice, "draw", lambda *x: drawn.extend(x[0]) or draw(*x))
    mask = Layout.from_pattern(pattern, (64, 64), 8, row_offset=offset).to_dense_mask()
    assert drawn == list(range(offset, offset + 64))
    assert int(mask.flatten().nonzero().square().sum()) == checksum


def test_a_diagonal_pattern_makes_each_large_tile_once(monkeypatch):
    packed, pack = [], bitmask.pack
    monkeypatch.setattr(bitmask, "pack", lambda kept: packed.append(len(kept)) or pack(kept))
    layout = Layout.from_pattern(P.sliding_window(10), (2**17, 2**17), 2048)
    assert layout.num_blocks == 127 and sum(packed) < 10


def test_the_far_corner_of_the_largest_shape():
    side = 2**31 - 1
    layout = Layout.from_indices([side - 1], [side - 2], (side, side), 4096)
    assert [int(x) for x in layout.T.block_indices()] == [0, 2**19 - 1, 2**19 - 1]
    assert layout.density == 1 / side**2


def expanded(*shape):
    return torch.ones((), dtype=torch.bfloat16).expand(shape)


def square(pattern, side, block):
    return Layout.from_pattern(pattern, (side, side), block)


SCATTERED = P.global_tokens(np.arange(2000) * 4097) & P.band(0, 0)  # none on a block's edge


def whole_blocks(count):
    places, values = torch.arange(count), expanded(count, 4096, 4096)
    return torch.sparse_bsr_tensor(torch.arange(count + 1), places, values, (count * 4096,) * 2)


@pytest.mark.filterwarnings("ignore:Sparse .*:UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Layout.from_pattern(P.full(), (2**31, 1), 64),
        lambda: Layout.from_pattern(P.full(), (2**30, 2**30), 1),
        lambda: Layout.from_pattern(P.full(), (8, 8), 2**13),
        lambda: Layout.from_pattern(P.causal(), (2**26, 2**26), 64),
        lambda: Layout.from_pattern(P.strided(2), (2**24, 2**24), 64),
        lambda: Layout.from_pattern(P.sliding_window(2**14), (2**24, 2**24), 16),
        lambda: Layout.from_pattern(P.sliding_window(64), (2**26, 2**26), 1),
        lambda: Layout.from_pattern([P.causal()] * 64, (2**18, 2**18), 64),
        lambda: Layout.from_pattern(P.from_function(torch.eq), (2**24, 2**24), 64),
        lambda: square(P.random_blocks(MILLION, 1, 1), MILLION, 4096),
        lambda: square(P.random_blocks(MILLION, 1, 256), MILLION, 64),
        lambda: square(P.causal() & P.bigbird(2**24, 3), 2**24, (4096, 1000)),
        lambda: square(~P.random_blocks(2**27, 1, 2) | P.strided(2), 2**27, 4096),
        lambda: square([P.random_blocks(2**16, 1, 1, seed) for seed in range(8)], 2**16, 4096),
        lambda: square([P.random_blocks(2**22, 1, 64)] * 2, 2**22, 1),
        lambda: square(P.random_blocks(2**24, 1, 8) | P.random_blocks(2**24, 1, 9, 1), 2**24, 1),
        lambda: square(P.causal() | P.random_blocks(2**26, 1, 4), 2**26, 64),
        lambda: square([P.causal()] * 2**14, 2**14, 64),
        lambda: square(SCATTERED, 2**23, 4096),
        lambda: square(P.band(4096, 4096), 2**23, 4096) & SCATTERED,
        lambda: ps.SparseCS(expanded(2**31, 1)[:, :0]),
        lambda: ps.csr.coo_to_csr(1, 1, *torch.zeros(2, 1, dtype=torch.int32).expand(2, 2**31)),
        lambda: ps.SparseCS.wrap(
            (1, 1), expanded(1, 2**34), None, None, torch.zeros(1).int().expand(2**34), None
        ),
        lambda: Layout.from_indices([0], [0], (2**40, 2**40)),
        lambda: BlockSparseTensor.from_coo(*[torch.arange(2000) * 4096] * 3, (2**24, 2**24), 4096),
        lambda: Layout.from_pattern(P.sliding_window(10), (2**24, 2**24), (4096, 4095)),
        lambda: Layout.from_pattern(P.documents([4099] * 4000), (2**23, 2**23), 4096),
        lambda: Layout.from_indices(*[np.arange(2000) * 4097] * 2, (2**24, 2**24), 4096),
        lambda: Layout.from_indices(*[np.broadcast_to(0, 2**40)] * 2, (4, 4)),
        lambda: Layout.from_dense_mask(np.broadcast_to(True, (2**14 + 1, 2**14)), 1),
        lambda: Layout.from_dense_mask(np.broadcast_to(1.0, (2**31, 2)), 64),
        lambda: Layout.from_dense_mask(expanded(2**10, 2**20, 2**20), 64),
        lambda: Layout.from_dense_mask(torch.eye(64, 64).expand(2**23, 64, 64), 1),
        lambda: Layout.from_dense_mask(
            torch.eye(4096, dtype=bool).flatten().expand(4096, -1), 4096
        ),
        lambda: Layout.from_dense_mask(sliding_window_view(np.ones(2**16, np.int8), 2**15), 1),
        lambda: Layout.from_block_mask(expanded(2**20, 2**20), 2),
        lambda: ps.create_mask_tensor(expanded(2**20, 2**20), 2, ps.SubBlockMask(1)),
        lambda: ps.SparseCS(expanded(2**20, 2**20)),
        lambda: Layout.from_tensor(torch.tensor([1, 2**20, 2**20, 1, 1, 1, 0, 2**29, 0]).int()),
        lambda: Layout.from_tensor(torch.tensor([1, 2**20, 2**20, 64, 64, 1, 0, 1, 2**23]).int()),
        lambda: interop.from_torch(whole_blocks(17), 1),
        lambda: interop.from_torch(whole_blocks(513)),
    ],
)
def test_sizes_past_the_limits_are_refused_at_once(make):
    def refuse():
        with pytest.raises(ValueError, match="past the limit"):
            make()

    assert with_peak_megabytes(refuse)[1] < 100


@pytest.mark.parametrize("limit, most", [("MAX_BLOCKS", 40), ("MAX_TILE_BYTES", 40 * 512)])
def test_a_limit_itself_is_allowed_and_no_more(limit, most, monkeypatch):
    places = np.arange(40) * 65  # each in a block of its own, at another place in it
    mask = np.zeros((2600, 2600), bool)
    mask[places, places] = True
    pattern = P.global_tokens(places) & P.band(0, 0)
    saved = Layout.from_dense_mask(mask, 64).to_tensor()
    routes = [
        lambda: Layout.from_dense_mask(mask, 64),
        lambda: Layout.from_indices(places, places, mask.shape, 64),
        lambda: Layout.from_indices(places[::-1], places[::-1], mask.shape, 64),
        lambda: Layout.from_pattern(pattern, mask.shape, 64),
        lambda: Layout.from_tensor(saved),
    ]
    monkeypatch.setattr(build, "_SUSPICIOUS_POOL_BYTES", 0)
    monkeypatch.setattr(limits, limit, most)
    assert all(torch.equal(route().to_tensor(), saved) for route in routes)
    monkeypatch.setattr(limits, limit, most - 1)
    for route in routes:
        with pytest.raises(ValueError, match="past the limit"):
            route()


@pytest.mark.parametrize(
    "pattern",
    [
        P.random_blocks(1024, 1, 1),
        P.random_blocks(1024, 5, 9) & P.causal(),
        ~P.bigbird(900, 1, random_blocks=1),
        P.random_blocks(1024, 1, 2) & P.strided(3),
        P.random_blocks(1024, 1, 2) & P.sliding_window(5),
        P.random_blocks(1024, 1, 1) | P.random_blocks(1024, 1024, 1),
        [P.random_blocks(1024, 1, 1)] * 3,
        P.neighborhood_2d(31, 31, 3),
        P.documents([300] * 3),
    ],
)
@pytest.mark.parametrize("block", [(32, 32), (250, 300)])
def test_no_estimate_refuses_tiles_that_just_fit(pattern, block, monkeypatch):
    layout = square(pattern, 1024, block)
    monkeypatch.setattr(build, "_LARGE_TILE_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_TILE_BYTES", layout._index.tiles.nbytes)
    assert square(pattern, 1024, block) == layout


@pytest.mark.parametrize("tokens", [[], [40], [1000, 2000], range(0, 2048, 500)])
def test_a_few_long_rows_do_not_inflate_the_estimate_of_a_random_pattern(tokens, monkeypatch):
    pattern = P.random_blocks(2048, 1, 2) | P.global_tokens(tokens)
    layout = square(pattern, 2048, 1)
    monkeypatch.setattr(limits, "MAX_BLOCKS", layout.num_blocks * 11 // 10)
    assert square(pattern, 2048, 1) == layout


def test_a_tile_counts_once_however_it_is_described(monkeypatch):
    always = P.from_function(lambda i, j: i >= 0)
    patterns = [P.block_diagonal(32) & (always | ~P.documents([16 * n])) for n in range(5)]
    monkeypatch.setattr(build, "_LARGE_TILE_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_TILE_BYTES", 512 * 512 // 8)
    assert "num_blocks=5, tiles=1," in repr(square(patterns, 512, 512))


def test_too_many_coordinates_in_order_are_refused_before_they_are_copied(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BLOCKS", 2**16)
    monkeypatch.setattr(from_coo, "_ENTRIES_AT_ONCE", 2**12)
    rows, cols = np.broadcast_to(0, MILLION), np.arange(MILLION)

    def refuse():
        with pytest.raises(ValueError, match="past the limit"):
            Layout.from_indices(rows, cols, (1, MILLION))

    assert with_peak_megabytes(refuse)[1] < 1


def test_hashing_tiles_refuses_no_layout_that_fits(monkeypatch):
    # Five blocks: empty, full, two with one column each, and a ragged one like the third.
    columns = torch.tensor([*range(64, 128), 128 + 1, 192 + 2, 256 + 1])
    pattern = P.from_function(lambda i, j: torch.isin(j, columns))
    monkeypatch.setattr(build, "_SUSPICIOUS_POOL_BYTES", 0)
    monkeypatch.setattr(limits, "MAX_TILE_BYTES", 2 * 512)
    assert "num_blocks=4, tiles=2," in repr(Layout.from_pattern(pattern, (64, 258), 64))
