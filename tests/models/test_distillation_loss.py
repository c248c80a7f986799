"""The loss of `distill`, against its formula."""

import copy
import re
import types

import pytest
import torch
from torch import nn

from popsparse_py.pruning import distill


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        return {"logits": 30 * self.head(self.first(x).relu())}


class Residual(nn.Module):
    """Its four blocks are held in any container."""

    def __init__(self, hold):
        super().__init__()
        torch.manual_seed(0)
        self.steps = [nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(4)]
        self.blocks = hold(self.steps)

    def states(self, x):
        for block in self.steps:
            yield (update := block(x))
            x = x + update
        yield x

    def forward(self, x):
        return [*self.states(x)][-1]


@pytest.fixture
def final_loss(capsys):
    """Prunes with no learning, and gives the loss of the pruned model from the progress bar."""

    def run(model, x):
        distill(model, [x], 0.5, block=4, steps=4, lr=1e-12, include="*")
        return float(re.findall(r"loss (\S+),", capsys.readouterr().err)[-1])

    return run


def relative_error(x, target):
    sizes = target.square().sum(-1)
    return ((x - target).square().sum(-1) / sizes.clamp(min=sizes.median())).mean().item()


def test_logits_are_compared_by_kl_divergence_at_temperature_2(final_loss):
    model, x = Classifier(), torch.randn(9, 16)
    p = (model(x)["logits"] / 2).softmax(-1)
    loss = final_loss(model, x)
    q = (model(x)["logits"] / 2).softmax(-1)
    expected = 4 * (p * (p / q).log()).sum(-1).mean().item()
    assert expected > 0.1 and loss == pytest.approx(expected, abs=1e-3)


def test_independent_labels_are_compared_by_relative_error(final_loss):
    model, x = Classifier(), torch.randn(9, 16)
    model.config = types.SimpleNamespace(problem_type="multi_label_classification")
    target = model(x)["logits"]
    loss = final_loss(model, x)
    assert loss == pytest.approx(relative_error(model(x)["logits"], target), abs=1e-3)


def pairs(blocks):
    return blocks[:2], blocks[2:]


def by_name(modules):
    return nn.ModuleDict(zip("abcd", modules))


CONTAINERS = {
    "flat": nn.ModuleList,
    "nested": lambda blocks: nn.ModuleList(map(nn.ModuleList, pairs(blocks))),
    "uncalled": lambda blocks: nn.Sequential(*(nn.Sequential(*pair) for pair in pairs(blocks))),
    "dictionaries": lambda blocks: nn.ModuleList(map(by_name, pairs(blocks))),
    "dictionary": by_name,
    "namespace": lambda blocks: by_name(map(nn.ModuleList, pairs(blocks))),
}


@pytest.mark.parametrize("hold", CONTAINERS.values(), ids=CONTAINERS)
def test_hidden_states_weigh_100_times_the_output(final_loss, hold):
    model, x = Residual(hold), torch.randn(9, 16)
    teacher = copy.deepcopy(model)
    loss = final_loss(model, x)
    *hidden, output = map(relative_error, model.states(x), teacher.states(x))
    assert output > 0.01 and loss == pytest.approx(output + 100 * sum(hidden) / 4, abs=1e-3)


def test_a_wrapper_changes_no_hidden_state(final_loss):
    x = torch.randn(9, 16)
    wrapped = nn.Sequential(Residual(nn.ModuleList), nn.Identity())
    assert final_loss(wrapped, x) == final_loss(Residual(nn.ModuleList), x)


def test_a_model_that_draws_random_numbers_is_compared_on_the_same_ones(final_loss):
    class Shuffled(nn.Sequential):
        def forward(self, x):
            return super().forward(x[torch.randperm(len(x))])

    model = Shuffled(nn.Linear(16, 16))
    model[0].weight.data[:, 8:] = 0  # so that pruning changes nothing
    assert final_loss(model, torch.randn(8, 16)) == 0
