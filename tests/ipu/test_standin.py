"""The stand-in bites: each kind of fault fails the check that the operation tests use."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from ipu.standin import poptorch, sdk, session
from ipu.standin.session import Error

from support import dense


@pytest.fixture(autouse=True)
def _broken_ops(standin):
    source = Path(__file__).with_name("broken_ops.cpp")
    ctypes.CDLL(str(sdk.build_with_ops(source, "-shared", "-fPIC")))


def scale(x, factor=1.0, fault="none", name="TestScale", example=None, **more):
    attributes = {"factor": factor, "fault": fault, **more}
    example = x if example is None else example
    return poptorch.custom_op([x], name, "ai.graphcore", 1, [example], attributes)[0]


def check(standin, fn):
    dense.assert_matches(standin, fn, lambda x: 6 * x, [torch.randn(1, 2, 3)])


def test_a_sound_op_passes(standin):
    check(standin, lambda x: scale(scale(x, 2.0), 3.0))


@pytest.mark.parametrize(
    "fault, error, words",
    [
        ("unmapped variable", Error, "no tile mapping"),
        ("unmapped constant", Error, "no tile mapping"),
        ("product shapes", Error, "matMulGrouped of mismatched shapes"),
        ("product types", Error, "matMulGrouped of mismatched types"),
        ("map shapes", Error, "map of mismatched shapes"),
        ("map types", Error, "expression has mismatched types"),
        ("condition first", Error, "must be bool"),
        ("write to input", Error, "writes to its input"),
        ("alias", Error, "aliases an input"),
        ("output shape", Error, "shape disagrees with setup"),
        ("output type", Error, "type disagrees with setup"),
        ("through half", AssertionError, "result: error"),
        ("unwritten", AssertionError, "result: error nan"),
        ("outline", AssertionError, "result: error"),
        ("outline of gradient", AssertionError, "gradient 0: error"),
        ("index map", AssertionError, "gradient 0: error"),
    ],
)
def test_a_broken_op_fails(standin, fault, error, words):
    with pytest.raises(error, match=words):
        check(standin, lambda x: scale(scale(x, 2.0, fault), 3.0, fault))


@pytest.mark.parametrize(
    "value, words",
    [
        ([], "empty list"),
        (np.int64(1), "ints, floats or strings"),
        ([[1]], "ints, floats or strings"),
        ([1, 2.0], "one type"),
        (float("inf"), "range of float32"),
        (2**63, "range of int64"),
        ("é", "ASCII"),
    ],
)
def test_an_attribute_that_poptorch_refuses_fails(standin, value, words):
    with pytest.raises(Error, match=words):
        check(standin, lambda x: scale(x, 6.0, extra=value))


class OwnGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 6 * x)
    backward = staticmethod(lambda ctx, grad: 6 * grad)


CPU_TENSOR = torch.full((3,), 6.0)


@pytest.mark.parametrize(
    "fn, error, words",
    [
        (lambda x: scale(x, 6), AssertionError, "result: error"),  # an int reads as the float 0
        (lambda x: scale(x, fault=""), Error, "no attribute key fault"),
        (lambda x: scale(x, name="Unknown"), Error, "no op is registered"),
        (lambda x: scale(x, example=x[0]), Error, "example output"),
        (lambda x: x * scale(CPU_TENSOR.to(x.device) + x.new_zeros(3)), Error, "would fold"),
        (lambda x: x * CPU_TENSOR, Error, "CPU tensor"),
        (lambda x: x * CPU_TENSOR[:, None].mT.to(x.device), Error, "default strides"),
        (lambda x: x * x.new_ones(3).gather(0, torch.arange(3)), Error, "fails to fold gather"),
        (lambda x: x.tril(), Error, "does not lower aten.tril"),
        (lambda x: x * x.sum().item(), Error, "does not lower"),
        (lambda x: x * torch.arange(3).cpu().sum().item(), Error, "cannot move to the CPU"),
        (lambda x: x[...] * 6, Error, "does not lower aten.alias"),
        (lambda x: x[:1, :2] * 6, Error, "does not lower aten.alias"),
        (lambda x: x.div(2, rounding_mode="floor"), Error, "rounding mode"),
        (lambda x: x * x.amax(), Error, "without a dim"),
        (lambda x: x * (x.byte() != 0), Error, "no codelet for ne of torch.uint8"),
        (lambda x: x * x.char().masked_fill(x > 0, 0), Error, "no codelet for masked_fill"),
        (lambda x: x * x.short().index_select(0, torch.arange(1)), Error, "no codelet for index"),
        (lambda x: [x[:0, :1, :1] * 2, 6 * x][1], Error, "strides of an empty mul"),
        (lambda x: 6 * x + x.expand(0, 2, 3).sum(), Error, "size of zero"),
        (lambda x: 6 * x + x[:0].reshape(3, 0).sum(), Error, "size of zero"),
        (lambda x: 6 * x + (x * 0).masked_fill(x == x, 0).sqrt(), AssertionError, "error nan"),
        (OwnGradient.apply, Error, "would ignore OwnGradientBackward"),
    ],
)
def test_python_that_poptorch_cannot_trace_fails(standin, fn, error, words):
    with pytest.raises(error, match=words):
        check(standin, fn)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x / 2).tanh() / x.exp().sum(-1, keepdim=True).log(),
        lambda x: torch.where(x > 0, x, x.masked_fill(x < -1, -float("inf")).exp()),
        lambda x: torch.cat([x[:, :], x.index_select(-1, torch.tensor([2, 0, 2]).to(x.device))], 1),
        lambda x: x[..., 1:, None] * x.amax(-1)[0, :1].clamp_min(-9),
        lambda x: [x[:0].reshape(3, 0), x + x.new_zeros(0).sum()][1],  # dropped, and folded
    ],
)
def test_python_that_poptorch_lowers_passes(standin, fn):
    dense.assert_matches(standin, fn, fn, [torch.randn(1, 2, 3)])


def test_each_tied_maximum_gets_the_whole_gradient(standin):
    x = torch.tensor([[1.0, 0, 1], [-float("inf")] * 3])
    _, (grad,) = standin.run(lambda x: x.amax(-1), [x], torch.ones(2))
    assert grad[0].tolist() == [1, 0, 1] and grad[1].isnan().all()


class Shifted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.register_buffer("shift", torch.tensor([1, 2]))

    def forward(self, x):
        return x * self.weight + self.shift


def test_an_executor_takes_new_weights_but_never_traces_again(standin):
    model, x = Shifted(), torch.ones(2)
    with standin.compiled(model) as executor:
        assert executor(x).tolist() == [2, 3]
        model.load_state_dict({"weight": torch.zeros(2), "shift": torch.tensor([7, 7])})
        assert executor(2 * x).tolist() == [3, 4]
        executor.load_state_dict(model.state_dict())
        assert executor(x).tolist() == [1, 2]
        with pytest.raises(Error, match="inputs differ"):
            executor(x[:1])
        executor.destroy()
        assert executor(x).tolist() == [7, 7]


def test_a_keyword_only_parameter_is_passed_by_position(standin):
    class Keyword(torch.nn.Module):
        def forward(self, x, *, factor=1):
            return x * factor

    with standin.compiled(Keyword()) as executor, pytest.raises(TypeError, match="positional"):
        executor(torch.ones(1))


def test_ops_with_equal_outline_attributes_share_one_body(standin):
    # PopART prints a float with six decimals, so it cannot tell these factors apart.
    out, _ = standin.run(lambda x: scale(x, 1e-7) - scale(x, 2e-7), [torch.ones(1, 2, 3)])
    assert len(session.bodies()) == 1 and not out.any()


@pytest.mark.parametrize(
    "fault, kilobytes, steps",
    [
        ("none", 0.5, 2),  # the op's unused copy in half
        ("a quarter where it lies", 1, 3),
        ("a quarter on all tiles", 0.5, 3),
        ("three in turn", 2, 5),
        ("three at once", 3, 5),
        ("one that a loop reads", 3, 5),
    ],
)
def test_the_model_of_memory_follows_mappings_and_lifetimes(standin, fault, kilobytes, steps):
    with session.building_only():
        standin.run(lambda x: scale(x, fault=fault), [torch.ones(1472, 256)])  # 1 KB a tile
    factor_bytes = 4
    (found,) = session.footprints()
    assert found[:3] == ("TestScale", 1024 * kilobytes + factor_bytes, steps)


@pytest.mark.parametrize(
    "fault, pieces",
    [
        ("none", 0),
        ("a copy in columns of 8", 32),
        ("a copy in columns of 1", 256),
        ("one row to all tiles", 1),
        ("a copy in a loop", 32),
        ("a product of rows", 32 + 1),  # it wants columns of 32 bytes; its weights stay in place
    ],
)
def test_the_model_of_exchange_counts_each_piece_in_the_code(standin, fault, pieces):
    with session.building_only():
        standin.run(lambda x: scale(x, fault=fault), [torch.ones(1472, 256)])  # a row a tile
    the_factor = 1
    assert session.footprints()[0].pieces == pieces + the_factor


def test_the_model_of_exchange_agrees_with_a_count_by_elements():
    program = sdk.build_with_ops(Path(__file__).with_name("random_views.cpp"))
    with sdk.enabled():
        modelled, counted = map(int, subprocess.check_output([program]).split())
    assert 10_000 < counted <= modelled < 1.05 * counted


@pytest.mark.parametrize(
    "fn, becomes_nan",
    [
        (lambda x: x.float(), True),
        (lambda x: x + 1, True),
        (lambda x: x.clone().mul_(2), True),
        (lambda x: (torch.where(x < 0, x, x.new_ones(())).float() * 1e6).half(), True),
        (lambda x: scale(x, 2.0), True),
        (lambda x: torch.cat([x, x]).masked_fill(x.new_zeros(2, dtype=torch.bool), 0), False),
    ],
)
def test_arithmetic_turns_an_infinity_in_half_into_nan(standin, fn, becomes_nan):
    out, _ = standin.run(fn, [torch.tensor([-float("inf")]).half()])
    assert (out.isnan() if becomes_nan else out.isinf()).all()


def test_rounding_to_half_is_that_of_ieee_but_for_overflow(standin):
    ties = torch.tensor([2049.0, 2051.0, 65519.0, 65520.0, 2.0**-25, 3 * 2.0**-25])
    x = torch.cat([ties, torch.randn(994) * 10 ** torch.linspace(-9, 6, 994)])
    out, _ = standin.run(lambda x: scale(x, fault="through half"), [x])
    expected = x.half().float().nan_to_num(posinf=float("nan"), neginf=float("nan"))
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
