"""Runs plain torch ops chunk by chunk, and recomputes each chunk in the backward pass.

A `ChunkedOp` indexes its operands for each chunk, and adds the chunk's results into its own. Its
derivative is a `ChunkedOp` with the same chunks, so memory stays bounded at any order.
`torch.utils.checkpoint` would not do: `torch.func` refuses its saved-tensor hooks, and each chunk
would make a full-size gradient of the keys.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from ..._compat import autograd, tracing
from ..interface import acc_dtype
from .blocks import is_export_or_ipu_trace


class SliceIndex:
    """A range of each leading dimension, and then, if given, distinct `rows` of the next.

    None is the whole of a dimension. A dimension of size 1 broadcasts, and so is taken whole too.
    """

    overlaps = False

    def __init__(self, *ranges: range | None, rows: Tensor | None = None) -> None:
        self._ranges, self._rows = ranges, rows

    def take(self, whole: Tensor) -> Tensor:
        view = self._view(whole)
        return view if self._rows is None else view.index_select(len(self._ranges), self._rows)

    def add(self, whole: Tensor, part: Tensor) -> None:
        if self._rows is None:
            self._view(whole).add_(part)
        else:
            self._view(whole).index_add_(len(self._ranges), self._rows, part)

    def _view(self, x: Tensor) -> Tensor:
        for dim, own in enumerate(self._ranges):
            if own is not None and x.shape[dim] not in (1, len(own)):
                x = x.narrow(dim, own.start, len(own))
        return x


class GatherIndex:
    """An index for each leading dimension. They broadcast, and may name an entry many times."""

    overlaps = True

    def __init__(self, sizes: Sequence[int], indices: Sequence[Tensor]) -> None:
        self._indices, self._count, self._flat = tuple(indices), sizes[0], indices[0]
        for size, index in zip(sizes[1:], indices[1:]):
            self._count, self._flat = self._count * size, index.add(self._flat, alpha=size)

    def take(self, whole: Tensor) -> Tensor:
        # Flattening would copy a slice of a KV cache. But PopTorch cannot broadcast indices.
        if not (is_export_or_ipu_trace() or whole.is_contiguous()):
            return whole[self._indices]
        rest = whole.shape[len(self._indices) :]
        found = whole.reshape(self._count, *rest).index_select(0, self._flat.reshape(-1))
        return found.view(*self._flat.shape, *rest)

    def add(self, whole: Tensor, part: Tensor) -> None:
        rest, flat = whole.shape[len(self._indices) :], self._flat.reshape(-1)
        whole.view(self._count, *rest).index_add_(0, flat, part.reshape(len(flat), *rest))


class Chunk(NamedTuple):
    function: Callable[..., Sequence[Tensor]]  # on the indexed operands, in `acc_dtype`
    operands: Sequence[SliceIndex | GatherIndex]
    results: Sequence[SliceIndex | GatherIndex]


@dataclasses.dataclass  # not a tuple, which `torch.func` would look inside
class ChunkedOp:
    # Takes the constants: the other tensors that the chunks read, which transforms must see too.
    chunks: Callable[..., Iterable[Chunk]]
    operands: int
    results: Sequence[tuple[Sequence[int], torch.dtype]]


def run(op: ChunkedOp, *tensors: Tensor) -> Sequence[Tensor]:
    """`tensors` are the operands, and then the constants."""
    # `is_grads_batched` would lose the graph of a function's results.
    is_batched = not tracing.under_transform() and any(map(autograd.is_batched, tensors))
    if tracing.follow_functions() and not is_batched:
        return _Recomputed.apply(op, *tensors)
    operands = map(upcast_for_grad, tensors[: op.operands])
    return _sum_of_chunks(op, *operands, *tensors[op.operands :])


def run_alone(chunk: Chunk, operands: Iterable[Tensor]) -> Sequence[Tensor]:
    """The results, in `acc_dtype`, of an op's only chunk. Autograd follows it as usual."""
    return chunk.function(*_parts(chunk, map(upcast_for_grad, operands)))


def is_upcast_whole(x: Tensor) -> bool:
    """Whether plain autograd needs it upcast, or it would sum its gradients in half precision."""
    is_half = x.dtype is not acc_dtype(x.dtype)
    return is_half and torch.is_grad_enabled() and (x.requires_grad or tracing.under_transform())


def upcast_for_grad(x: Tensor) -> Tensor:
    return x.float() if is_upcast_whole(x) else x


def _parts(chunk: Chunk, operands: Iterable[Tensor]) -> list[Tensor]:
    return [part.take(x).to(acc_dtype(x.dtype)) for part, x in zip(chunk.operands, operands)]


def _sum_of_chunks(op: ChunkedOp, *tensors: Tensor) -> tuple[Tensor, ...]:
    totals: list[Tensor] = []
    for chunk in op.chunks(*tensors[op.operands :]):
        found = chunk.function(*_parts(chunk, tensors))
        if not totals:  # made from the results, so that `vmap` batches them alike
            totals = [
                x.new_zeros(shape, dtype=acc_dtype(dtype) if part.overlaps else dtype)
                for x, part, (shape, dtype) in zip(found, chunk.results, op.results)
            ]
        for n, (part, total) in enumerate(zip(chunk.results, totals)):
            part.add(total, found[n].to(total.dtype))
        del found  # before the next chunk
    return tuple(total.to(dtype) for total, (_, dtype) in zip(totals, op.results))


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return _sum_of_chunks(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.op = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        op, tensors = ctx.op, ctx.saved_tensors
        wanted = [n for n in range(op.operands) if ctx.needs_input_grad[1 + n]]

        def chunks(*constants: Tensor) -> Iterable[Chunk]:
            for function, operands, results in op.chunks(*constants):
                pullback = functools.partial(_pullback, function, len(operands), wanted)
                yield Chunk(pullback, [*operands, *results], [operands[n] for n in wanted])

        results = [(tensors[n].shape, tensors[n].dtype) for n in wanted]
        grad_outputs = map(autograd.materialized, grads)
        derivative = ChunkedOp(chunks, op.operands + len(grads), results)
        found = run(derivative, *tensors[: op.operands], *grad_outputs, *tensors[op.operands :])
        by_position = dict(zip(wanted, found))
        return None, *map(by_position.get, range(len(tensors)))


def _pullback(
    function: Callable[..., Sequence[Tensor]], count: int, wanted: Sequence[int], *parts: Tensor
) -> Sequence[Tensor]:
    """The gradients `wanted`, from the function's `count` operands and its results' gradients."""
    operands, grad_outputs = parts[:count], parts[count:]

    def of_wanted(*own: Tensor) -> tuple[Tensor, ...]:
        by_position = dict(zip(wanted, own))
        return tuple(function(*[by_position.get(n, x) for n, x in enumerate(operands)]))

    inputs = [operands[n] for n in wanted]
    if tracing.under_transform():
        return torch.func.vjp(of_wanted, *inputs)[1](grad_outputs)
    # Not `torch.func` here, which refuses to run beside hooks on saved tensors.
    has_graph = torch.is_grad_enabled()
    with autograd.recording():
        inputs = [
            x.view_as(x) if has_graph and x.requires_grad else x.detach().requires_grad_()
            for x in inputs
        ]
        results = of_wanted(*inputs)
    used = [n for n, x in enumerate(results) if x.requires_grad]
    outputs, grads = [results[n] for n in used], [grad_outputs[n] for n in used]
    found = torch.autograd.grad(outputs, inputs, grads, create_graph=has_graph, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found)]
