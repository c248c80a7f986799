"""One custom op for a call that depends on its masks' values, under `torch.compile`.

So a new packing or padding compiles nothing. The backward pass recomputes the forward one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._compat import autocast, autograd
from ..._compat.custom_op import custom_op
from .. import _eviction
from .inputs import TENSORS, AttentionInputs, Window
from .registry import DENSE, REGISTERED

DENSE_LAYER = -1  # the number of a layer that the pattern leaves whole


def attend(x: AttentionInputs, name: str, layer_number: int) -> Tensor:
    if autocast.is_on_anywhere():
        query, key, value = autocast.cast(x.query, x.key, x.value)
        x = x._replace(query=query, key=key, value=value)
    q_slot = x.q_slot + torch.zeros((), dtype=torch.int64, device=x.query.device)
    seed = autograd.random_seed(x.query.device) if x.dropout_p else None
    # Dynamo refuses a function that is given one tensor twice.
    given: Any = *tuple(x)[:TENSORS], q_slot, seed
    tensors = [None if t is None else t.view_as(t) for t in given]
    numbers = [layer_number, x.k_slot, int(x.has_gaps), x.index_width, x.drafts, *x.window]
    rest = name, numbers, float(x.scale), float(x.softcap), float(x.dropout_p)
    return _Attend.apply(rest, *tensors)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, *tensors: Tensor | None) -> Tensor:
        ctx.rest = rest
        ctx.save_for_backward(*tensors)
        return _transformers_attention_operator(list(tensors), *rest)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad[1:]
        wanted = [n for n, needed in enumerate(needs) if needed]
        tensors = list(ctx.saved_tensors)
        grads = _transformers_attention_backward_operator(grad, wanted, tensors, *ctx.rest)
        by_place = dict(zip(wanted, grads))
        return None, *[by_place.get(n) for n in range(len(needs))]


def _run(tensors: list[Any], name: str, numbers: list[int], *floats: float) -> Tensor:
    *own, q_slot, seed = tensors
    layer_number, *integers, before, after, chunk = numbers
    x = AttentionInputs._make([*own, int(q_slot), *integers, Window(before, after, chunk), *floats])
    if x.documents is not None and (x.documents == x.documents[:, :1]).all():
        x = x._replace(documents=None)
    if x.has_gaps and x.key_mask is not None:  # as far as Dynamo could tell
        # A new view, since work is memoised on the mask, and Inductor reuses its buffers.
        x = x._replace(key_mask=x.key_mask.view_as(x.key_mask)).simplified()
    sparsity = DENSE if layer_number == DENSE_LAYER else REGISTERED[name].of_layer(layer_number)
    device = x.query.device
    devices = [device] * (device.type != "cpu")
    with torch.random.fork_rng(devices, seed is not None, device_type=device.type):
        if seed is not None:
            torch.manual_seed(int(seed))
        return _eviction.attend_checked(x, sparsity).contiguous()


def _empty_result(tensors: list[Any], *_: Any) -> Tensor:
    query, _, value = tensors[:3]
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


@custom_op(_empty_result)
def _transformers_attention_operator(
    tensors: list[Tensor | None],
    name: str,
    numbers: list[int],
    scale: float,
    softcap: float,
    dropout_p: float,
) -> Tensor:
    with torch.no_grad():
        return _run(tensors, name, numbers, scale, softcap, dropout_p)


def _empty_gradients(grad: Tensor, wanted: list[int], tensors: list[Any], *_: Any) -> list[Tensor]:
    return [tensors[n].new_empty(tensors[n].shape) for n in wanted]


@custom_op(_empty_gradients)
def _transformers_attention_backward_operator(
    grad: Tensor,
    wanted: list[int],
    tensors: list[Tensor | None],
    name: str,
    numbers: list[int],
    scale: float,
    softcap: float,
    dropout_p: float,
) -> list[Tensor]:
    with autograd.recording():
        inputs: list[Any] = [
            None if x is None else x.detach().requires_grad_(n in wanted)
            for n, x in enumerate(tensors)
        ]
        out = _run(inputs, name, numbers, scale, softcap, dropout_p)
        return [x.contiguous() for x in torch.autograd.grad(out, [inputs[n] for n in wanted], grad)]
