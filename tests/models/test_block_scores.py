"""`GradualPruner`'s `score` and `budget`."""

import copy
import gc
import io
import pickle
import sys

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py.pruning import GradualPruner

from support import dense


def sparse_mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8)).double()
    ps.sparsify(model, 4, 1.0)
    return model


def backward(model, seed):
    x = torch.randn(6, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    (model(x) - x[:, :8]).square().mean().backward()


def train(model, optimizer, pruner, seeds):
    for seed in seeds:
        backward(model, seed)
        optimizer.step()
        pruner.step()


def prepared(model=None, density=0.25, **options):
    model = model or sparse_mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    options = {"end": 8, "every": 2, "score": "gradient", "budget": "model", **options}
    return model, optimizer, GradualPruner(model, optimizer, density, **options)


def block_sums(layer, values):
    matrix = dense.to_matrices(values[None], layer.layout)[0]
    return matrix.unflatten(1, (-1, 4)).unflatten(0, (-1, 4)).sum((1, 3))


def masks(model):
    return torch.cat([model[n].layout.to_block_mask().flatten() for n in (0, 2)])


def best(scores, count):
    """`scores` are those of either layer, or of both."""
    widths = {24: [4] * 6, 12: [6] * 2, 36: [4] * 6 + [6] * 2}[len(scores)]
    return dense.strongest(scores.split(widths), count)


@pytest.mark.parametrize("budget", ["layer", "model"])
@pytest.mark.parametrize("clears_early", [False, True])
def test_gradient_keeps_the_blocks_of_greatest_running_mean(budget, clears_early):
    model, optimizer, pruner = prepared(density=0.5, start=4, end=5, budget=budget)
    if clears_early and torch.__version__ < "2.1" and "torch._dynamo" in sys.modules:
        pytest.skip("the compiler of torch 2.0 turns off the hooks of all optimizers")
    means = 0
    for seed in range(5):
        backward(model, seed)
        optimizer.step()
        now = [block_sums(x, (x.weight * x.weight.grad).detach() ** 2) for x in model[::2]]
        means = 0.98 * means + torch.cat([x.flatten() for x in now])
        if clears_early:
            optimizer.zero_grad()
        assert pruner.step() == (seed == 4)
    by_layer = torch.cat([best(means[:24], 12), best(means[24:], 6)])
    assert not torch.equal(by_layer, best(means, 18))
    assert torch.equal(masks(model), by_layer if budget == "layer" else best(means, 18))


def test_a_budget_for_the_model_ranks_magnitudes_together():
    model = sparse_mlp()
    model[2].weight.data *= 1.2
    sizes = torch.cat([block_sums(x, x.weight.detach() ** 2).flatten() for x in model[::2]])
    GradualPruner(model, None, 0.5, end=1, budget="model").step()
    assert torch.equal(masks(model), best(sizes, 18))


@pytest.mark.parametrize("score", ["magnitude", lambda x: x.weight.square().sum((1, 2))])
def test_blocks_of_several_sizes_share_a_budget_of_weights(score):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    ps.sparsify(model, 8, 1.0, "0")
    ps.sparsify(model, 2, 1.0, "1")
    GradualPruner(model, None, 0.25, end=1, score=score, budget="model").step()
    assert 512 <= sum(layer.weight.numel() for layer in model) < 512 + 64
    assert model[0].layout.num_blocks == 4  # per weight, the best small blocks beat any large one


@pytest.mark.parametrize(
    "budget, density, kept",
    [
        ("layer", 0.25, [3, 7, 11, 15, 19, 23, 29, 34, 35]),
        ("model", 0.25, [3, 7, 11, 15, 19, 22, 23, 29, 35]),
        ("model", 0.1, [15, 19, 23, 35]),
        ("layer", 0.001, [23, 35]),
        ("model", 0.001, [23, 35]),
    ],
)
def test_a_function_gives_the_scores_and_every_layer_keeps_a_block(budget, density, kept):
    model = sparse_mlp()

    def last_first(layer):
        return torch.arange(layer.layout.num_blocks) - 100 * (layer is model[2])

    GradualPruner(model, None, density, end=1, score=last_first, budget=budget).step()
    assert masks(model).nonzero()[:, 0].tolist() == kept


@pytest.mark.parametrize("budget", ["layer", "model"])
@pytest.mark.parametrize("score", ["magnitude", "gradient", lambda layer: layer.weight[:, 0, 0]])
def test_a_density_of_0_keeps_nothing_whatever_the_score(budget, score):
    model = sparse_mlp()
    pruner = GradualPruner(model, None, 0, end=1, score=score, budget=budget)
    backward(model, 0)
    assert pruner.step() and not masks(model).any()


@pytest.mark.parametrize("where", ["0.weight", "2.bias"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_step_that_overflowed_anywhere_leaves_the_scores(where, value):
    model, optimizer, pruner = prepared(start=6)
    train(model, optimizer, pruner, [0])
    before = pruner.state_dict()["scores"]
    backward(model, 1)
    model.get_parameter(where).grad.view(-1)[0] = value
    pruner.step()  # a loss scaler skips the optimizer's step
    torch.testing.assert_close(pruner.state_dict()["scores"], before, rtol=0, atol=0)
    train(model, optimizer, pruner, [1])
    assert pruner.state_dict()["scores"]["recorded"] == 2


def test_pruning_waits_for_a_first_gradient_but_not_for_ever():
    model, _, pruner = prepared(every=1, end=3)
    assert not pruner.step() and not pruner.step()
    with pytest.raises(RuntimeError, match="no finite gradient in 3 steps"):
        pruner.step()
    assert masks(model).all()


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_layer_with_no_gradient_is_left_out_of_the_ranking(set_to_none):
    model, _, pruner = prepared(end=1)
    backward(model, 0)
    model[2].zero_grad(set_to_none)
    with pytest.warns(UserWarning, match=r"no gradient and were not pruned.*\['2'\]"):
        pruner.step()
    assert [layer.layout.density for layer in model[::2]] == [0.25, 1]


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def by_state(order):
    def resume(*parts):
        states, fresh = through_a_file([part.state_dict() for part in parts]), prepared()
        for n in order:
            fresh[n].load_state_dict(states[n])
        return fresh

    return resume


@pytest.mark.parametrize(
    "resume",
    [
        by_state([0, 1, 2]),
        by_state([2, 0, 1]),
        lambda *parts: copy.deepcopy(parts),
        lambda *parts: pickle.loads(pickle.dumps(parts)),
    ],
)
def test_a_resumed_run_equals_one_that_never_stopped(resume):
    whole = prepared()
    train(*whole, range(3))
    resumed = resume(*whole)
    for parts in whole, resumed:
        train(*parts, range(3, 7))
    for a, b in zip(whole[::2], resumed[::2]):
        torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_state_with_and_without_scores_do_not_mix():
    pruners = prepared()[2], prepared(score="magnitude")[2]
    for a, b in pruners, pruners[::-1]:
        with pytest.raises(ValueError, match="score='gradient'"):
            a.load_state_dict(b.state_dict())


def test_the_optimizer_does_not_keep_a_discarded_pruner_at_work():
    _, optimizer, pruner = prepared()
    assert optimizer._optimizer_step_post_hooks
    del pruner
    gc.collect()
    assert not optimizer._optimizer_step_post_hooks


@pytest.mark.parametrize(
    "options, error, words",
    [
        ({"score": "taylor"}, ValueError, "score must be 'magnitude', 'gradient' or a function"),
        ({"budget": "global"}, ValueError, "budget must be 'layer' or 'model'"),
        ({"score": lambda layer: [1]}, TypeError, "the score of layer '0'"),
        ({"score": lambda layer: layer.weight}, ValueError, r"each stored block, as \(24,\)"),
        ({"score": lambda layer: layer.weight[:, 0, 0] * torch.nan}, ValueError, "not be NaN"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, error, words):
    model = sparse_mlp()
    with pytest.raises(error, match=words):
        prepared(model, end=1, **options)[2].step()
    assert masks(model).all()


def test_gradient_refuses_a_frozen_layer():
    model = sparse_mlp()
    model[2].requires_grad_(False)
    with pytest.raises(ValueError, match="layer '2' is frozen"):
        prepared(model)


def test_a_layer_is_scored_by_the_steps_that_use_it():
    """Of two equal layers, the one that is seldom used keeps as much as the other."""
    layer = sparse_mlp()[0]
    model, x = nn.ModuleList([layer, copy.deepcopy(layer)]), torch.randn(6, 16).double()
    pruner = GradualPruner(model, None, 0.5, end=40, every=40, score="gradient", budget="model")
    for step in range(40):
        model.zero_grad(set_to_none=step % 2 == 0)
        model[int(step in (3, 30))](x).sum().backward()
        pruner.step()
    assert model[0].layout == model[1].layout and model[0].layout.density == 0.5
