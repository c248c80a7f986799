"""The native module trusts no caller: here it is called with no check by Python."""

import itertools

import numpy as np
import pytest
import torch

import popsparse_py as ps
from popsparse_py import _backends, _native
from popsparse_py import patterns as P
from popsparse_py._backends.interface import AttentionGradOutput, AttentionOptions

INDEX = ps.Layout.from_pattern([P.causal(), P.full()], (10, 12), 4)._index
VALUES = 3, INDEX.num_blocks, 4, 4
OPTIONS = {
    "relative_bias": torch.ones(2, 5),
    "distances": torch.zeros(3, dtype=torch.int64),
    "bias": torch.ones(3, 2, 10, 12),
    "key_mask": torch.ones(3, 12, dtype=torch.bool),
    "q_segments": torch.ones(3, 10, dtype=torch.int64),
    "k_segments": torch.ones(3, 12, dtype=torch.int64),
    "sinks": torch.ones(2),
}
QKV = {"q": torch.ones(3, 2, 10, 5), "k": torch.ones(3, 2, 12, 5), "v": torch.ones(3, 2, 12, 6)}


def cpu():
    return _backends.load("cpu")


def attention(q, k, v, **options):
    return cpu().attention(q, k, v, INDEX, AttentionOptions(**options))


def attention_backward(q, k, v, out, softmax_stats, grad, grad_lse, **options):
    results = attention(**QKV)._replace(out=out, softmax_stats=softmax_stats)
    arguments = AttentionOptions(**options), results, AttentionGradOutput(grad, grad_lse)
    return cpu().attention_backward(q, k, v, INDEX, *arguments, ["sinks", "relative_bias"])


# Each with its operands, and the axes on which any size will do.
CALLS = {
    "matmul": (
        lambda values, dense: cpu().spmm(values, INDEX, dense, False, False),
        {"values": torch.ones(VALUES), "dense": torch.ones(3, 2, 12, 7)},
        {("dense", 3)},
    ),
    "matmul from the left": (
        lambda values, dense: cpu().spmm(values, INDEX, dense, False, True),
        {"values": torch.ones(VALUES), "dense": torch.ones(3, 2, 7, 10)},
        {("dense", 2)},
    ),
    "sampled": (
        lambda a, b: cpu().sddmm(a, b, INDEX),
        {"a": torch.ones(3, 2, 10, 5), "b": torch.ones(3, 2, 5, 12)},
        set(),
    ),
    "softmax": (
        lambda values: cpu().softmax(values, INDEX),
        {"values": torch.ones(VALUES)},
        {("values", 0)},
    ),
    "softmax_grad": (
        lambda values, grad: cpu().softmax_grad(values, grad, INDEX),
        {"values": torch.ones(VALUES), "grad": torch.ones(VALUES)},
        set(),
    ),
    "attention": (attention, {**QKV, **OPTIONS}, {("v", 3)}),
    "attention_backward": (
        attention_backward,
        {
            **QKV,
            **OPTIONS,
            "out": torch.ones(3, 2, 10, 6),
            "softmax_stats": torch.ones(3, 2, 10, 2),
            "grad": torch.ones(3, 2, 10, 6),
            "grad_lse": torch.ones(3, 2, 10),
        },
        set(),
    ),
}
each_call = pytest.mark.parametrize("call, operands, free", CALLS.values(), ids=CALLS)


@each_call
def test_every_size_of_every_operand_is_checked(call, operands, free):
    call(**operands)
    for (name, tensor), change in itertools.product(operands.items(), (1, None)):
        for axis in {*range(tensor.dim())} - {axis for owner, axis in free if owner == name}:
            shape = list(tensor.shape)
            shape[axis] = 0 if change is None else shape[axis] + change
            with pytest.raises(
                ValueError, match=r"must have the shape|do not go together|its groups"
            ):
                call(**{**operands, name: tensor.new_ones(shape)})


@each_call
def test_storage_that_was_shrunk_under_a_tensor_is_refused(call, operands, free):
    for name, tensor in operands.items():
        shrunk = tensor.clone()
        if name == "grad_lse":  # of which Python takes a view
            continue
        shrunk.untyped_storage().resize_((tensor.numel() - 1) * tensor.element_size())
        with pytest.raises(ValueError, match="past the end of its storage"):
            call(**{**operands, name: shrunk})


@each_call
def test_a_narrower_dtype_is_refused(call, operands, free):
    for name in operands.keys() - {"bias", "q_segments", "k_segments"}:  # which Python converts
        narrow = torch.int32 if operands[name].dtype == torch.bool else torch.bool
        with pytest.raises(TypeError, match="dtype"):
            call(**{**operands, name: operands[name].to(narrow)})


@pytest.mark.parametrize("distance", [-(2**63), 2**63 - 1])
@pytest.mark.parametrize("queries", [2, 20])
def test_any_distance_stays_inside_the_relative_bias(distance, queries):
    index = ps.Layout.from_pattern(P.full(), (queries, 12), 4)._index
    q, k, table = (
        torch.zeros(1, 1, queries, 4),
        torch.ones(1, 1, 12, 4),
        torch.tensor([[1.0, 2, 3]]),
    )
    options = AttentionOptions(
        relative_bias=table, distance=distance, distances=torch.tensor([distance]), returns_lse=True
    )
    lse = cpu().attention(q, k, k, index, options).lse
    torch.testing.assert_close(lse, torch.full_like(lse, np.log(12) + (3 if distance > 0 else 1)))


@pytest.mark.parametrize(
    "array, place, number",
    [(0, 0, 1), (0, 1, 99), (0, -1, 99), (1, 0, -1), (1, -1, 3), (1, 2, 0), (2, 0, 9), (2, 0, -2)],
)
def test_a_layout_s_numbers_are_checked(array, place, number):
    arrays = [x.copy() for x in INDEX.arrays]
    _native.Layout(10, 12, 4, 4, 2, 1, *[x.copy() for x in arrays])
    arrays[array][place] = number
    with pytest.raises(ValueError, match="cannot use this layout"):
        _native.Layout(10, 12, 4, 4, 2, 1, *arrays)


def test_a_tensor_resized_between_forward_and_backward_is_refused():
    q, k, v = (x.clone().requires_grad_() for x in QKV.values())
    out = ps.attention(q, k, v, P.full())
    k.data = torch.ones(3, 2, 2, 5)  # which autograd does not notice
    with pytest.raises(ValueError, match="k must have the shape"):
        out.sum().backward()
