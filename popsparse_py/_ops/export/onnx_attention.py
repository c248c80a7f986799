"""Attention under `full()` or a band, in ONNX: dense products, which work at any length."""

from __future__ import annotations

import functools
import operator
from typing import Sequence

import torch
from torch import Tensor

from ..._backends.interface import AttentionOptions, TopKConfig, acc_dtype
from ..._compat import tracing
from ..._layout.lowering import Spec
from ...layout import Layout
from ...patterns import Pattern
from ..attention.offsets import Offsets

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
    dtype, group = q.dtype, q.shape[1] // k.shape[1]
    q, k, v = (x.to(acc_dtype(dtype)) for x in (q, k, v))
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = q @ k.mT * (options.scale if options.scale_tensor is None else options.scale_tensor)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    conditions = _conditions(q, k, mask[0], starts, options)
    if not conditions:
        return (scores.softmax(3) @ v).to(dtype)
    # The masks become one addend, which the layers of a model share, and which is often small.
    kept = functools.reduce(operator.and_, conditions)
    attends = kept.to(q.dtype).amax(3, keepdim=True)
    bias = q.new_zeros(()) if options.bias is None else options.bias.to(q.dtype)
    addend = torch.where(kept, bias, torch.where(attends > 0, -torch.inf, 0.0))
    return ((scores + addend).softmax(3) @ v * attends).to(dtype)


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
