"""The operator library, on models of one node."""

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import popsparse_py as ps
from popsparse_py import _native

from support.onnx_models import KINDS, assert_matches, layer_of, load, one_node, run, tensors_of

ACTIVATIONS = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
}
LAYERS = [
    {},
    {"inputs": 128, "outputs": 160, "block": (16, 64), "density": 1.0},
    {"inputs": 96, "outputs": 128, "block": (32, 16), "bias": False},
    {"inputs": 70, "outputs": 83, "block": (16, 6)},
    {"inputs": 64, "outputs": 32, "block": (16, 8), "exact": True},
    {"inputs": 1100, "outputs": 16, "block": (16, 2), "density": 0.9},
    {"inputs": 30, "outputs": 21, "block": (4, 2), "bias": False},
    {"inputs": 12, "outputs": 9, "block": 1},
    {"density": 0.0},
]


@pytest.fixture(params=_native.instruction_sets())
def _each_instruction_set(request, monkeypatch):
    monkeypatch.setenv("POPSPARSE_ISA", request.param)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("kind", KINDS)
def test_a_node_equals_its_layer(kind):
    for sizes in LAYERS:
        layer = layer_of(kind, **sizes)
        session = load(one_node(tensors_of(layer)), threads=2)
        for leading in [(), (0,), (2, 0), (1,), (3,), (13,), (16,), (2, 1, 9), (67,), (290,)]:
            x = torch.randn(*leading, layer.in_features)
            assert_matches(run(session, x), layer, x)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_and_infinity_reach_only_what_they_reach_in_torch(kind):
    for sizes in LAYERS:
        layer = layer_of(kind, **sizes)
        x = torch.randn(20, layer.in_features)
        x[1, 2], x[17, -1], x[5] = torch.nan, torch.inf, 0
        assert_matches(run(load(one_node(tensors_of(layer))), x), layer, x)


@pytest.mark.usefixtures("_each_instruction_set")
@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("block", [16, 3])
def test_activations(name, block):
    identity = torch.nn.Linear(48, 48, bias=False)
    torch.nn.init.eye_(identity.weight)
    layer = ps.nn.BlockSparseLinear.from_dense(identity, block)
    magnitudes = torch.cat([torch.linspace(0, 12, 48 * 48), torch.logspace(-30, 30, 48)])
    x = torch.cat([-magnitudes, magnitudes, torch.full((48,), torch.nan)]).view(-1, 48)
    found = run(load(one_node(tensors_of(layer), activation=name)), x)
    expected = ACTIVATIONS[name](x.double()).float()
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", [(16, 4), (4, 4)])
def test_the_bias_comes_before_the_activation(kind, block):
    layer, x = layer_of(kind, block=block), torch.randn(19, 64)
    found = run(load(one_node(tensors_of(layer), activation="gelu")), x)
    torch.testing.assert_close(found, functional.gelu(layer(x).detach()))


@pytest.mark.parametrize("kind", ["float", "int8 form 2"])
@pytest.mark.parametrize("block", [(16, 4), (4, 4)])
def test_concurrent_runs_and_any_pool_give_the_same_bits(kind, block):
    model = one_node(tensors_of(layer_of(kind, 256, 512, block)), activation="relu")
    inputs = [torch.randn(rows, 256) for rows in (1, 12, 33, 128, 300)]
    expected = [run(load(model), x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(functools.partial(run, load(model, threads=3)), inputs * 8))
    assert all(map(torch.equal, found, expected * 8))


@pytest.mark.parametrize("kind", KINDS)
def test_a_caller_can_override_weights_that_are_also_inputs(kind):
    layer, other, x = layer_of(kind), layer_of(kind, density=0.25), torch.randn(5, 64)
    session = load(one_node(tensors_of(layer), overridable=True))
    assert_matches(run(session, x, **tensors_of(other)), other, x)
    assert_matches(run(session, x), layer, x)


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    model = one_node(tensors_of(layer_of("float")))
    monkeypatch.setenv("POPSPARSE_ISA", "abacus")
    with pytest.raises(Exception, match="POPSPARSE_ISA must be one that this machine runs"):
        load(model)


def test_the_library_needs_no_python_torch_or_openmp():
    contents = Path(ps.onnx.library_path()).read_bytes()
    assert b"RegisterCustomOps" in contents
    for name in b"libpython", b"PyErr_", b"libtorch", b"libc10", b"libgomp", b"libomp", b"GOMP_":
        assert name not in contents


def test_a_file_of_version_1_still_runs():
    """It holds each operator, int8 form and activation, and its own input and result."""
    session = load(Path(__file__).parent / "saved" / "version-1.onnx")
    found, expected = map(torch.from_numpy, session.run(["output", "expected"], {}))
    assert expected.std() > 0.1
    torch.testing.assert_close(found, expected)
