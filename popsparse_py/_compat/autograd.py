"""What autograd does that its public interface does not show."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, NoReturn

import torch
from torch import Tensor

from . import tracing

_WORTH_BYPASSING = 2**22  # elements of an expanded tensor


def materialised(grad: Tensor) -> Tensor:
    """An upstream gradient with memory to read. It may arrive sparse, or as lazy zeros or signs."""
    if tracing.is_compiling():
        return grad
    if grad.layout is not torch.strided:
        return grad.to_dense()
    if grad._is_zerotensor():
        return torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    return grad.resolve_neg()


def is_batched(grad: Tensor) -> bool:
    """Whether it stands for many gradients, as with `is_grads_batched` or a vectorised Jacobian."""
    if tracing.is_compiling():
        return False
    return grad.layout is torch.strided and not torch._C._has_storage(grad)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Autograd within a backward pass or an operator, where `enable_grad` may not be enough."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def unexpanded(tensor: Tensor) -> Tensor:
    """`tensor` with size 1 where its stride is 0, as far as that leaves its gradient the same.

    The gradient of a slice has the size of the whole. So that of a large expanded tensor is sent
    straight to the tensor of which it is a view, unless something between the two could notice.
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
        if isinstance(node, torch.autograd.function.BackwardCFunction):  # a derivative of its own
            return False
        node = node.next_functions[0][0]
    return node is not None and getattr(node, "variable", base) is base


def fail_earlier_graphs(leaf: Tensor, message: str) -> None:
    """Make backward raise in every graph that has used `leaf` so far. Call it before `set_`.

    Those graphs hold the node that accumulates the leaf's gradient. `set_` gives it a new one.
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
    """One int64 from torch's generator: the same one in an eager and in a compiled call."""
    if tracing.is_compiling():  # which replaces `randint` with a generator of its own
        return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=device), 2**62)
    return torch.randint(2**62, (1,), device=device)
