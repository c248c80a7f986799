"""Memory and work follow the stored blocks, and sizes past the limits are refused before either."""

import tracemalloc

import pytest
import torch

from popsparse_py import BlockSparseTensor, Layout
from popsparse_py import patterns as P
from popsparse_py._index.lowering import rule

MILLION = 2**20


def with_peak_megabytes(build):
    tracemalloc.start()  # NumPy, in which layouts are built, reports its memory here
    try:
        return build(), tracemalloc.get_traced_memory()[1] / 1e6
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
    evaluated, tiles = [], rule.Rule.tiles

    def counted(self, boxes, block):
        evaluated.append(len(boxes.top))
        return tiles(self, boxes, block)

    monkeypatch.setattr(rule.Rule, "tiles", counted)
    layout = Layout.from_pattern(P.causal() & P.documents([4000] * 17), (65536, 65536), 64)
    assert 0 < sum(evaluated) < layout.num_blocks / 10


def test_indices_are_never_densified():
    rows, cols = torch.randint(100_000, (2, 100_000))
    layout, peak = with_peak_megabytes(lambda: Layout.from_indices(rows, cols, (100_000, 100_000)))
    assert layout.num_blocks == len((rows * 100_000 + cols).unique())
    assert peak < 20


def test_the_far_corner_of_the_largest_shape():
    side = 2**31 - 1
    layout = Layout.from_indices([side - 1], [side - 2], (side, side), 4096)
    assert [int(x) for x in layout.T.block_indices()] == [0, 2**19 - 1, 2**19 - 1]
    assert layout.density == 1 / side**2


@pytest.mark.parametrize(
    "build",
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
        lambda: Layout.from_indices([0], [0], (2**40, 2**40)),
        lambda: BlockSparseTensor.from_coo(*[torch.arange(2000) * 4096] * 3, (2**24, 2**24), 4096),
    ],
)
def test_sizes_past_the_limits_are_refused_at_once(build):
    def refuse():
        with pytest.raises(ValueError, match="past the limit"):
            build()

    assert with_peak_megabytes(refuse)[1] < 100
