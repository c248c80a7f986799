"""Runs PopART ops through cpp/session.cpp, and their gradient ops under torch's autograd."""

from __future__ import annotations

import ast
import collections
import contextlib
import ctypes
from typing import Iterator, NamedTuple

import numpy as np
import torch

from . import sdk

DTYPES = torch.bool, torch.float16, torch.float32, torch.int32  # in the order of DataType

_computes = True


class Error(Exception):
    """Something that the real SDK would refuse, or would silently get wrong."""


def _call(name, *arguments):
    function = getattr(sdk.library(), f"standin_{name}")
    function.restype = ctypes.c_char_p
    reply = function(*[x.encode() if isinstance(x, str) else x for x in arguments]).decode()
    if reply.startswith("!"):
        raise Error(reply[1:])
    return ast.literal_eval(reply)


def _integers(values):
    return (ctypes.c_int64 * len(values))(*values), len(values)


def reset(options=None):
    """`options` are PopART's session options, of which only those for products have an effect."""
    _call("reset")
    options = options or {}
    _call("option", "partialsTypeMatMuls", options.get("partialsTypeMatMuls", ""))
    for key, value in options.get("matmulOptions", {}).items():
        _call("option", key, value)


@contextlib.contextmanager
def building_only() -> Iterator[None]:
    """Ops inside are built, at any size, but give zeros."""
    global _computes
    _computes = False
    try:
        yield
    finally:
        _computes = True


class Footprint(NamedTuple):
    """As in cpp/memory.hpp."""

    op: str
    temporaries: int
    steps: int
    pieces: int


def footprints() -> list[Footprint]:
    """Of each op body in the last model."""
    return [
        Footprint(key.split(":")[0].split(".")[-1], *rest) for key, *rest in _call("footprints")
    ]


def counters():
    """The calls made while the last model was built, and some measures of them."""
    return collections.Counter(_call("report")[0])


def bodies():
    """The outline key of each op body in the last model."""
    return _call("report")[1]


def check_attributes(attributes):
    for key, value in attributes.items():
        items = value if isinstance(value, (list, tuple)) else [value]
        if not items:
            raise Error(f"attribute {key} is an empty list, which crashes PopTorch")
        if not isinstance(items[0], (int, float, str)):
            raise Error(f"attribute {key} must hold ints, floats or strings")
        if any(not isinstance(item, type(items[0])) for item in items):
            raise Error(f"attribute {key} must hold one type")
        if not isinstance(key, str) or not all(x.isascii() for x in [key, *_only(str, items)]):
            raise Error(f"attribute {key} must be ASCII")
        if any(abs(x) > np.finfo(np.float32).max.item() for x in _only(float, items)):
            raise Error(f"attribute {key} is out of the range of float32")
        if any(not -(2**63) <= x < 2**63 for x in _only(int, items)):
            raise Error(f"attribute {key} is out of the range of int64")


def _only(kind, items):
    return items if isinstance(items[0], kind) else []


def create(domain, name, version, attributes):
    check_attributes(attributes)
    for key, value in attributes.items():
        _call(
            "attribute",
            key,
            ctypes.c_int64(value if isinstance(value, int) else 0),
            *_integers(_only(int, value) if isinstance(value, (list, tuple)) else []),
            ctypes.c_float(value if isinstance(value, float) else 0),
            value if isinstance(value, str) else "",
        )
    return _call("create", domain, name, version)


def run(op, inputs):
    """`inputs` maps indices to CPU tensors. Returns a list of the outputs."""
    held = {n: x.detach().double().contiguous() for n, x in inputs.items() if _computes}
    for index, x in inputs.items():
        if not x.numel() or x.dtype not in DTYPES:
            raise Error(f"an op cannot take {x.dtype} of shape {tuple(x.shape)}")
        data = ctypes.c_void_p(held[index].data_ptr() if _computes else None)
        _call("connect", op, index, DTYPES.index(x.dtype), *_integers(x.shape), data)
    outputs = [torch.zeros(shape, dtype=DTYPES[n], device="cpu") for n, shape in _call("build", op)]
    for out, address in zip(outputs, _call("run", op) if _computes else ()):
        pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_double))
        out.copy_(torch.from_numpy(np.ctypeslib.as_array(pointer, out.shape)))
    return outputs


def _gradient_ops(op, wanted):
    """Those that serve no `wanted` input are pruned."""
    return [found for found in _call("gradients", op) if any(wanted[n] for n in found[1].values())]


def kept_for_gradients(op, inputs, outputs, wanted):
    """Those of `inputs` and `outputs` that the gradient ops will read."""
    sources = inputs, outputs
    read = {source for found in _gradient_ops(op, wanted) for source in found[2].values()}
    return [sources[kind][n] for kind, n in sorted(read) if kind < len(sources)]


def gradients(op, inputs, outputs, upstream, wanted):
    """By `getGradOps` and its index maps. `upstream` has None for an output that is not used."""
    sources = inputs, outputs, upstream  # in the order of GradOpInType
    result = [None] * len(inputs)
    for grad_op, served, connections, optional in _gradient_ops(op, wanted):
        given = {n: sources[kind][m] for n, (kind, m) in connections.items()}
        if any(x is None and n not in optional for n, x in given.items()):
            raise Error("a gradient op lacks an input that is not optional")
        grads = run(grad_op, {n: x for n, x in given.items() if x is not None})
        for output, n in served.items():
            if (grads[output].shape, grads[output].dtype) != (inputs[n].shape, inputs[n].dtype):
                raise Error(f"the gradient of input {n} has another shape or type")
            result[n] = grads[output] if wanted[n] else None
    return result
