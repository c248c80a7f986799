"""What the ops need of a tile at the sizes of real models, in the stand-in's model of memory."""

import functools

import pytest
import torch
from ipu import footprints
from ipu.footprints import KB, MIB, TILES
from ipu.standin import session

import popsparse_py as ps

pytestmark = pytest.mark.usefixtures("standin")
attention = functools.lru_cache(maxsize=None)(footprints.attention)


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
    assert footprints.linear().temporaries < 200
    assert footprints.linear(16 * MIB).temporaries <= 2 * share_of_a_tile(16 * MIB)


def test_the_default_bound_is_a_quarter_of_the_target(standin, monkeypatch):
    monkeypatch.setenv("POPTORCH_SMALL_IPU_MODEL", "1")
    layout, x = ps.Layout.from_dense_mask(torch.ones(256, 256).bool(), 16), torch.ones(256, 256)
    with session.building_only():
        standin.run(lambda x: ps.masked_matmul(x, x, layout).values, [x])
    (op,) = session.footprints()
    assert 624 / 8 < op.temporaries / KB <= 624 / 4
