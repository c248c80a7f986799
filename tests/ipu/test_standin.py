"""The stand-in bites: each kind of fault fails the check that the operation tests use."""

import ctypes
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
        (lambda x: x.tril(), Error, "does not lower aten.tril"),
        (lambda x: x * x.sum().item(), Error, "does not lower"),
        (lambda x: x * torch.arange(3).cpu().sum().item(), Error, "cannot move to the CPU"),
        (OwnGradient.apply, Error, "would ignore OwnGradientBackward"),
    ],
)
def test_python_that_poptorch_cannot_trace_fails(standin, fn, error, words):
    with pytest.raises(error, match=words):
        check(standin, fn)


def test_ops_with_equal_outline_attributes_share_one_body(standin):
    # PopART prints a float with six decimals, so it cannot tell these factors apart.
    out, _ = standin.run(lambda x: scale(x, 1e-7) - scale(x, 2e-7), [torch.ones(1, 2, 3)])
    assert len(session.bodies()) == 1 and not out.any()


def test_rounding_to_half_is_that_of_ieee(standin):
    ties = torch.tensor([2049.0, 2051.0, 65519.0, 65520.0, 2.0**-25, 3 * 2.0**-25])
    x = torch.cat([ties, torch.randn(994) * 10 ** torch.linspace(-9, 6, 994)])
    out, _ = standin.run(lambda x: scale(x, fault="through half"), [x])
    assert torch.equal(out, x.half().float())
