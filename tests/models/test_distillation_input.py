"""What `distill` takes as batches, what it holds out, and what its report says."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import popsparse_py as ps


class Net(nn.Module):
    """Records the first feature of each sample that it is trained on, and of each other one."""

    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(8, 16), nn.Linear(16, 4)
        self.trained, self.tested = set(), set()

    def forward(self, x):
        (self.trained if torch.is_grad_enabled() else self.tested).update(x[:, 0].tolist())
        return self.out(self.hidden(x).relu())


class WithMask(Net):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


class WithLoss(Net):
    def forward(self, x, targets=None):
        logits = super().forward(x)
        return logits if targets is None else nn.functional.cross_entropy(logits, targets)


def quick(model, batches, density=0.5, **options):
    options = {"block": 4, "steps": 4, "progress": False, **options}
    return ps.pruning.distill(model, batches, density, **options)


def assert_equal(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:the last item of each batch is taken for labels")
@pytest.mark.parametrize("kind", [Net, WithMask, WithLoss])
def test_the_labels_of_a_loader_are_left_out(kind):
    model, x, y = kind(), torch.randn(48, 8), torch.randint(4, (48,))
    twin = copy.deepcopy(model)
    quick(model, DataLoader(TensorDataset(x, y), 8))
    quick(twin, x.split(8))
    assert_equal(model, twin)
    assert ps.compare(model, twin, DataLoader(TensorDataset(x, y), 8)).error == 0


def test_a_second_input_is_not_taken_for_labels():
    model, x, mask = WithMask(), torch.randn(8, 8), torch.rand(8, 8)
    twin = copy.deepcopy(model)
    quick(model, [(x, mask)])
    quick(twin, [x * mask])
    assert_equal(model, twin)


@pytest.mark.parametrize(
    "batches, shown",
    [
        (["a text", "another"], r"\(str\)"),
        ([{"image": torch.ones(2, 8)}], r"\(image=float32\[2, 8\]\)"),
        ([(torch.ones(2, 3), torch.ones(2))], r"\(float32\[2, 3\]\)"),
        ([torch.ones(2, 8), {"image": torch.ones(2, 8)}], r"\(image=float32\[2, 8\]\)"),
    ],
)
def test_a_batch_of_no_use_is_shown_beside_what_is_expected(batches, shown):
    words = rf"(?s)batch {shown}\. Its forward takes \(x\).*such as \(x, y\).*tokenizer"
    with pytest.raises(ValueError, match=words):
        quick(Net(), batches)


class Shuffled(IterableDataset):
    def __init__(self, x):
        self.x = x

    def __iter__(self):
        return iter(self.x[torch.randperm(len(self.x))])


@pytest.mark.parametrize(
    "form, held",
    [
        (lambda x: x.split(4), 8),
        (lambda x: iter(x.split(4)), 8),
        (lambda x: DataLoader(x, 4, shuffle=True), 8),
        (lambda x: DataLoader(x, batch_sampler=torch.arange(64).view(-1, 4).tolist()), 8),
    ],
)
def test_the_comparison_is_on_samples_that_were_never_trained_on(form, held):
    model, x = Net(), torch.randn(64, 8)
    report = quick(model, form(x), steps=40)
    assert report.is_held_out and "on held-out batches" in repr(report)
    assert len(model.tested) == held and len(model.trained) == 64 - held
    assert model.trained.isdisjoint(model.tested)


@pytest.mark.parametrize("form", [lambda x: x.split(16), lambda x: DataLoader(Shuffled(x), 4)])
def test_the_report_says_when_nothing_could_be_held_out(form):
    report = quick(Net(), form(torch.randn(64, 8)), steps=40)
    assert not report.is_held_out and "on training batches" in repr(report)
    assert report.compare.error > 0


def test_the_report_has_the_figures_of_compare_and_the_whole_model_s_bytes():
    model, (x, held) = Net(), torch.randn(2, 64, 8)
    dense = copy.deepcopy(model)
    report = pickle.loads(pickle.dumps(quick(model, x.split(4), held_out=[held], steps=20)))
    assert len(model.trained) == 64
    expected = ps.compare(model, dense, [held])
    assert (report.compare.error, report.compare.r2) == pytest.approx((expected.error, expected.r2))
    after, before = (
        sum(x.numel() * x.element_size() for x in each.state_dict().values())
        for each in (model, dense)
    )
    assert report.share_of_bytes == pytest.approx(after / before)
    assert f"keeps {after / before:.1%} of its bytes" in repr(report)


@pytest.mark.parametrize("offset", [0, 1000])
def test_a_ruined_model_comes_with_a_warning_and_a_good_one_without(offset):
    """Beside a large offset, the error of a ruined model is small."""
    model, batches = Net(), torch.randn(10, 32, 8).unbind()
    model.out.bias.data += offset
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "has lost" not in repr(quick(copy.deepcopy(model), batches, 1.0))
    with pytest.warns(UserWarning, match="has lost much") as caught:
        assert "has lost much" in repr(quick(model, batches, 0.05))
    assert caught[-1].filename == __file__


def test_a_failed_comparison_does_not_lose_the_run():
    model = Net()
    with pytest.warns(UserWarning, match="could not measure the model's quality"):
        report = quick(model, [torch.randn(4, 8)], held_out=[torch.randn(4, 8), "a text"])
    assert report.compare is None and model.hidden.layout.density == 0.5
