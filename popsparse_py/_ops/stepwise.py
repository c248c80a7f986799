"""Attention composed of the sampled product, softmax and the product, on any back end."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._backends.interface import Attended, AttentionOptions, accumulator
from .._backends.ipu.ops import require_elements, zeros
from .._backends.portable import blocks, dropout
from .._backends.portable.steps import logsumexp
from .._torch.tracing import running_on_ipu
from ..layout import Layout
from .folding import Folding
from .products import matmul, sampled
from .softmax import softmax

_MASKED = -float("inf")


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: AttentionOptions, backend: str
) -> Attended:
    if running_on_ipu():
        require_elements((*q.shape, v.shape[3]))
        if not layout.num_blocks:
            return _of_no_keys(q, k, v, options)
    dtype = q.dtype if backend == "ipu" else accumulator(q.dtype)  # of the two products
    folding = Folding(q, layout._index)
    if options.key_mask is not None:
        hidden = ~options.key_mask[:, None, :, None]
        k, v = (x.expand(folding.batch, -1, -1, -1).masked_fill(hidden, 0) for x in (k, v))
    queries, keys, values = (folding.fold(x.to(dtype)) for x in (q, k, v))
    scale = options.scale if options.scale_tensor is None else options.scale_tensor.to(dtype)
    products = sampled(queries * scale, keys.transpose(2, 3), layout, backend)
    scores = _scores(products, folding, options)
    weights = softmax(scores, layout, backend).to(dtype)
    if options.dropout_p:
        weights = _drop(weights, folding, options)
    out = folding.unfold(matmul(weights, values, layout, False, False, backend))
    if options.sinks is None and not options.returns_lse:
        return Attended(out.to(q.dtype), None, None)
    lse = folding.unfold(logsumexp(scores, layout._index))
    if options.sinks is not None:
        finite = lse.masked_fill(lse == _MASKED, 0)  # or a sink of -inf would give NaN
        out = out.to(lse.dtype) * torch.sigmoid(finite - options.sinks[:, None, None])
    return Attended(out.to(q.dtype), None, lse[..., 0] if options.returns_lse else None)


def _of_no_keys(q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Attended:
    out = zeros((*q.shape[:3], v.shape[3]), [q, k, v])
    lse = zeros(q.shape[:3], [q]).float() + _MASKED if options.returns_lse else None
    return Attended(out, None, lse)


def _scores(products: Tensor, folding: Folding, options: AttentionOptions) -> Tensor:
    """Turns the scaled products into what softmax takes. Both are the steps' values."""
    additions = options.relative_bias, options.bias, options.key_mask, options.q_segments
    if not options.softcap and all(x is None for x in additions):
        return products
    # Half precision has too little range for a bias that stands in for a mask.
    scores = folding.by_sample(products.to(accumulator(products.dtype)))
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.relative_bias is not None:
        scores = scores + _relative_bias(options.relative_bias, folding, options)
    if options.bias is not None:
        # A broadcast bias sums many gradients, which half precision could not hold.
        bias = options.bias.to(scores.dtype) if options.learns_bias else options.bias
        scores = scores + folding.at_blocks(bias).to(scores.dtype)
    if options.key_mask is not None:
        scores = scores.masked_fill(~folding.at_blocks(options.key_mask[:, None, None]), _MASKED)
    if options.q_segments is not None and options.k_segments is not None:
        of_queries = folding.at_blocks(options.q_segments[:, None, :, None])
        of_keys = folding.at_blocks(options.k_segments[:, None, None, :])
        scores = scores.masked_fill(of_queries != of_keys, _MASKED)
    return scores.reshape(products.shape)


def _relative_bias(table: Tensor, folding: Folding, options: AttentionOptions) -> Tensor:
    """It is looked up once for each diagonal of blocks."""
    reach, distances = table.shape[1] // 2, folding.distances() + int(options.distance)
    if options.distances is None:
        slots = blocks.constant(np.clip(distances, -reach, reach)[None] + reach, table)
    else:
        of_samples = blocks.constant(distances, table) + options.distances[:, None, None]
        slots = of_samples.clamp(-reach, reach) + reach
    found = table.index_select(1, slots.flatten()).reshape(table.shape[0], *slots.shape)
    return folding.along_diagonals(found.transpose(0, 1))


def _drop(weights: Tensor, folding: Folding, options: AttentionOptions) -> Tensor:
    if options.dropout_p == 1:  # which PopART's dropout refuses
        return weights * 0
    if options.seed is None:
        return functional.dropout(weights, options.dropout_p)
    queries, keys = folding.index.shape
    of_queries = dropout.query_codes(options.seed, (folding.batch, folding.heads, queries))
    of_keys = dropout.key_codes(options.seed, keys)
    dropped = dropout.drops(
        folding.at_blocks(of_queries[..., None]),
        folding.at_blocks(of_keys[None, None, None]),
        options.dropout_p,
    )
    survivors = folding.by_sample(weights).masked_fill(dropped, 0) / (1 - options.dropout_p)
    return survivors.reshape(weights.shape)
