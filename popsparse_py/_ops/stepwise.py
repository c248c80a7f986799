"""Attention composed of the sampled product, softmax and the product, on any back end."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from .._backends.interface import AttentionOptions, accumulator
from .._backends.ipu.ops import zeros
from .._backends.portable import blocks, dropout
from .._index.index import BlockIndex
from ..layout import Layout
from .products import matmul, sampled
from .softmax import softmax


class _Folding:
    """How attention's samples and heads map to the steps' batch and groups.

    The heads are the groups if each has a mask of its own, and otherwise part of the batch.
    """

    def __init__(self, q: Tensor, index: BlockIndex) -> None:
        self.index = index
        self.batch, self.heads = q.shape[:2]
        self.shared_heads = self.heads // index.groups

    def fold(self, x: Tensor) -> Tensor:
        """`[B, H or Hkv, rows, n]` as the steps' `[batch, groups, rows, n]`."""
        _, own_heads, rows, n = x.shape
        x = x[:, :, None].expand(self.batch, own_heads, self.heads // own_heads, rows, n)
        return x.reshape(self.batch * self.shared_heads, self.index.groups, rows, n)

    def unfold(self, x: Tensor) -> Tensor:
        """The reverse, to `[B, H, rows, n]`."""
        return x.reshape(self.batch, self.heads, *x.shape[2:])

    def by_sample(self, values: Tensor) -> Tensor:
        """The steps' values as `[B, shared heads, blocks, height, width]`."""
        return values.reshape(self.batch, self.shared_heads, *values.shape[1:])

    def at_blocks(self, x: Tensor) -> Tensor:
        """`[B or 1, H or 1, Lq or 1, Lk or 1]` as values that broadcast with `by_sample`'s."""
        if self.index.groups > 1:
            return blocks.gather(x, self.index)[:, None]
        gathered = blocks.gather(x.flatten(0, 1)[:, None], self.index)
        return gathered.reshape(*x.shape[:2], *gathered.shape[1:])


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, options: AttentionOptions, backend: str
) -> Tensor:
    if backend == "ipu" and not layout.num_blocks:
        return zeros((*q.shape[:3], v.shape[3]), [q, k, v])
    dtype = q.dtype if backend == "ipu" else accumulator(q.dtype)  # of the two products
    folding = _Folding(q, layout._index)
    if options.key_mask is not None:
        hidden = ~options.key_mask[:, None, :, None]
        k, v = k.masked_fill(hidden, 0), v.masked_fill(hidden, 0)
    queries, keys, values = (folding.fold(x.to(dtype)) for x in (q, k, v))
    products = sampled(queries * options.scale, keys.transpose(2, 3), layout, backend)
    weights = softmax(_scores(products, folding, options), layout, backend).to(dtype)
    if options.dropout_p:
        weights = _drop(weights, folding, options)
    return folding.unfold(matmul(weights, values, layout, False, False, backend)).to(q.dtype)


def _scores(products: Tensor, folding: _Folding, options: AttentionOptions) -> Tensor:
    """Turns the scaled products into what softmax takes. Both are the steps' values."""
    if all(x is None for x in (options.bias, options.key_mask, options.q_segments)):
        return products
    # Half precision has too little range for a bias that stands in for a mask.
    scores = folding.by_sample(products.to(accumulator(products.dtype)))
    if options.bias is not None:
        # A broadcast bias sums many gradients, which half precision could not hold.
        bias = options.bias.to(scores.dtype) if options.learns_bias else options.bias
        scores = scores + folding.at_blocks(bias).to(scores.dtype)
    if options.key_mask is not None:
        hidden = ~folding.at_blocks(options.key_mask[:, None, None, :])
        scores = scores.masked_fill(hidden, -float("inf"))
    if options.q_segments is not None and options.k_segments is not None:
        of_queries = folding.at_blocks(options.q_segments[:, None, :, None])
        of_keys = folding.at_blocks(options.k_segments[:, None, None, :])
        scores = scores.masked_fill(of_queries != of_keys, -float("inf"))
    return scores.reshape(products.shape)


def _drop(weights: Tensor, folding: _Folding, options: AttentionOptions) -> Tensor:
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
