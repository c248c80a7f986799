"""Attention under `full()` or a band, in ONNX: dense products, which work at any length."""

from __future__ import annotations

import functools
import operator
from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..._backends.interface import AttentionOptions, TopKConfig, acc_dtype
from ..._compat import tracing
from ..._layout.lowering import Spec
from ...layout import Layout
from ...patterns import Pattern
from ..attention.offsets import Offsets
from . import onnx_target

_COVERED_OPTIONS = {
    *("scale", "scale_tensor", "softcap", "bias", "bias_requires_grad"),
    *("key_mask", "q_segments", "k_segments", "distance"),
}


def covers(
    mask: Layout | Sequence[Pattern], options: AttentionOptions, topk: TopKConfig | None
) -> bool:
    if not tracing.is_exporting_onnx() or isinstance(mask, Layout) or topk is not None:
        return False
    for name, value, default in zip(options._fields, options, AttentionOptions()):
        if name not in _COVERED_OPTIONS and (isinstance(value, Tensor) or value != default):
            return False
    return len(mask) == 1 and _reach(mask[0]._spec) is not None


def _reach(spec: Spec) -> tuple[int, ...] | None:
    """The arguments of an equal `band`, where the name tells that there is one."""
    return {"full": (-1, -1), "causal": (-1, 0), "band": spec.arguments}.get(spec.name)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sequence[Pattern],
    starts: Offsets,
    options: AttentionOptions,
) -> Tensor:
    dtype, conditions = q.dtype, _conditions(q, k, mask[0], starts, options)
    q, k, v = (x.to(acc_dtype(dtype)) for x in (q, k, v))
    if not conditions:
        return _softmax_attention(q, k, v, None, options).to(dtype)
    # The masks become one addend, which the layers of a model share.
    kept = functools.reduce(operator.and_, conditions)
    has_keys = kept.to(q.dtype).amax(3, keepdim=True)
    bias = q.new_zeros(()) if options.bias is None else options.bias.to(q.dtype)
    addend = torch.where(kept, bias, torch.where(has_keys > 0, -torch.inf, 0.0))
    out = _softmax_attention(q, k, v, addend, options)
    # Token by token, as a model wants its result, so that the transpositions cancel.
    return (out.transpose(1, 2) * has_keys.transpose(1, 2)).transpose(1, 2).to(dtype)


def _softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, addend: Tensor | None, options: AttentionOptions
) -> Tensor:
    group = q.shape[1] // k.shape[1]
    is_plain = options.scale_tensor is None and not options.softcap and q.dtype is torch.float32
    # Without the operator, the exporter's form of `sdpa` makes two more passes over the scores.
    if onnx_target.has_attention() and is_plain and options.scale > 0:
        if tracing.is_one(k.shape[0]):
            k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
        addend = None if addend is None else addend.expand(-1, -1, q.shape[2], k.shape[2])
        return functional.scaled_dot_product_attention(
            q, k, v, addend, scale=options.scale, enable_gqa=group > 1
        )
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = q @ k.mT * (options.scale if options.scale_tensor is None else options.scale_tensor)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    return (scores if addend is None else scores + addend).softmax(3) @ v


def _conditions(
    q: Tensor, k: Tensor, pattern: Pattern, starts: Offsets, options: AttentionOptions
) -> list[Tensor]:
    """What must hold for a query to see a key. Each broadcasts to `[B, H, Lq, Lk]`."""
    found = []
    lower, upper = _reach(pattern._spec) or ()
    if (lower, upper) != (-1, -1):
        rows = _positions(q, starts.q_offset, starts.q_offsets)[:, None, :, None]
        cols = _positions(k, starts.k_offset, starts.k_offsets)[:, None, None, :]
        found += [rows - cols <= lower] if lower != -1 else []
        found += [cols - rows <= upper] if upper != -1 else []
    if options.key_mask is not None:
        found.append(options.key_mask[:, None, None, :])
    if options.q_segments is not None and options.k_segments is not None:
        found.append(options.q_segments[:, None, :, None] == options.k_segments[:, None, None, :])
    if options.bias is not None:
        found.append(options.bias != -torch.inf)
    return found


def _positions(x: Tensor, offset: int, offsets: Tensor | None) -> Tensor:
    """`[B or 1, length]`."""
    steps = torch.arange(x.shape[2], device=x.device)[None]
    return steps + (offset if offsets is None else offsets.to(x.device)[:, None])
