"""The `torch.ops.popsparse_py` operators: the back ends' kernels, with layouts as handles.

`sizes` is a layout's groups, rows, columns, stored blocks, block height and block width, from which
the shape of a result follows while the layout itself is unknown. `backend` is a name.
"""

# Without `from __future__ import annotations`: torch reads each schema from them.
from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor
from torch.library import custom_op

from .. import _backends, _compat, _dispatch, _lowering
from .._backends import blocks, gradients
from .._backends.composed import Composed
from .._backends.interface import AttentionOptions, accumulator
from ..layout import Layout, _common
from . import handles, specs


def _operator(function: Any) -> Any:
    name = f"popsparse_py::{function.__name__}"
    return custom_op(name, function, mutates_args=(), **_compat.outside_cuda_graphs())


def _kernels(name: str, composed: bool = False) -> Any:
    backend = _backends.load(name)
    if isinstance(backend, gradients.KernelBackend) and not composed:
        return backend.kernels
    return Composed(backend)


def _layout(handle: Tensor) -> Layout:
    return Layout(handles.resolve(handle))


def _fake_handle(*_: Any) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


@_operator
def lower(
    q: Tensor,
    k: Tensor,
    form: str,
    numbers: List[int],
    functions: List[Tensor],
    q_offset: int,
    k_offset: int,
    backend: str,
) -> Tensor:
    """An operator of its own, so that backward gets the very layout that forward had."""
    patterns, shape = specs.unflatten(form, numbers, functions), (q.shape[2], k.shape[2])
    block = _backends.load(backend).pattern_block(q, k)
    return handles.make(_lowering.lower_cached(patterns, shape, block, (q_offset, k_offset)))


@_operator
def transposed(layout: Tensor) -> Tensor:
    return handles.make(_layout(layout).T._index)


@_operator
def common(left: Tensor, right: Tensor) -> Tensor:
    """The layout of a sum."""
    return handles.make(_common(_layout(left), _layout(right))._index)


for _makes_handle in (lower, transposed, common):
    _makes_handle.register_fake(_fake_handle)


@_operator
def hidden_slots(layout: Tensor, sizes: List[int], device: torch.device) -> Tensor:
    """Bool `[blocks, height, width]`: the slots outside the mask."""
    nowhere = torch.zeros(sizes[3:], dtype=torch.bool, device=device)
    return blocks.fill_masked(nowhere, handles.resolve(layout), True)


@hidden_slots.register_fake
def _(layout: Tensor, sizes: List[int], device: torch.device) -> Tensor:
    return torch.empty(sizes[3:], dtype=torch.bool, device=device)


@_operator
def column_order(layout: Tensor, sizes: List[int], device: torch.device) -> Tensor:
    order = handles.resolve(layout).transposition.order
    return torch.tensor(order, dtype=torch.int64, device=device)


@column_order.register_fake
def _(layout: Tensor, sizes: List[int], device: torch.device) -> Tensor:
    return torch.empty(sizes[3], dtype=torch.int64, device=device)


@_operator
def from_dense(dense: Tensor, layout: Tensor, sizes: List[int]) -> Tensor:
    return _dispatch.from_dense(dense, _layout(layout))


@from_dense.register_fake
def _(dense: Tensor, layout: Tensor, sizes: List[int]) -> Tensor:
    return dense.new_empty((dense.shape[0], *sizes[3:]))


@_operator
def to_dense(values: Tensor, layout: Tensor, sizes: List[int]) -> Tensor:
    return blocks.scatter(values, handles.resolve(layout))


@to_dense.register_fake
def _(values: Tensor, layout: Tensor, sizes: List[int]) -> Tensor:
    return values.new_empty((values.shape[0], *sizes[:3]))


@_operator
def matmul(
    values: Tensor,
    dense: Tensor,
    layout: Tensor,
    sizes: List[int],
    backend: str,
    transpose: bool,
    dense_first: bool,
) -> Tensor:
    return _kernels(backend).matmul(values, handles.resolve(layout), dense, transpose, dense_first)


@matmul.register_fake
def _(
    values: Tensor,
    dense: Tensor,
    layout: Tensor,
    sizes: List[int],
    backend: str,
    transpose: bool,
    dense_first: bool,
) -> Tensor:
    shape = list(dense.shape)
    shape[3 if dense_first else 2] = sizes[1 if transpose == dense_first else 2]
    return dense.new_empty(shape)


@_operator
def sampled(a: Tensor, b: Tensor, layout: Tensor, sizes: List[int], backend: str) -> Tensor:
    return _kernels(backend).sampled(a, b, handles.resolve(layout))


@sampled.register_fake
def _(a: Tensor, b: Tensor, layout: Tensor, sizes: List[int], backend: str) -> Tensor:
    return a.new_empty((a.shape[0], *sizes[3:]))


@_operator
def softmax(values: Tensor, layout: Tensor, backend: str) -> Tensor:
    return _kernels(backend).softmax(values, handles.resolve(layout)).contiguous()


@_operator
def softmax_grad(probabilities: Tensor, grad: Tensor, layout: Tensor, backend: str) -> Tensor:
    return _kernels(backend).softmax_grad(probabilities, grad, handles.resolve(layout)).contiguous()


for _keeps_shape in (softmax, softmax_grad):
    _keeps_shape.register_fake(lambda values, *_: values.new_empty(values.shape))


@_operator
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Tensor,
    seed: Optional[Tensor],
    key_mask: Optional[Tensor],
    q_segments: Optional[Tensor],
    k_segments: Optional[Tensor],
    bias: Optional[Tensor],
    scale: float,
    dropout_p: float,
    learns_bias: bool,
    backend: str,
) -> Tuple[Tensor, Tensor]:
    options = AttentionOptions(scale, dropout_p, key_mask, q_segments, k_segments, bias)
    kernels = _kernels(backend, composed=learns_bias)
    return kernels.attention_forward(q, k, v, handles.resolve(layout), options, seed)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> Tuple[Tensor, Tensor]:
    rows = q.shape[:3]
    return q.new_empty((*rows, v.shape[3])), q.new_empty((*rows, 2), dtype=accumulator(q.dtype))


@_operator
def attention_backward(
    grad: Tensor,
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Tensor,
    seed: Optional[Tensor],
    key_mask: Optional[Tensor],
    q_segments: Optional[Tensor],
    k_segments: Optional[Tensor],
    bias: Optional[Tensor],
    scale: float,
    dropout_p: float,
    learns_bias: bool,
    backend: str,
) -> List[Tensor]:
    """The gradients of `q`, `k`, `v` and, if it is learnt, `bias`."""
    options = AttentionOptions(scale, dropout_p, key_mask, q_segments, k_segments, bias)
    arguments = grad, q, k, v, out, statistics, handles.resolve(layout), options, seed
    backward = _kernels(backend, composed=learns_bias).attention_backward
    grads = backward(*arguments, for_bias=True) if learns_bias else backward(*arguments)
    return [x.contiguous() for x in grads]


@attention_backward.register_fake
def _(grad: Tensor, out: Tensor, statistics: Tensor, *inputs: Any) -> List[Tensor]:
    q, k, v, *_, bias, _, _, learns_bias, _ = inputs
    return [x.new_empty(x.shape) for x in ((q, k, v, bias) if learns_bias else (q, k, v))]
