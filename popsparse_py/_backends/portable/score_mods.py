"""Soft caps, biases, masks, dropout and sinks, for attention in plain torch ops."""

from __future__ import annotations

import functools
import math
from typing import Protocol, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat import autocast
from ..interface import AttentionOptions, AttentionOutput, acc_dtype
from . import blocks, non_finite
from .program import KEY, QUERY, Program, without_gradient

MASKED = -float("inf")


class ScoreIndexer(Protocol):
    """Maps tensors to the way an implementation holds its scores. The results broadcast to them."""

    sizes: tuple[int, int, int, int]  # B, H, Lq and Lk

    def at(self, x: Tensor) -> Tensor:
        """The elements of `[B or 1, H or 1, Lq or 1, Lk or 1]`."""

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        """The entries of `relative_bias`."""

    def masked(self, like: Tensor) -> Tensor | None:
        """Bool: the slots that the layout or the selection masks, if any."""

    def kept_positions(self, queries: Tensor, keys: Tensor) -> Sequence[Tensor]:
        """The scores' queries and keys. In a trace, masked slots get those of a kept one.

        A trace cannot check an index, and PopART's gradient of `where` lets NaN through.
        """


def may_mask(options: AttentionOptions) -> bool:
    """Whether `apply` has a mask or a bias to apply."""
    tensors = options.relative_bias, options.bias, options.key_mask, options.q_segments
    return any(x is not None for x in tensors)


def apply(
    products: Tensor,
    indexer: ScoreIndexer,
    options: AttentionOptions,
    program: Program | None,
    masks_nan: bool = False,
) -> Tensor:
    """Turns scaled products into scores. With `masks_nan`, a bias of `-inf` also masks a NaN."""

    def add(bias: Tensor) -> Tensor:
        return (torch.where(bias == MASKED, 0.0, scores) if masks_nan else scores) + bias

    if program is None and not options.softcap and not may_mask(options):
        return products
    # Half precision has too little range for a bias that stands in for a mask.
    scores = products.to(acc_dtype(products.dtype))
    masks = _sample_masks(indexer, options)
    if program is not None:
        scores = _run(program, scores, indexer, masks)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    if options.relative_bias is not None:
        scores = add(indexer.relative(options.relative_bias, options))
    if options.bias is not None:
        # A broadcast bias sums many gradients, which half precision could not hold.
        bias = options.bias.to(scores.dtype) if options.bias_requires_grad else options.bias
        scores = add(indexer.at(bias).to(scores.dtype))
    for mask in masks:
        scores = scores.masked_fill(mask, MASKED)
    return scores


def _sample_masks(indexer: ScoreIndexer, options: AttentionOptions) -> list[Tensor]:
    masks = []
    if options.key_mask is not None:
        masks.append(~indexer.at(options.key_mask.unsqueeze(1).unsqueeze(2)))
    if options.q_segments is not None and options.k_segments is not None:
        of_queries = indexer.at(options.q_segments.unsqueeze(1).unsqueeze(3))
        of_keys = indexer.at(options.k_segments.unsqueeze(1).unsqueeze(2))
        masks.append(of_queries != of_keys)
    return masks


def _run(program: Program, scores: Tensor, indexer: ScoreIndexer, masks: list[Tensor]) -> Tensor:
    @functools.lru_cache(1)
    def masked() -> Tensor | None:
        found = [x for x in (indexer.masked(scores), *masks) if x is not None]
        return functools.reduce(torch.logical_or, found) if found else None

    positions = [
        indexer.at(blocks.arange(0, size, scores).view([-1 if n == axis else 1 for n in range(4)]))
        for axis, size in enumerate(indexer.sizes)
    ]
    if program.tensors and program.reads(QUERY) and program.reads(KEY):
        positions[2:] = indexer.kept_positions(*positions[2:])
    given = without_gradient(scores, masked()) if non_finite.may_need_grad([scores]) else scores
    with autocast.off(scores):
        return program.run([given, *positions], masked).to(scores.dtype).expand_as(scores)


def finish(out: Tensor, lse: Tensor, options: AttentionOptions, dtype: torch.dtype) -> list[Tensor]:
    """Applies the sinks, and returns `out`, and `lse` (`[B, H, Lq, 1]`) if it is asked for."""
    if options.sinks is not None:
        finite = lse.masked_fill(lse == MASKED, 0)  # or a sink of -inf would give NaN
        out = out.to(lse.dtype) * torch.sigmoid(finite - options.sinks[:, None, None])
    return [out.to(dtype), lse] if options.returns_lse else [out.to(dtype)]


def as_output(out: Tensor, lse: Tensor | None = None) -> AttentionOutput:
    """From the results of `finish`."""
    return AttentionOutput(out, None, None if lse is None else lse.select(3, 0))


# Dropout hashes the seed and each weight's position, exactly as the CPU kernels do. So a backward
# pass repeats it with no stored mask, no generator and no host sync. torch has no unsigned
# arithmetic, but its signed products wrap around in the same way.


def dropout(
    weights: Tensor,
    indexer: ScoreIndexer,
    options: AttentionOptions,
    codes: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The chunks of a call pass its `dropout_codes`, so that those are computed once."""
    if options.dropout_p == 1:  # which PopART's dropout refuses
        return weights * 0
    if options.seed is None:
        return functional.dropout(weights, options.dropout_p)
    of_queries, of_keys = map(indexer.at, codes or dropout_codes(options.seed, indexer.sizes))
    hashes = _mix(_mix(of_queries + of_keys, 16, 0x85EBCA6B), 13, 0xC2B2AE35)
    dropped = _shift_right(hashes, 1) < min(int(options.dropout_p * 2**31), 2**31 - 1)
    return weights.masked_fill(dropped, 0) / (1 - options.dropout_p)


def dropout_codes(seed: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """An int32 hash of each query and of each key, shaped for `ScoreIndexer.at`."""

    def codes(count: int, first: int) -> Tensor:
        numbers = 2 * torch.arange(count, device=seed.device) + first
        x = seed + numbers * _signed(0x9E3779B97F4A7C15, 64)
        return _shift_right(_mix(_mix(x, 30, 0xBF58476D1CE4E5B9), 27, 0x94D049BB133111EB), 32).int()

    return codes(math.prod(sizes[:3]), 0).view(*sizes[:3], 1), codes(sizes[3], 1)[None, None, None]


def _mix(x: Tensor, shift: int, factor: int) -> Tensor:
    return (x ^ _shift_right(x, shift)) * _signed(factor, 8 * x.element_size())


def _shift_right(x: Tensor, shift: int) -> Tensor:
    """A logical shift; torch's is arithmetic."""
    return x.bitwise_right_shift(shift) & (2 ** (8 * x.element_size() - shift) - 1)


def _signed(number: int, bits: int) -> int:
    return number - 2**bits if number >> (bits - 1) else number
