"""Where PopART's derivatives differ from torch's, which the stand-in otherwise uses."""

import functools

import torch

from . import tracing
from .session import Error


def gradients(loss, parameters):
    for node in _nodes(loss):
        if getattr(node, "_forward_cls", tracing.CustomOp) is not tracing.CustomOp:
            raise Error(f"PopTorch would ignore {node.name()}")
        if node.name().startswith(("WhereBackward", "MaskedFillBackward")):
            node.register_hook(_select_by_multiplying)
        elif node.name().startswith("AmaxBackward"):
            node.register_hook(functools.partial(_give_each_tie_all, *_operand_and_axes(node)))
    if not loss.requires_grad:
        raise Error("the loss depends on no parameter")
    with tracing.Tracer():
        return torch.autograd.grad(loss, parameters, allow_unused=True)


def _nodes(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)
    return seen


def _select_by_multiplying(grads, upstream):
    """So an upstream NaN or infinity reaches the side that was not chosen (popx/op/wherex.cpp)."""
    return tuple(
        None if grad is None else grad + (upstream[0] * 0).sum_to_size(grad.shape).to(grad.dtype)
        for grad in grads
    )


def _operand_and_axes(node):
    with tracing.Tracer():
        return node._saved_self, [axis - 2**64 * (axis >= 2**63) for axis in node._saved_dim]


def _give_each_tie_all(x, axes, grads, upstream):
    """And NaN where the maximum is infinite (popx/op/reducemaxx.cpp)."""
    peaks = x.amax(axes, keepdim=True)
    gaps = x - peaks
    return ((gaps == 0) * upstream[0].reshape(peaks.shape) + torch.where(gaps != gaps, gaps, 0),)
