"""Ctrl-C at any line leaves each layer wholly old or wholly new."""

import copy
import functools
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import popsparse_py as ps

# The code that changes layers. The rest only computes, and would take ten times as long to cover.
CHANGING = "nn/_module.py", "nn/_layout_buffer.py", "nn/_averaging.py", "pruning/_prune.py"
FILES = {str(Path(ps.__file__).parent / name) for name in CHANGING}
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(1))


@functools.lru_cache(None)
def template(mask, wrap):
    return wrap(ps.nn.BlockSparseLinear(4, 4, ps.Layout.from_block_mask(mask, 2)))


def linear(mask=((1, 0), (1, 1)), wrap=nn.Module.train):
    return copy.deepcopy(template(mask, wrap))


def interrupt(action, seen):
    """Raises at the first visit to a line that is not in `seen`. Returns whether there was one."""

    def trace(frame, event, _):
        place = frame.f_code, frame.f_lineno
        if event == "line" and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt
        return trace

    def enter(frame, *_):
        return trace if frame.f_code.co_filename in FILES else None

    previous = sys.gettrace()
    sys.settrace(enter)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def training(change):
    layer = linear()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    action = change(layer, optimizer)
    layer(X).square().sum().backward()
    optimizer.step()
    return layer, optimizer.state[layer.weight], action


def loading(mask, wrap=nn.Module.train, **options):
    layer, state = linear(wrap=wrap), copy.deepcopy(template(mask, wrap).state_dict())
    return layer, {}, lambda: layer.load_state_dict(state, **options)


def written_in_place():
    layer = linear()
    for own, other in zip(
        layer.state_dict().values(), template(SHIFTED, nn.Module.train).state_dict().values()
    ):
        own.copy_(other)
    return layer, {}, lambda: layer.layout


def quantized(layer):
    ps.quantize(layer)
    return layer


def parametrized(layer):
    return parametrize.register_parametrization(layer, "weight", nn.Tanh())


SHIFTED = (1, 1), (0, 1)
CASES = {
    "prune": lambda: training(lambda *both: lambda: ps.pruning.prune(*both, 0.5)),
    "swap": lambda: training(lambda *both: ps.pruning.RigL(*both, 0.4, end=99, every=1).step),
    "load": lambda: loading(SHIFTED),
    "load int8": lambda: loading(((1, 0), (0, 1)), quantized),
    "load parametrized": lambda: loading(SHIFTED, parametrized),
    "assign": lambda: loading(SHIFTED, assign=True),
    "copy": written_in_place,
}


def snapshot(layer, optimizer_state):
    grads = [parameter.grad for parameter in layer.parameters()]
    tensors = layer(X), *layer.state_dict().values(), *grads, *optimizer_state.values()
    return layer.layout, [None if x is None else x.tolist() for x in tensors]


@pytest.mark.parametrize("case", CASES)
def test_an_interrupt_leaves_a_layer_old_or_new(case):
    if case == "assign" and torch.__version__ < "2.1":
        pytest.skip("assign came with torch 2.1")
    *parts, action = CASES[case]()
    old = snapshot(*CASES[case]()[:2])
    action()
    new, seen, outcomes = snapshot(*parts), set(), []
    while True:
        *parts, action = CASES[case]()
        if not interrupt(action, seen):
            break
        assert torch.is_grad_enabled()
        outcomes.append(snapshot(*parts))
        assert outcomes[-1] in (old, new)
    assert old in outcomes and new in outcomes and len(outcomes) > 50
