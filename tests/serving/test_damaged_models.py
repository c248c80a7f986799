"""A model file is untrusted. `make sanitize` runs these under the sanitizers too."""

import contextlib
import os
import random

import numpy as np
import pytest
import torch

import popsparse_py as ps

from support.onnx_models import (
    KINDS,
    NODE,
    assert_matches,
    layer_of,
    load,
    one_node,
    onnxruntime,
    run,
    tensors_of,
)

ROUNDS = int(os.environ.get("POPSPARSE_FUZZ_ROUNDS", 300))
STATE = onnxruntime.capi.onnxruntime_pybind11_state
ERRORS = tuple(x for x in vars(STATE).values() if isinstance(x, type) and issubclass(x, Exception))
SIZES = [
    {"inputs": 24, "outputs": 32},
    {"inputs": 22, "outputs": 35, "block": (16, 8), "bias": False},
    {"inputs": 12, "outputs": 7, "block": (2, 4), "exact": True},
    {"inputs": 6, "outputs": 5, "block": 1, "bias": False},
    {"inputs": 8, "outputs": 16, "density": 0.0, "bias": False},
]
EXTREMES = 0, 1, 2, 16, 64, -1, -2, -3, 2**16, 2**24, 2**30, 2**31 - 1, -(2**31)


def refused(reason):
    return pytest.raises(ERRORS, match=f"(?s){NODE}.*{reason}")


def changed(words, place, value):
    words = words.copy()
    words[place] = value
    return words


@pytest.mark.parametrize(
    "name, damage, reason",
    [
        ("layout", lambda x: changed(x, 0, -3), "version 3 of the int8 format.*upgrade"),
        ("layout", lambda x: changed(x, 1, 2), "version 2 of the layout format.*upgrade"),
        ("layout", lambda x: x[1:], "no valid version"),
        ("layout", lambda x: x[:-1], "its length"),
        ("layout", lambda x: x[:0], "no header"),
        ("layout", lambda x: x[None], "one dimension"),
        ("layout", lambda x: changed(x, 14, 99), "a column is out of range"),
        ("layout", lambda x: x.astype(np.int64), ""),
        ("weight", lambda x: x[1:], r"weight must have the shape \[24, 16, 4\]"),
        ("weight", lambda x: x.astype(np.float32), ""),
        ("weight", lambda x: changed(x, 0, -128), "between -127 and 127"),
        ("scale", lambda x: x[1:], r"scale must have the shape \[48\]"),
        ("scale", lambda x: changed(x, 3, np.nan), "scale must be finite"),
        ("bias", lambda x: x[:, None], r"bias must have the shape \[48\]"),
    ],
)
def test_a_bad_tensor_is_refused_when_the_model_loads(name, damage, reason):
    tensors = tensors_of(layer_of("int8 form 2"))
    with refused(reason):
        load(one_node({**tensors, name: damage(tensors[name])}))


@pytest.mark.parametrize(
    "attributes, reason",
    [
        ({"version": 2}, "version 2.*upgrade popsparse_py"),
        ({"version": 0}, "version 0"),
        ({"version": "1"}, ""),
        ({"version": None}, "version"),
        ({"activation": "mish"}, "'mish' is unknown"),
        ({"activation": b"\xff\x00"}, "is unknown"),
        ({"activation": 1}, ""),
        ({"operator": "QuantizedBlockSparseLinear"}, ""),
    ],
)
def test_a_bad_attribute_is_refused(attributes, reason):
    with refused(reason):
        load(one_node(tensors_of(layer_of("float")), **attributes))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (63,), (2, 65), (64, 0)])
def test_an_input_of_the_wrong_shape_is_refused(kind, shape):
    session = load(one_node(tensors_of(layer_of(kind))))
    with refused(r"input must be \[..., 64\]"):
        run(session, torch.zeros(shape))


def test_an_overriding_layout_is_checked_too():
    tensors = tensors_of(layer_of("float"))
    session = load(one_node(tensors, overridable=True))
    with refused("a column is out of range"):
        run(session, torch.zeros(64), layout=changed(tensors["layout"], 13, 99))


def damaged_words(chance, words):
    words = words.copy()
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        place = chance.randrange(min(len(words), chance.choice([10, len(words)])))
        near = words[place] + chance.choice([-2, -1, 1, 2]), chance.choice(words)
        flipped = words.view(np.uint32)[place] ^ 1 << chance.randrange(32)
        words[place] = np.int64(chance.choice([*near, flipped, chance.choice(EXTREMES)])).astype(
            np.int32
        )
    return np.resize(words, len(words) + chance.choice([0] * 12 + [-1, 1]))


def in_torch(tensors):
    """The layer that torch loads from these, or None if it refuses them."""
    is_int8 = "scale" in tensors
    kind = ps.nn.QuantizedBlockSparseLinear if is_int8 else ps.nn.BlockSparseLinear
    state = {name: torch.from_numpy(x) for name, x in tensors.items()}
    with contextlib.suppress(ValueError, RuntimeError):
        layout = ps.Layout.from_tensor(state["layout"][int(is_int8) :])
        layer = kind(*layout.shape[::-1], layout, "bias" in tensors)
        layer.load_state_dict(state)
        return layer
    return None


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("kind", KINDS)
def test_a_damaged_layout_runs_exactly_if_torch_loads_it(kind):
    chance, outcomes = random.Random(kind), []
    originals = [tensors_of(layer_of(kind, **sizes)) for sizes in SIZES]
    for _ in range(ROUNDS):
        tensors = chance.choice(originals)
        tensors = {**tensors, "layout": damaged_words(chance, tensors["layout"])}
        layer, model = in_torch(tensors), one_node(tensors)
        outcomes.append(layer is None)
        if layer is None:
            with refused(""):
                load(model)
            continue
        session = load(model, threads=2)
        if layer.in_features <= 2**16:
            x = torch.randn(chance.choice([1, 5, 17]), layer.in_features)
            assert_matches(run(session, x), layer, x)
    assert 0 < sum(outcomes) < ROUNDS


@pytest.mark.parametrize("kind", KINDS)
def test_no_damaged_file_crashes(kind):
    chance, outcomes = random.Random(kind), []
    layers = [layer_of(kind, **sizes) for sizes in SIZES[2:]]
    files = [(x.in_features, one_node(tensors_of(x), activation="gelu")) for x in layers]
    for _ in range(ROUNDS):
        inputs, file = chance.choice(files)
        file = bytearray(file)
        for _ in range(chance.randint(1, 2)):
            file[chance.randrange(len(file))] ^= 1 << chance.randrange(8)
        try:
            load(bytes(file)).run(None, {"x": np.ones((3, inputs), np.float32)})
            outcomes.append(True)
        except (*ERRORS, ValueError):
            outcomes.append(False)
    assert 0 < sum(outcomes) < ROUNDS
