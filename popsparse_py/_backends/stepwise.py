"""Attention composed of a back end's sampled product, softmax and product."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .._index import BlockIndex
from . import blocks
from .interface import AttentionOptions, Steps, accumulator


def attention(
    steps: Steps,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index: BlockIndex,
    options: AttentionOptions,
    dtype: torch.dtype,
) -> Tensor:
    """The two products run in `dtype`."""
    batch, heads, queries, _ = q.shape
    # Heads are the groups of a per-head index, and otherwise part of the batch.
    shared_heads = heads // index.groups

    def operand(x: Tensor) -> Tensor:
        _, own_heads, length, depth = x.shape
        x = x.to(dtype)[:, :, None].expand(batch, own_heads, heads // own_heads, length, depth)
        return x.reshape(batch * shared_heads, index.groups, length, depth)

    if options.key_mask is not None:
        hidden = ~options.key_mask[:, None, :, None]
        k, v = k.masked_fill(hidden, 0), v.masked_fill(hidden, 0)
    scores = steps.sampled(operand(q) * options.scale, operand(k).transpose(2, 3), index)
    if any(x is not None for x in (options.bias, options.key_mask, options.q_segments)):
        # Half precision has too little range for a bias that stands in for a mask.
        by_sample = scores.to(accumulator(dtype)).reshape(batch, shared_heads, *scores.shape[1:])
        scores = _adjust(by_sample, index, options).reshape(scores.shape)
    weights = steps.softmax(scores, index).to(dtype)
    if options.dropout_p == 1:  # which PopART's dropout refuses
        weights = weights * 0
    elif options.dropout_p:
        weights = functional.dropout(weights, options.dropout_p)
    out = steps.matmul(weights, index, operand(v), False, False)
    return out.reshape(batch, heads, queries, v.shape[3]).to(q.dtype)


def _adjust(scores: Tensor, index: BlockIndex, options: AttentionOptions) -> Tensor:
    """Applies the bias and per-sample masks to `[B, shared heads, blocks, height, width]`."""

    def at_blocks(x: Tensor) -> Tensor:
        if index.groups > 1:
            return blocks.gather(x, index)[:, None]
        gathered = blocks.gather(x.flatten(0, 1)[:, None], index)
        return gathered.reshape(*x.shape[:2], *gathered.shape[1:])

    if options.bias is not None:
        # A broadcast bias sums many gradients, which half precision could not hold.
        bias = options.bias.to(scores.dtype) if options.bias.requires_grad else options.bias
        scores = scores + at_blocks(bias).to(scores.dtype)
    if options.key_mask is not None:
        scores = scores.masked_fill(~at_blocks(options.key_mask[:, None, None, :]), -float("inf"))
    if options.q_segments is not None and options.k_segments is not None:
        of_queries = at_blocks(options.q_segments[:, None, :, None])
        of_keys = at_blocks(options.k_segments[:, None, None, :])
        scores = scores.masked_fill(of_queries != of_keys, -float("inf"))
    return scores
