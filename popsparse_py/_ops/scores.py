"""Where attention in plain torch ops turns products into scores, and acts on their weights."""

from __future__ import annotations

from typing import Protocol, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._backends.interface import AttentionOptions, AttentionOutput, acc_dtype
from .._backends.portable import dropout

MASKED = -float("inf")


class Slots(Protocol):
    """Where the scores lie. Both methods give tensors that broadcast with them."""

    sizes: tuple[int, int, int, int]  # B, H, Lq and Lk

    def at(self, x: Tensor) -> Tensor:
        """The elements of `[B or 1, H or 1, Lq or 1, Lk or 1]`."""

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        """The entries of `relative_bias`."""


def from_products(products: Tensor, slots: Slots, options: AttentionOptions) -> Tensor:
    """The products have been scaled."""
    additions = options.relative_bias, options.bias, options.key_mask, options.q_segments
    if not options.softcap and all(x is None for x in additions):
        return products
    # Half precision has too little range for a bias that stands in for a mask.
    scores = products.to(acc_dtype(products.dtype))
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.relative_bias is not None:
        scores = scores + slots.relative(options.relative_bias, options)
    if options.bias is not None:
        # A broadcast bias sums many gradients, which half precision could not hold.
        bias = options.bias.to(scores.dtype) if options.bias_requires_grad else options.bias
        scores = scores + slots.at(bias).to(scores.dtype)
    if options.key_mask is not None:
        scores = scores.masked_fill(~slots.at(options.key_mask[:, None, None]), MASKED)
    if options.q_segments is not None and options.k_segments is not None:
        of_queries = slots.at(options.q_segments[:, None, :, None])
        of_keys = slots.at(options.k_segments[:, None, None, :])
        scores = scores.masked_fill(of_queries != of_keys, MASKED)
    return scores


def dropout_codes(seed: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Those of all queries and of all keys, shaped for `Slots.at`."""
    of_queries, of_keys = dropout.query_codes(seed, sizes[:3]), dropout.key_codes(seed, sizes[3])
    return of_queries[..., None], of_keys[None, None, None]


def drop(
    weights: Tensor,
    slots: Slots,
    options: AttentionOptions,
    codes: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The pieces of a call pass its `dropout_codes`, so that those are made once."""
    if options.dropout_p == 1:  # which PopART's dropout refuses
        return weights * 0
    if options.seed is None:
        return functional.dropout(weights, options.dropout_p)
    of_queries, of_keys = map(slots.at, codes or dropout_codes(options.seed, slots.sizes))
    dropped = dropout.drops(of_queries, of_keys, options.dropout_p)
    return weights.masked_fill(dropped, 0) / (1 - options.dropout_p)


def finish(
    out: Tensor, lse: Tensor, options: AttentionOptions, dtype: torch.dtype
) -> AttentionOutput:
    """Applies the sinks. `lse` is `[B, H, Lq, 1]`."""
    if options.sinks is not None:
        finite = lse.masked_fill(lse == MASKED, 0)  # or a sink of -inf would give NaN
        out = out.to(lse.dtype) * torch.sigmoid(finite - options.sinks[:, None, None])
    return AttentionOutput(out.to(dtype), None, lse[..., 0] if options.returns_lse else None)
