import pytest
import torch
from torch import nn
from torch.ao import pruning as stock

import popsparse_py as ps
from popsparse_py.pruning import BlockMagnitudeSparsifier, NearlyDiagonalSparsifier


def prepared(sparsifier, shape=(32, 32), **overrides):
    model = nn.Sequential(nn.Linear(*shape[::-1]), nn.Linear(shape[0], 32))
    config = [{"tensor_fqn": "0.weight", **overrides}, {"tensor_fqn": "1.weight"}]
    sparsifier.prepare(model, config)
    return model


def mask(layer):
    return layer.parametrizations.weight[0].mask


@pytest.mark.parametrize("shape", [(5, 5), (9, 4), (4, 9)])
@pytest.mark.parametrize("nearliness", [-2, 0, 1, 3, 7])
def test_nearly_diagonal_masks_equal_pytorchs(shape, nearliness):
    masks = []
    for sparsifier in NearlyDiagonalSparsifier(), stock.NearlyDiagonalSparsifier():
        model = prepared(sparsifier, shape, nearliness=nearliness)
        sparsifier.step()
        assert sparsifier.state["0.weight"]["mask"] is mask(model[0])
        assert [group["nearliness"] for group in sparsifier.groups] == [nearliness, 1]
        masks.append([mask(layer) for layer in model])
    torch.testing.assert_close(*masks, rtol=0, atol=0)


@pytest.mark.parametrize("nearliness, words", [(2, "odd"), (9, "below 8")])
def test_nearly_diagonal_refuses_in_step_and_keeps_the_mask(nearliness, words):
    sparsifier = NearlyDiagonalSparsifier(nearliness)
    model = prepared(sparsifier, (4, 9))
    with pytest.raises(ValueError, match=words):
        sparsifier.step()
    assert mask(model[0]).all()


def test_block_magnitude_keeps_what_from_dense_keeps():
    sparsifier = BlockMagnitudeSparsifier(8, 0.25)
    model = prepared(sparsifier, (30, 21), block=(1, 4), density=0.5)
    expected = [
        ps.nn.BlockSparseLinear.from_dense(layer, block, density).layout.to_dense_mask()
        for layer, block, density in zip(model, [(1, 4), 8], [0.5, 0.25])
    ]
    sparsifier.step()
    for layer, kept in zip(model, expected):
        assert torch.equal(mask(layer), kept.float())


def test_torchs_schedulers_drive_block_magnitude():
    sparsifier, model = BlockMagnitudeSparsifier(8, 1.0), nn.Sequential(nn.Linear(32, 32))
    sparsifier.prepare(model, [{"tensor_fqn": "0.weight", "sparsity_level": 0.75}])
    scheduler = stock.LambdaSL(sparsifier, lambda step: step / 3)
    for density in 1, 0.75, 0.5, 0.25:
        sparsifier.step()
        assert mask(model[0]).mean() == density
        scheduler.step()


@pytest.mark.parametrize("squash", [True, False])
@pytest.mark.parametrize(
    "kind, arguments", [(NearlyDiagonalSparsifier, [5]), (BlockMagnitudeSparsifier, [4, 0.3])]
)
def test_the_result_converts_with_sparsify(kind, arguments, squash):
    sparsifier, x = kind(*arguments), torch.randn(3, 32)
    model = prepared(sparsifier)
    sparsifier.step()
    expected, masks = model(x), [mask(layer).bool() for layer in model]
    if squash:
        sparsifier.squash_mask()
    assert ps.sparsify(model, 4, exact=True).converted == ["0", "1"]
    torch.testing.assert_close(model(x), expected)
    for layer, kept in zip(model, masks):
        assert torch.equal(layer.layout.to_dense_mask(), kept) and layer.weight.requires_grad


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="density"):
        BlockMagnitudeSparsifier(8, 1.5)
    with pytest.raises(ValueError, match="block"):
        BlockMagnitudeSparsifier(0, 0.5)
    sparsifier = BlockMagnitudeSparsifier(2, 0.5)
    sparsifier.prepare(nn.Sequential(nn.Conv2d(4, 4, 3)), [{"tensor_fqn": "0.weight"}])
    with pytest.raises(ValueError, match=r"weight of .*Conv2d must be a matrix"):
        sparsifier.step()
