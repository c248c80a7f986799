"""Whatever chooses blocks leaves one in every block row, if the budget allows."""

import copy

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py.pruning import BlockMagnitudeSparsifier, GradualPruner, RigL, distill, prune

X = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))


def lopsided():
    """Every block of the first two block rows outranks all the others. The last row is short."""
    model = nn.Sequential(nn.Conv1d(32, 30, 1), nn.Flatten(), nn.Linear(30, 30))
    for layer in model[::2]:
        layer.weight.data[8:] /= 100
    return model


def at_once(model):
    ps.sparsify(model, 4, 0.125, convolutions=True)


def layer_by_layer(model):
    model[0] = ps.nn.BlockSparseConv1x1.from_dense(model[0], 4, 0.125)
    model[2] = ps.nn.BlockSparseLinear.from_dense(model[2], 4, 0.125)


def live(model):
    ps.sparsify(model, 4, 1.0, convolutions=True)
    prune(model, None, 0.125)


def distilled(model):
    options = {"include": "*", "convolutions": True, "progress": False}
    distill(model, [X[..., None]], 0.125, block=4, steps=4, **options)


def scheduled(kind, initial, share, **options):
    def run(model):
        ps.sparsify(model, 4, initial, convolutions=True)
        schedule = kind(model, None, share, end=3, every=1, **options)
        for _ in range(3):
            model(X[..., None]).square().sum().backward()
            schedule.step()

    return run


@pytest.mark.parametrize(
    "method",
    [
        at_once,
        layer_by_layer,
        live,
        distilled,
        scheduled(GradualPruner, 1.0, 0.125),
        scheduled(GradualPruner, 1.0, 0.125, budget="model"),
        scheduled(GradualPruner, 1.0, 0.125, score="gradient"),
        scheduled(GradualPruner, 1.0, 0.125, score="gradient", budget="model"),
        scheduled(RigL, 0.125, 1.0),
    ],
)
def test_a_budget_of_one_block_for_each_row_is_spent_so(method):
    model = lopsided()
    method(model)
    for layer in model[::2]:
        assert layer.layout.to_block_mask().sum(1).tolist() == [1] * 8


def test_the_sparsifier_masks_no_row_whole():
    model, sparsifier = lopsided(), BlockMagnitudeSparsifier(4, 0.125)
    sparsifier.prepare(model, [{"tensor_fqn": "2.weight"}])
    sparsifier.step()
    assert model[2].weight.any(1).all()


def test_a_row_of_zeros_displaces_no_weight():
    model = nn.Sequential(nn.Linear(32, 32))
    model[0].weight.data[8:] = 0
    sparse = copy.deepcopy(model)
    ps.sparsify(sparse, 4, 0.25)
    torch.testing.assert_close(sparse(X), model(X))


def test_a_layer_initialized_to_zero_can_still_learn_every_output():
    model = nn.Sequential(nn.Linear(32, 32))
    nn.init.zeros_(model[0].weight)
    ps.sparsify(model, 4, 0.25)
    assert model[0].layout.to_block_mask().any(1).all()


def test_rigl_does_not_empty_a_row_that_has_nothing_to_grow():
    mask = torch.tensor([[1, 1], [1, 0], [1, 0], [1, 0]]).bool()
    layer = ps.nn.BlockSparseLinear(8, 16, ps.Layout.from_block_mask(mask, 4))
    layer.weight.data[:2] /= 100
    rigl = RigL(layer, None, 0.6, end=100, every=1)
    layer(X[:, :8]).sum().backward()
    assert rigl.step()
    assert layer.layout.num_blocks == 5 and layer.layout.to_block_mask().any(1).all()
