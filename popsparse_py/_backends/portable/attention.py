"""Attention in plain torch ops, in which each block row of queries gathers its keys and values.

The blocks to gather are a selection's, or else the layout's. One softmax body serves two ways of
looking them up: `kv_gather`, whose chunks bound the memory of training, and `kv_gather_traced`,
which uses only the ops that PopTorch and ONNX have.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Iterator, Sequence, cast

import torch
from torch import Tensor

from ..._compat import autocast
from ..._layout import arithmetic
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions, acc_dtype
from . import non_finite, recompute, score_mods
from .kv_gather import ChunkGather, GatherPlan
from .kv_gather_traced import TracedGather
from .score_mods import MASKED

_DIFFERENTIABLE = ("scale_tensor", "relative_bias", "bias", "sinks")
_CONSTANT = ("distances", "key_mask", "q_segments", "k_segments", "block_indices", "seed")
_NO_TENSORS: Any = dict.fromkeys(_DIFFERENTIABLE + _CONSTANT)
_TRACED_CHUNK_ELEMENTS = 2**25


def chunked(
    index: BlockIndex, options: AttentionOptions, isolates: bool, q: Tensor, k: Tensor, v: Tensor
) -> list[Tensor]:
    """The results of `score_mods.finish`. The batch and the layout must not be empty.

    With `isolates`, each chunk keeps NaN from crossing its masks. Otherwise the caller must.
    """
    operands = {"q": q, "k": k, "v": v, **_tensors(options, _DIFFERENTIABLE)}
    constants = _tensors(options, _CONSTANT)
    plan = GatherPlan(operands, index, options)
    # `chunks` lives until the backward pass, for which only autograd may keep tensors.
    scalars = options._replace(**_NO_TENSORS) if constants or len(operands) > 3 else options
    constant_names = list(constants)

    def chunks(*tensors: Any) -> Iterator[recompute.Chunk]:
        own = scalars._replace(**dict(zip(constant_names, tensors))) if tensors else scalars
        codes = None if own.seed is None else score_mods.dropout_codes(own.seed, plan.sizes)
        for spec in plan.chunks:
            gather = ChunkGather(plan, spec, own)
            function = functools.partial(_attend_chunk, gather, own, codes, isolates)
            inputs = [gather.index_into(name) for name in plan.shapes]
            yield recompute.Chunk(function, inputs, inputs[:1] * (1 + own.returns_lse))

    # Upcasting a whole KV cache would take longer than recomputing a few of its keys.
    if len(plan.chunks) == 1 and not (
        plan.skips_keys() and any(map(recompute.is_upcast_whole, (k, v)))
    ):
        (chunk,) = chunks(*constants.values())
        out, *lse = recompute.run_alone(chunk, operands.values())
    else:
        rows = q.shape[:3]
        results = [((*rows, v.shape[3]), q.dtype), ((*rows, 1), acc_dtype(q.dtype))]
        op = recompute.ChunkedOp(chunks, len(operands), results[: 1 + options.returns_lse])
        out, *lse = recompute.run(op, *operands.values(), *constants.values())
    return [x.contiguous() for x in (out.to(q.dtype), *lse)]


def traced(
    index: BlockIndex, options: AttentionOptions, q: Tensor, k: Tensor, v: Tensor
) -> list[Tensor]:
    """As `chunked`, for PopTorch and exports. There must be block indices."""
    (batch, heads, queries, head_dim), keys = q.shape, k.shape[2]
    indices = cast(Tensor, options.block_indices)
    height, width = min(options.q_block_size, queries), min(options.kv_block_size, keys)
    groups, gathered = max(indices.shape[1], k.shape[1]), indices.shape[3] * width
    per_row = gathered * (groups * head_dim + heads * height) + index.groups * height * keys
    # An export with a dynamic batch has the same chunks at every size.
    per_row *= 1 if isinstance(batch, torch.SymInt) else batch
    step = max(1, _TRACED_CHUNK_ELEMENTS // per_row)
    wide_q, k, v, parts = q.to(acc_dtype(q.dtype)), k.contiguous(), v.contiguous(), []
    for rows in arithmetic.slices(indices.shape[2], step):
        own = slice(rows.start * height, min(rows.stop * height, queries))
        gather = TracedGather(index, indices[:, :, rows], own, (height, width), groups, q, keys)
        kv = [gather.rows_of(x, options.key_mask).to(wide_q.dtype) for x in (k, v)]
        parts.append(_attend(gather, options, None, wide_q[:, :, own], *kv))
    out, *lse = (torch.cat(x, 2) for x in zip(*parts))
    return [out.to(q.dtype), *lse]


def _tensors(options: AttentionOptions, names: Sequence[str]) -> dict[str, Tensor]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _attend_chunk(
    gather: ChunkGather,
    options: AttentionOptions,
    codes: tuple[Tensor, Tensor] | None,
    isolates: bool,
    *inputs: Tensor,
) -> Sequence[Tensor]:
    given: Any = dict(zip(gather.plan.shapes, inputs))
    q, k, v = given.pop("q"), given.pop("k"), given.pop("v")
    options = options._replace(**given) if given else options
    attend: Any = functools.partial(_attend, gather, options, codes)
    needs_grad = non_finite.may_need_grad(inputs)
    unused = gather.unused_keys(options.key_mask, len(k)) if needs_grad else None
    if unused is not None:  # even finite garbage could overflow in the backward pass
        k, v = (torch.where(unused.unsqueeze(-1), 0.0, x) for x in (k, v))
    if isolates and (needs_grad or gather.can_branch):
        return non_finite.isolate(attend, q, k, v)
    return attend(q, k, v, isolates and (gather.holds_masked_keys or score_mods.may_mask(options)))


def _attend(
    gather: ChunkGather | TracedGather,
    options: AttentionOptions,
    codes: tuple[Tensor, Tensor] | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks_nan: bool = False,
) -> list[Tensor]:
    """`masks_nan` does what `non_finite.isolate` does, for less, where no gradient is needed."""
    scale = options.scale if options.scale_tensor is None else options.scale_tensor
    with autocast.off(q):
        products = gather.multiply_keys(q * scale, k)
    scores = gather.mask(score_mods.apply(products, gather, options, masks_nan))
    # The lowest finite maximum avoids inf - inf in an empty row.
    maxima = scores.detach().amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    weights = (scores - maxima).exp()
    sums = weights.sum(-1, keepdim=True)
    is_empty = sums == 0
    sums = sums.masked_fill(is_empty, 1)
    weights = weights / sums  # before the product, so that its rounding cancels in the gradient
    if options.dropout_p:
        weights = score_mods.dropout(weights, gather, options, codes)
    with autocast.off(q):
        if masks_nan:
            is_bad = non_finite.bad_rows(v)
            reached = gather.multiply_values(weights, is_bad.to(v.dtype)) > 0
            out = gather.multiply_values(weights, torch.where(is_bad, 0.0, v))
            out = out.masked_fill(reached, math.nan)
        else:
            out = gather.multiply_values(weights, v)
    if options.sinks is None and not options.returns_lse:
        return [out]
    lse = gather.by_query((maxima + sums.log()).masked_fill(is_empty, MASKED))
    return score_mods.finish(out, lse, options, out.dtype)
