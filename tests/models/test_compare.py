"""`compare`."""

import math

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py.pruning import _compare


class Table(nn.Module):
    def __init__(self, rows, name="logits"):
        super().__init__()
        self.rows, self.name, self.dropout = torch.tensor(rows), name, nn.Dropout(0.9)

    def forward(self, ids, attention_mask=None):
        return {self.name: self.dropout(self.rows[ids]), "ids": ids}


REFERENCE = [[0.0, math.log(3)], [2.0, 0.0], [0.0, 5.0]]
CHANGED = [[math.log(3), 0.0], [2.0, 0.0], [90.0, 0.0]]
BATCH = {
    "ids": torch.tensor([[0, 1, 2], [1, 1, 1]]),
    "attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]]),
}


@pytest.mark.parametrize("batches", [[BATCH], [tuple(BATCH.values())] * 2, iter([BATCH])])
def test_the_figures_leave_padding_out(batches):
    result = ps.compare(Table(CHANGED), Table(REFERENCE), batches)
    assert result.error == pytest.approx((2 * math.log(3) ** 2 / (math.log(3) ** 2 + 16)) ** 0.5)
    assert result.divergence == pytest.approx(0.5 * math.log(3) / 5)
    assert result.agreement == 0.8
    assert "agreement   80.0%" in repr(result)


def test_other_outputs_have_an_error_alone():
    result = ps.compare(Table(REFERENCE, "states"), Table(REFERENCE, "states"), [BATCH])
    assert (result.error, result.divergence, result.agreement) == (0, None, None)
    assert "agreement" not in str(result)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_r2_shows_a_constant_model_whose_error_is_small(shape):
    def scores(values):
        return Table(torch.tensor(values).view(shape).tolist(), "scores")

    batches, reference = [torch.tensor([0, 1]), torch.tensor([2])], scores([99.0, 100.0, 101.0])
    constant = ps.compare(scores([100.0] * 3), reference, batches)
    assert constant.error < 0.01 and constant.r2 == pytest.approx(0)
    assert ps.compare(scores([99.5, 100.0, 100.5]), reference, batches).r2 == pytest.approx(0.75)
    assert ps.compare(reference, scores([0.1] * 3), batches).r2 is None


def test_a_forbidden_class_is_no_error():
    model = Table([[0.0, -math.inf, 1.0]] * 3)
    result = ps.compare(model, model, [BATCH])
    assert (result.error, result.divergence, result.agreement) == (0, 0, 1)


def test_the_speedup_is_the_ratio_of_medians_after_a_warm_up(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(_compare, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    model, reference = Table(CHANGED), Table(REFERENCE)
    for each, seconds in (model, [99, 1, 2, 50, 2, 3]), (reference, [1, 6, 6, 6, 7, 0]):
        each.register_forward_hook(lambda *_, left=seconds: now.insert(0, now[0] + left.pop(0)))
    assert ps.compare(model, reference, [BATCH]).speedup == 3


def test_modes_come_back_even_after_an_error():
    model, reference = Table(CHANGED), Table(REFERENCE, "other")
    model.dropout.eval()
    with pytest.raises(ValueError, match="model has no output"):
        ps.compare(model, reference, [BATCH])
    assert model.training and reference.dropout.training and not model.dropout.training


@pytest.mark.parametrize(
    "batches, error", [([], ValueError), (BATCH, TypeError), (None, TypeError)]
)
def test_bad_batches(batches, error):
    with pytest.raises(error, match="batch"):
        ps.compare(Table(CHANGED), Table(REFERENCE), batches)
