"""Runs plain torch ops piece by piece, and keeps nothing of a piece for the backward pass.

A job takes parts of its operands, and adds what it makes of them to parts of its results. Its
derivative is a job too, with the same pieces, so memory stays bounded at any order.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends.interface import acc_dtype
from .._compat import autograd, tracing


class Box:
    """A range of each leading dimension, and then, if given, distinct `rows` of the next."""

    overlaps = False

    def __init__(self, *ranges: range, rows: Tensor | None = None) -> None:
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
            if len(own) != x.shape[dim]:
                x = x.narrow(dim, own.start, len(own))
        return x


class Places:
    """An index for each leading dimension. They broadcast, and may name an entry many times."""

    overlaps = True

    def __init__(self, sizes: Sequence[int], indices: Sequence[Tensor]) -> None:
        self._indices, self._count, self._flat = tuple(indices), sizes[0], indices[0]
        for size, index in zip(sizes[1:], indices[1:]):
            self._count, self._flat = self._count * size, index.add(self._flat, alpha=size)

    def take(self, whole: Tensor) -> Tensor:
        if not whole.is_contiguous():  # such as a slice of a cache, which flattening would copy
            return whole[self._indices]
        rest = whole.shape[len(self._indices) :]
        found = whole.view(self._count, *rest).index_select(0, self._flat.reshape(-1))
        return found.view(*self._flat.shape, *rest)

    def add(self, whole: Tensor, part: Tensor) -> None:
        rest, flat = whole.shape[len(self._indices) :], self._flat.reshape(-1)
        whole.view(self._count, *rest).index_add_(0, flat, part.reshape(len(flat), *rest))


class Piece(NamedTuple):
    function: Callable[..., Sequence[Tensor]]  # from parts to parts, in `acc_dtype` dtypes
    operands: Sequence[Box | Places]
    results: Sequence[Box | Places]


@dataclasses.dataclass  # not a tuple, which `torch.func` would look inside
class Job:
    # From the constants: the other tensors that the pieces read, which transforms must see too.
    pieces: Callable[..., Iterable[Piece]]
    operands: int
    results: Sequence[tuple[Sequence[int], torch.dtype]]


def run(job: Job, *tensors: Tensor) -> Sequence[Tensor]:
    """On the operands, and then the constants."""
    # `is_grads_batched` would lose the graph of a function's results.
    is_batched = not tracing.under_transform() and any(map(autograd.is_batched, tensors))
    if tracing.follow_functions() and not is_batched:
        return _Recomputed.apply(job, *tensors)
    operands = map(_widened_to_learn, tensors[: job.operands])
    return _sum_of_pieces(job, *operands, *tensors[job.operands :])


def run_alone(piece: Piece, operands: Iterable[Tensor]) -> Sequence[Tensor]:
    """The wide results of a job's only piece, which autograd follows as usual."""
    return piece.function(*_parts(piece, map(_widened_to_learn, operands)))


def is_widened_whole(x: Tensor) -> bool:
    """Where autograd follows the pieces, as it would sum their gradients in half precision."""
    is_narrow = x.dtype is not acc_dtype(x.dtype)
    return is_narrow and torch.is_grad_enabled() and (x.requires_grad or tracing.under_transform())


def _widened_to_learn(x: Tensor) -> Tensor:
    return x.float() if is_widened_whole(x) else x


def _parts(piece: Piece, operands: Iterable[Tensor]) -> list[Tensor]:
    return [part.take(x).to(acc_dtype(x.dtype)) for part, x in zip(piece.operands, operands)]


def _sum_of_pieces(job: Job, *tensors: Tensor) -> tuple[Tensor, ...]:
    totals: list[Tensor] = []
    for piece in job.pieces(*tensors[job.operands :]):
        found = piece.function(*_parts(piece, tensors))
        if not totals:  # made from the results, so that under `vmap` they are mapped as those are
            totals = [
                x.new_zeros(shape, dtype=acc_dtype(dtype) if part.overlaps else dtype)
                for x, part, (shape, dtype) in zip(found, piece.results, job.results)
            ]
        for n, (part, total) in enumerate(zip(piece.results, totals)):
            part.add(total, found[n].to(total.dtype))
        del found  # before the next piece
    return tuple(total.to(dtype) for total, (_, dtype) in zip(totals, job.results))


class _Recomputed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return _sum_of_pieces(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.job = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        job, tensors = ctx.job, ctx.saved_tensors
        wanted = [n for n in range(job.operands) if ctx.needs_input_grad[1 + n]]

        def pieces(*constants: Tensor) -> Iterable[Piece]:
            for function, operands, results in job.pieces(*constants):
                pullback = functools.partial(_pullback, function, len(operands), wanted)
                yield Piece(pullback, [*operands, *results], [operands[n] for n in wanted])

        results = [(tensors[n].shape, tensors[n].dtype) for n in wanted]
        upstream = [x if autograd.is_batched(x) else autograd.materialised(x) for x in grads]
        derivative = Job(pieces, job.operands + len(grads), results)
        found = run(derivative, *tensors[: job.operands], *upstream, *tensors[job.operands :])
        by_place = dict(zip(wanted, found))
        return None, *map(by_place.get, range(len(tensors)))


def _pullback(
    function: Callable[..., Sequence[Tensor]], count: int, wanted: Sequence[int], *parts: Tensor
) -> Sequence[Tensor]:
    """The gradients `wanted`, from the function's `count` operands and its results' gradients."""
    operands, upstream = parts[:count], parts[count:]

    def of_wanted(*own: Tensor) -> tuple[Tensor, ...]:
        by_place = dict(zip(wanted, own))
        return tuple(function(*[by_place.get(n, x) for n, x in enumerate(operands)]))

    inputs = [operands[n] for n in wanted]
    if tracing.under_transform():
        return torch.func.vjp(of_wanted, *inputs)[1](upstream)
    # Not `torch.func` here, which refuses to run beside hooks on saved tensors.
    has_graph = torch.is_grad_enabled()
    with autograd.recording():
        inputs = [
            x.view_as(x) if has_graph and x.requires_grad else x.detach().requires_grad_()
            for x in inputs
        ]
        results = of_wanted(*inputs)
    used = [n for n, x in enumerate(results) if x.requires_grad]
    outputs, grads = [results[n] for n in used], [upstream[n] for n in used]
    found = torch.autograd.grad(outputs, inputs, grads, create_graph=has_graph, allow_unused=True)
    return [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, found)]
