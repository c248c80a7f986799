"""Attention in plain torch ops, in which each block row of queries gathers its keys and values.

The blocks to gather are a selection's, or else the layout's. Chunks bound the memory of training.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..._compat import autocast
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions, acc_dtype
from . import blocks, non_finite, recompute, score_mods
from .kv_gather import ChunkGather, GatherPlan
from .program import Program
from .score_mods import MASKED

_DIFFERENTIABLE = ("scale_tensor", "relative_bias", "bias", "sinks")
_CONSTANT = ("distances", "key_mask", "q_segments", "k_segments", "block_indices", "seed")
_NO_TENSORS: Any = dict.fromkeys(_DIFFERENTIABLE + _CONSTANT)
_SMALLER_IN_CACHE, _LARGE_GRADIENT = 32, 2**21


def attend(
    index: BlockIndex,
    options: AttentionOptions,
    program: Program | None,
    is_traced: bool,
    isolates: bool,
    *qkv: Tensor,
) -> list[Tensor]:
    """The results of `score_mods.finish`. The batch and the layout must not be empty.

    With `isolates`, each chunk keeps NaN from crossing its masks. Otherwise the caller must.
    """
    dtype = qkv[0].dtype
    q, k, v = (recompute.upcast_for_grad(x).contiguous() for x in qkv) if is_traced else qkv
    operands = {"q": q, "k": k, "v": v, **_tensors(options, _DIFFERENTIABLE)}
    constants = _tensors(options, _CONSTANT)
    captured = {f"captured {n}": x for n, x in enumerate(program.tensors if program else ())}
    for name, x in captured.items():
        is_operand = x.is_floating_point() and non_finite.may_need_grad([x])
        (operands if is_operand else constants)[name] = x
    dtypes = {name: x.dtype for name, x in captured.items()}
    plan = GatherPlan(
        operands, index, options, is_traced, 1 if is_traced else _cost_of_score(program, q)
    )
    # `chunks` lives until the backward pass, for which only autograd may keep tensors.
    scalars = options._replace(**_NO_TENSORS) if constants or len(operands) > 3 else options
    bare, constant_names = program and program._replace(tensors=[]), list(constants)

    def chunks(*tensors: Any) -> Iterator[recompute.Chunk]:
        given = dict(zip(constant_names, tensors))
        own = _with_options(scalars, given)
        bind = functools.partial(_with_captured, bare, dtypes, given)
        codes = None if own.seed is None else score_mods.dropout_codes(own.seed, plan.sizes)
        for spec in plan.chunks:
            gather = ChunkGather(plan, spec, own)
            function = functools.partial(_attend_chunk, gather, own, bind, codes, isolates)
            inputs = [gather.index_into(name) for name in plan.shapes]
            yield recompute.Chunk(function, inputs, inputs[:1] * (1 + own.returns_lse))

    if is_traced:
        parts = [recompute.run_alone(x, operands.values()) for x in chunks(*constants.values())]
        out, *lse = (torch.cat(x, 2) for x in zip(*parts))
    # Upcasting a whole KV cache would take longer than recomputing a few of its keys.
    elif len(plan.chunks) == 1 and not (
        plan.skips_keys() and any(map(recompute.is_upcast_whole, (k, v)))
    ):
        (chunk,) = chunks(*constants.values())
        out, *lse = recompute.run_alone(chunk, operands.values())
    else:
        rows = q.shape[:3]
        results = [((*rows, v.shape[3]), q.dtype), ((*rows, 1), acc_dtype(q.dtype))]
        op = recompute.ChunkedOp(chunks, len(operands), results[: 1 + options.returns_lse])
        out, *lse = recompute.run(op, *operands.values(), *constants.values())
    return [x.contiguous() for x in (out.to(dtype), *lse)]


def _cost_of_score(program: Program | None, q: Tensor) -> int:
    """A `score_mod` makes more passes over the scores, so on a CPU its chunks are smaller.

    But each chunk makes a whole gradient of each captured tensor, so not if those are large.
    """
    if program is None:
        return 1
    trained = sum(x.numel() for x in program.tensors if non_finite.may_need_grad([x]))
    return program.width() * (_SMALLER_IN_CACHE if q.is_cpu and trained < _LARGE_GRADIENT else 1)


def _tensors(options: AttentionOptions, names: Sequence[str]) -> dict[str, Tensor]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _with_options(options: AttentionOptions, tensors: dict[str, Any]) -> AttentionOptions:
    own = {name: x for name, x in tensors.items() if name in _NO_TENSORS}
    return options._replace(**own) if own else options


def _with_captured(
    program: Program | None,
    dtypes: dict[str, torch.dtype],
    constants: dict[str, Tensor],
    operands: dict[str, Tensor],
) -> Program | None:
    """Gives a program its tensors back. Those that are operands have been upcast."""
    given = {**constants, **operands}
    return program and program._replace(tensors=[given[x].to(dtypes[x]) for x in dtypes])


def _attend_chunk(
    gather: ChunkGather,
    options: AttentionOptions,
    bind: Callable[[dict[str, Tensor]], Program | None],
    codes: tuple[Tensor, Tensor] | None,
    isolates: bool,
    *inputs: Tensor,
) -> Sequence[Tensor]:
    given: Any = dict(zip(gather.plan.shapes, inputs))
    q, k, v = given.pop("q"), given.pop("k"), given.pop("v")
    options = _with_options(options, given)
    run: Any = functools.partial(_attend, gather, options, bind(given), codes)
    needs_grad = non_finite.may_need_grad(inputs)
    # Even finite garbage could overflow in the backward pass.
    unused = gather.unused_keys(options.key_mask) if needs_grad or gather.plan.is_traced else None
    if unused is not None:
        k, v = (torch.where(unused.unsqueeze(-1), x.new_zeros(()), x) for x in (k, v))
    if isolates and (needs_grad or gather.can_branch):
        return non_finite.isolate(run, q, k, v)
    return run(q, k, v, isolates and (gather.holds_masked_keys or score_mods.may_mask(options)))


def _attend(
    gather: ChunkGather,
    options: AttentionOptions,
    program: Program | None,
    codes: tuple[Tensor, Tensor] | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    masks_nan: bool = False,
) -> list[Tensor]:
    """`masks_nan` does what `non_finite.isolate` does, for less, where no gradient is needed."""
    scale = options.scale if options.scale_tensor is None else options.scale_tensor
    with autocast.off(q):
        products = gather.multiply(gather.by_row(q * scale), k.transpose(3, 4))
    scores = gather.mask(score_mods.apply(products, gather, options, program, masks_nan))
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
            reached = gather.multiply(weights, is_bad.to(v.dtype)) > 0
            out = gather.multiply(weights, torch.where(is_bad, 0.0, v))
            out = out.masked_fill(reached, blocks.nan(out))
        else:
            out = gather.multiply(weights, v)
    out = gather.by_query(out)
    if options.sinks is None and not options.returns_lse:
        return [out]
    lse = gather.by_query((maxima + sums.log()).masked_fill(is_empty, MASKED))
    return score_mods.finish(out, lse, options, out.dtype)
