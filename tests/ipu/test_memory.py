"""What the ops need of a tile at the sizes of real models, in the stand-in's model of the tiles."""

import functools

import pytest
import torch
from ipu import footprints
from ipu.footprints import KB, MIB, TILES
from ipu.standin import session

import popsparse_py as ps
from popsparse_py import patterns as P

pytestmark = pytest.mark.usefixtures("standin")
attention = functools.lru_cache(maxsize=None)(footprints.attention)
linear = functools.lru_cache(maxsize=None)(footprints.linear)


def share_of_a_tile(bound):
    return bound / TILES / KB


def test_attention_keeps_only_two_numbers_for_each_row():
    assert attention(1, 4096, None).kept == 8 * 4096 * 2 * 4 / TILES / KB < 1


@pytest.mark.parametrize("bound", [64 * MIB, 16 * MIB])
def test_a_bound_holds_on_every_tile(bound):
    assert attention(3, 4096, bound).temporaries <= 2 * share_of_a_tile(bound)
    assert attention(3, 4096, None).temporaries > 2 * share_of_a_tile(bound)


def test_a_bound_holds_for_the_composed_ops_too():
    composed = footprints.attention(3, 4096, 16 * MIB, bias=torch.zeros(4096))
    assert len(session.footprints()) == 8
    assert composed.temporaries <= 2 * share_of_a_tile(16 * MIB)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("bound", [64 * MIB, 16 * MIB])
def test_from_4096_to_16384_tokens_the_steps_grow_by_at_most_half(batch, bound):
    short, long = (attention(batch, length, bound) for length in (4096, 16384))
    assert long.steps <= 1.5 * short.steps
    assert long.temporaries <= 2 * share_of_a_tile(bound)


def test_a_linear_layer_fits_by_default():
    assert linear(None).temporaries < 200
    assert linear(16 * MIB).temporaries <= 2 * share_of_a_tile(16 * MIB)


@pytest.mark.parametrize("bound", [None, 16 * MIB])
def test_each_op_of_a_linear_layer_exchanges_few_pieces(bound):
    assert 1424 < linear(bound).forward_pieces < 4000  # 1424 regroup a tile's share of the input
    assert linear(bound).pieces < 3 * 4000


@pytest.mark.parametrize("bound", [64 * MIB, 16 * MIB])
def test_long_attention_exchanges_few_pieces(bound):
    assert attention(3, 16384, bound).pieces < 4000


@pytest.mark.parametrize("shape", [(3072, 768), (768, 3072)])
@pytest.mark.parametrize("rows, block, most", [(256, 16, 3), (256, 32, 3), (2048, 16, 4)])
def test_a_feed_forward_layer_trains_with_few_products(shape, rows, block, most):
    layout = footprints.random_layout(shape, 0.15, block)
    assert 3 <= footprints.linear(None, rows, layout).products <= most


def test_four_layers_of_bert_fit():
    assert sum(footprints.encoder_stage().values()) < footprints.TILE_KB


def test_top_k_keeps_little_for_backward():
    assert footprints.top_k().kept < 2


@pytest.mark.parametrize(
    "pattern, pads", [(P.causal(), True), (P.sliding_window(99) | P.global_tokens(4), False)]
)
def test_the_constants_of_top_k_are_linear_in_the_length(pattern, pads):
    def constants(length):
        masks = {"key_mask": torch.ones(1, length).bool()} if pads else {}
        return footprints.top_k(length, pattern, **masks).constants

    assert constants(640) <= 2 * constants(320)


def test_the_default_bound_is_a_quarter_of_the_target(standin, monkeypatch):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    layout, x = ps.Layout.from_dense_mask(torch.ones(256, 256).bool(), 16), torch.ones(256, 256)
    with session.building_only():
        standin.run(lambda x: ps.masked_matmul(x, x, layout).values, [x])
    (op,) = session.footprints()
    assert 624 / 8 < op.temporaries / KB <= 624 / 4
