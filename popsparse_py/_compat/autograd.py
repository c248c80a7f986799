"""Helpers that depend on autograd's private members or undocumented behaviour."""

from __future__ import annotations

import contextlib
import functools
import itertools
from typing import Any, Callable, Iterator, NoReturn

import torch
from torch import Tensor

from . import tracing

_WORTH_BYPASSING = 2**22  # elements of an expanded tensor

# The autograd node that this thread is executing, or None outside a backward pass.
running_node: Callable[[], Any] = torch._C._current_autograd_node

# The number of the next node that this thread records. torch 2.0 does not show these numbers.
next_sequence_number: Callable[[], int] = getattr(
    torch._C._autograd, "_get_sequence_nr", functools.partial(next, itertools.count(1))
)


def sequence_number(node: Any, default: int) -> int:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else default


def materialized(grad: Tensor) -> Tensor:
    """Returns `grad_output` in plain memory. It may be sparse, or a lazy zero or negation."""
    if tracing.is_compiling() or is_batched(grad):
        return grad
    if grad.layout is not torch.strided:
        return grad.to_dense()
    if grad._is_zerotensor():
        return torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    return grad.resolve_neg()


def is_batched(grad: Tensor) -> bool:
    """Whether `grad` is a batch of gradients, from `is_grads_batched` or a vectorized Jacobian."""
    if tracing.is_compiling():
        return False
    return grad.layout is torch.strided and not torch._C._has_storage(grad)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Enables autograd in a backward pass or a custom op, which may run in inference mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def unexpanded(tensor: Tensor) -> Tensor:
    """Undoes `expand`, where that leaves the gradient the same.

    Slicing would allocate a gradient of the expanded size. So a large tensor that requires grad is
    rebuilt from its base, unless a hook or a custom `Function` lies between the two.
    """
    shape, strides = tensor.shape, tensor.stride()
    if 0 not in strides:
        return tensor
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor[tuple(slice(None if stride else 1) for stride in strides)]
    if tracing.needs_torch_ops() or tensor.numel() <= _WORTH_BYPASSING:
        return tensor
    base = tensor._base
    if base is None or not base.requires_grad or base.dtype != tensor.dtype:
        return tensor
    if not tracing.is_compiling() and not _only_plain_views_lead(base, tensor):
        return tensor
    sizes = [size if stride else 1 for size, stride in zip(shape, strides)]
    return base.as_strided(sizes, strides, tensor.storage_offset())


def _only_plain_views_lead(base: Tensor, view: Tensor) -> bool:
    if view.retains_grad or view._backward_hooks:
        return False
    node: Any = view.grad_fn
    while node is not None and node is not base.grad_fn and not hasattr(node, "variable"):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return False
        node = node.next_functions[0][0]
    return node is not None and getattr(node, "variable", base) is base


def fail_earlier_graphs(leaf: Tensor, message: str) -> None:
    """Makes backward raise in every graph that has used `leaf` so far. Call it before `set_`.

    Those graphs hold the leaf's `AccumulateGrad` node, and `set_` gives the leaf a new one.
    """

    def fail(*_: Any) -> NoReturn:
        raise RuntimeError(message)

    if leaf.requires_grad and not leaf.is_inference():
        with recording():
            view: Any = leaf.view_as(leaf)
            view.grad_fn.next_functions[0][0].register_prehook(fail)


def before_backward(result: Tensor, check: Callable[[], None]) -> None:
    """Calls `check` when plain autograd, with no tracer or transform, reaches `result`."""
    if result.grad_fn is not None and not (tracing.needs_torch_ops() or tracing.running_on_ipu()):
        result.grad_fn.register_prehook(lambda _: check())


def random_seed(device: torch.device) -> Tensor:
    """Draws one int64 from torch's generator, the same in eager and in compiled code."""
    if tracing.is_compiling():  # Inductor would run `randint` on a generator of its own
        return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=device), 2**62)
    return torch.randint(2**62, (1,), device=device)
