"""`distill` with `checkpoint`."""

import dataclasses
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import popsparse_py as ps
from popsparse_py.pruning import _checkpoint, _training

STEPS = 12
X = torch.randn(48, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _interruptible():
    """A background job starts with SIGINT ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def build(seed=0):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), nn.Linear(16, 4))


def noisy():
    while True:
        yield X[:8] * random.random() + np.random.rand() + torch.randn(8, 8)


def loader(**options):
    return DataLoader(TensorDataset(X, torch.arange(48)), 8, shuffle=True, **options)


def run(folder, batches=None, model=None, at=None, action=None, **options):
    """Calls `action` in the forward pass of step `at`. Returns the result and the steps taken."""
    model, steps = build() if model is None else model, []

    def count(module, _):
        if module is model and torch.is_grad_enabled():
            steps.append(None)
            if len(steps) - 1 == at:
                action()

    model.register_forward_pre_hook(count)
    options = {"density": 0.4, "block": 4, "steps": STEPS, "lr": 0.01, **options}
    report = ps.pruning.distill(
        model, batches or loader(), checkpoint=folder, progress=False, **options
    )
    return (model.state_dict(), dataclasses.replace(report.compare, speedup=1)), len(steps)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def assert_same(found, expected):
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == expected[1]


@pytest.mark.parametrize("at", [0, 1, 5, 11])
@pytest.mark.parametrize(
    "source",
    [lambda: X.split(8), loader, lambda: loader(generator=torch.Generator().manual_seed(1)), noisy],
)
def test_a_resumed_run_ends_as_an_unbroken_one(source, at, tmp_path):
    expected, _ = run(None, source())
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, source(), at=at, action=interrupt)
    torch.rand(1), random.random(), np.random.rand()
    found, steps = run(tmp_path, source())
    assert steps == STEPS - at
    assert_same(found, expected)


@pytest.mark.parametrize("number, error", [("SIGINT", KeyboardInterrupt), ("SIGTERM", SystemExit)])
def test_a_signal_waits_for_the_update_that_it_falls_in(number, error, tmp_path, monkeypatch):
    expected, number = run(None)[0], getattr(signal, number)
    step, handler = _training.GradualPruner.step, signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(
            _training.GradualPruner, "step", lambda x: (signal.raise_signal(number), step(x))
        )
        run(tmp_path)
    assert signal.getsignal(number) == handler
    found, steps = run(tmp_path)
    assert steps == STEPS - 1
    assert_same(found, expected)


def test_a_killed_run_resumes_from_its_last_save(tmp_path, monkeypatch):
    monkeypatch.setattr(_checkpoint, "_SECONDS_BETWEEN_SAVES", 0)
    folder, left = tmp_path / "new" / "run", tmp_path / "distill.pt"
    expected, _ = run(folder, at=3, action=lambda: (folder / "distill.pt").rename(left))
    found, steps = run(tmp_path)
    assert steps == STEPS - 3
    assert_same(found, expected)


def test_a_complete_run_is_only_loaded(tmp_path):
    (expected, _), (found, steps) = run(tmp_path), run(tmp_path)
    assert steps == 0
    assert_same(found, expected)


def with_another_head():
    model = build()
    model[3] = build(1)[3]
    return model


@pytest.mark.parametrize(
    "options, words",
    [
        ({"density": 0.5}, "density=0.4, not 0.5"),
        ({"steps": 20, "seed": 1}, "steps=12, not 20; seed=0, not 1"),
        ({"include": "0"}, "other layers"),
        ({"model": build(1)}, "other weights"),
        ({"model": with_another_head()}, "other weights"),
        ({"batches": [X]}, "other batches, and is complete"),
    ],
)
def test_another_run_s_checkpoint_is_refused_and_kept(options, words, tmp_path):
    run(tmp_path)
    saved = (tmp_path / "distill.pt").read_bytes()
    with pytest.raises(ValueError, match=words):
        run(tmp_path, **options)
    assert (tmp_path / "distill.pt").read_bytes() == saved


def test_other_batches_can_finish_a_run(tmp_path):
    with pytest.raises(RuntimeError, match="not finite"):
        run(tmp_path, [X, X, X * torch.nan])
    with pytest.warns(UserWarning, match="will not end as an unbroken run does"):
        assert run(tmp_path)[1] == STEPS - 2


@pytest.mark.parametrize("length", [0, 1000])
def test_a_damaged_checkpoint_is_named(length, tmp_path):
    run(tmp_path)
    path = tmp_path / "distill.pt"
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"distill\.pt is damaged"):
        run(tmp_path)


def test_a_failed_save_does_not_end_the_run(tmp_path):
    folder = tmp_path / "run"
    with pytest.warns(UserWarning, match="could not save"):
        assert_same(run(folder, at=1, action=folder.rmdir)[0], run(None)[0])


def test_the_global_generators_are_left_as_they_were():
    def draws(action):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        action()
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(lambda: run(None, noisy())) == draws(lambda: None)
