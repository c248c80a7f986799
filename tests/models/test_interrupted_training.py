"""Ctrl-C at a line of `distill` or of a schedule leaves a model that can go on."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn

import popsparse_py as ps
from popsparse_py.pruning import GradualPruner, RigL, distill

X = torch.arange(4)[None]


def run(action, files, interrupt_at=None):
    """The lines of these files that ran. The first to equal `interrupt_at` raises instead."""
    lines = {}

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(files):
            return None
        line = frame.f_code, frame.f_lineno
        if event == "line":
            lines[line] = None
            if line == interrupt_at:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    with pytest.raises(KeyboardInterrupt) if interrupt_at else contextlib.nullcontext():
        sys.settrace(trace)
        try:
            action()
        finally:
            sys.settrace(before)
    return list(lines)


def tiny():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8), nn.Tanh().eval(), nn.Linear(8, 4))
    model[1].requires_grad_(False)
    return model


def test_distill_restores_modes_flags_and_hooks():
    def attempt(line=None):
        model = tiny()
        files = "_distill.py", "_batches.py", "interrupts.py"
        lines = run(lambda: distill(model, [X], 0.5, block=4, steps=1, progress=False), files, line)
        assert [part.training for part in model] == [True, True, False, True]
        assert [p.requires_grad for p in model.parameters()] == [True, False, False, True, True]
        assert torch.is_grad_enabled() and not any(x._forward_hooks for x in model.modules())
        return lines

    lines = attempt()
    first_change = next(n for n, (code, _) in enumerate(lines) if code.co_name == "_train")
    for line in lines[first_change:]:
        attempt(line)


def test_distill_restores_them_after_an_error_in_a_forward_pass():
    model = tiny()

    def fail_in_the_student(module, _):
        assert module is not model[3]

    model[3].register_forward_pre_hook(fail_in_the_student)
    with pytest.raises(AssertionError):
        distill(model, [X], 0.5, block=4, steps=2, progress=False)
    assert model.training and model[0].weight.requires_grad
    assert not any(x._forward_hooks for x in model.modules())


@pytest.mark.parametrize(
    "make, initial",
    [
        (lambda x: GradualPruner(x, None, 0.5, end=1, score="gradient", budget="model"), 1.0),
        (lambda x: RigL(x, None, 1.0, end=2, every=1), 0.5),
    ],
)
def test_a_schedule_goes_on_to_its_end(make, initial):
    layer = ps.nn.BlockSparseLinear.from_dense(nn.Linear(8, 8), 4, initial)

    def attempt(line=None):
        model, x = copy.deepcopy(layer), torch.ones(1, 8)
        schedule = make(model)
        model(x).sum().backward()
        lines = run(schedule.step, ("schedules.py", "_importance.py"), line)
        model(x).sum().backward()
        schedule.step()
        assert model.layout.density == 0.5 and torch.is_grad_enabled()
        assert not model.requires_grad_(False)(x).requires_grad  # no dense gradient is recorded
        return lines

    for line in attempt():
        attempt(line)
