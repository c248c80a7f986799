"""Runs PopART ops through cpp/session.cpp, and their gradient ops under torch's autograd."""

import ast
import collections
import ctypes

import numpy as np
import torch

from . import sdk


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


def reset():
    _call("reset")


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
    """`inputs` maps indices to CPU tensors."""
    held = {index: x.detach().float().contiguous() for index, x in inputs.items()}
    for index, x in inputs.items():
        if not x.numel() or x.dtype not in (torch.float16, torch.float32):
            raise Error(f"an op cannot take {x.dtype} of shape {tuple(x.shape)}")
        data = ctypes.c_void_p(held[index].data_ptr())
        _call("connect", op, index, x.dtype == torch.float16, *_integers(x.shape), data)
    (dtype, shape), address = _call("run", op)
    values = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)
    return torch.from_numpy(values.astype(dtype))


def gradients(op, inputs, output, upstream, wanted):
    """By `getGradOps` and its index maps. Ops for inputs that are not `wanted` are pruned."""
    sources = inputs, [output], [upstream]  # in the order of GradOpInType
    result = [None] * len(inputs)
    for grad_op, served, connections in _call("gradients", op):
        if wanted[served]:
            grad = run(grad_op, {n: sources[kind][m] for n, (kind, m) in connections.items()})
            if (grad.shape, grad.dtype) != (inputs[served].shape, inputs[served].dtype):
                raise Error(f"the gradient of input {served} has another shape or type")
            result[served] = grad
    return result
