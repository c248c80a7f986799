"""Attention with any `score_mod`, chunk by chunk: SDDMM, the program, softmax and SpMM.

A chunk has whole rows, so the backward pass recomputes it from the inputs alone. The kernels read
no masked slot, so the program may give anything there.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._backends.interface import AttentionOptions, AttentionOutput, acc_dtype
from ...._backends.portable import score_mods
from ...._backends.portable.program import Lookup, Program
from ...._backends.portable.score_mods import MASKED
from ...._compat import autocast, autograd
from ...._layout.index import BlockIndex
from .chunks import Chunk, chunks


def covers(options: AttentionOptions, backend: str) -> bool:
    others = options.scale_tensor, options.sinks, options.block_indices
    has_others = options.softcap or options.dropout_p or any(x is not None for x in others)
    return backend == "cpu" and not (has_others or score_mods.may_mask(options))


def forward(
    kernels: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    program: Program,
) -> AttentionOutput:
    has_empty_rows = not np.diff(index.row_offsets).all()  # which no chunk writes
    out = (q.new_zeros if has_empty_rows else q.new_empty)(*q.shape[:3], v.shape[3])
    lse = _empty_rows(q) if options.returns_lse else None
    for chunk in chunks(q, k, index, program.width()):
        products = kernels.sddmm(chunk.queries(q) * options.scale, chunk.keys(k).mT, chunk.index)
        scores = _modify(program, chunk, products)
        weights = kernels.softmax(scores, chunk.index)
        chunk.set_queries(out, kernels.spmm(weights, chunk.index, chunk.keys(v), False, False))
        if lse is not None:
            # The largest weight is that of the largest score.
            maxima, largest = _maxima(chunk, scores), chunk.row_maxima(weights)
            chunk.set_queries(lse, torch.where(maxima == MASKED, MASKED, maxima - largest.log()))
    return AttentionOutput(out, None, None if lse is None else lse.squeeze_(3))


def backward(
    kernels: Any,
    operands: list[Tensor],
    index: BlockIndex,
    scale: float,
    program: Program,
    grad_outputs: list[Tensor],
    wanted: list[bool],
) -> list[Tensor]:
    """The gradients that are `wanted` among those of `q`, `k`, `v` and the captured tensors."""
    (q, k, v), (grad_out, *grad_lse) = operands, grad_outputs
    inputs = [*operands, *program.tensors]
    totals: list[Any] = [
        x.new_zeros(x.shape, dtype=acc_dtype(x.dtype)) if needed else None
        for x, needed in zip(inputs, wanted)
    ]
    grad_q, grad_k, grad_v, *of_captured = totals
    with autograd.recording():
        leaves = [x.detach().requires_grad_(y) for x, y in zip(program.tensors, wanted[3:])]
    program = program._replace(tensors=leaves)
    for chunk in chunks(q, k, index, program.width()):
        own, lookups = chunk.index, []  # type: ignore[var-annotated]
        queries, keys, grad = chunk.queries(q) * scale, chunk.keys(k), chunk.queries(grad_out)
        with autograd.recording():
            products = kernels.sddmm(queries, keys.mT, own).requires_grad_()
            scores = _modify(program, chunk, products, lookups)
        weights = kernels.softmax(scores, own)
        if grad_v is not None:
            chunk.add_to_keys(grad_v, kernels.spmm(weights, own, grad, True, False))
        if not scores.requires_grad:
            continue
        grad = kernels.softmax_grad(weights, kernels.sddmm(grad, chunk.keys(v).mT, own), own)
        if grad_lse:  # what flows back from an empty row's -inf may be NaN
            has_keys = chunk.row_maxima(weights) > 0
            of_rows = torch.where(has_keys, chunk.queries(grad_lse[0].unsqueeze(3)), 0.0)
            grad.addcmul_(weights, chunk.along_rows(of_rows))
        grad = _pull_back(scores, grad, products, leaves, lookups, of_captured)
        if grad is not None and grad_q is not None:
            chunk.set_queries(grad_q, kernels.spmm(grad, own, keys, False, False).mul_(scale))
        if grad is not None and grad_k is not None:
            chunk.add_to_keys(grad_k, kernels.spmm(grad, own, queries, True, False))
    return [total.to(x.dtype) for total, x in zip(totals, inputs) if total is not None]


def max_scores(
    kernels: Any, q: Tensor, k: Tensor, index: BlockIndex, scale: float, program: Program
) -> Tensor:
    """`[B, H, Lq]`, on any backend."""
    maxima = _empty_rows(q)
    for chunk in chunks(q, k, index, program.width()):
        with autocast.off(q):
            products = kernels.sddmm(chunk.queries(q) * scale, chunk.keys(k).mT, chunk.index)
        chunk.set_queries(maxima, _maxima(chunk, _modify(program, chunk, products)))
    return maxima.squeeze_(3)


def _empty_rows(q: Tensor) -> Tensor:
    return q.new_full((*q.shape[:3], 1), MASKED, dtype=acc_dtype(q.dtype))


def _modify(
    program: Program, chunk: Chunk, products: Tensor, lookups: list[Lookup] | None = None
) -> Tensor:
    given = chunk.by_head(products)
    with autocast.off(products):
        scores = program.run([given, *chunk.positions()], lambda: chunk.masked, lookups)
    return scores.to(products.dtype).expand(given.shape).flatten(0, 1)


def _maxima(chunk: Chunk, scores: Tensor) -> Tensor:
    masked = chunk.masked
    return chunk.row_maxima(scores if masked is None else torch.where(masked, MASKED, scores))


def _pull_back(
    scores: Tensor,
    grad: Tensor,
    products: Tensor,
    captured: list[Tensor],
    lookups: list[Lookup],
    totals: list[Any],
) -> Any:
    """Adds the captured tensors' gradients to `totals`. Returns that of `products`, or None."""
    places = [n for n, x in enumerate(captured) if x.requires_grad]
    leaves = [products, *[captured[n] for n in places], *[x.found for x in lookups]]
    of_products, *found = torch.autograd.grad(scores, leaves, grad, allow_unused=True)
    for n, part in zip(places, found):
        if part is not None:
            totals[n] += part
    for lookup, part in zip(lookups, found[len(places) :]):
        if part is not None:
            total = totals[lookup.captured]
            lookup.places.add(total, part.to(total.dtype))
    return of_products
