"""`attention`: checks the arguments, and picks the implementation."""

from __future__ import annotations

from typing import Any, Callable, Sequence

from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, TopKConfig
from ..._backends.portable.blocks import is_export_or_ipu_trace
from ..._backends.portable.program import KEY, QUERY
from ...layout import Layout
from ...patterns import Pattern
from ...selection import Selection, TopK
from .. import dispatch
from ..export import keep_kernels, onnx_attention
from ..topk.select import block_indices
from . import checks, function, layout_cache
from .offsets import Offsets, check_offsets
from .score_mod import function as modified
from .score_mod import trace


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Pattern | Sequence[Pattern],
    *,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    scale: float | Tensor | None = None,
    dropout_p: float = 0.0,
    q_offset: int | Tensor | None = None,
    k_offset: int | Tensor = 0,
    softcap: float | None = None,
    relative_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    select: Selection | TopK | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes `softmax(q @ k.mT * scale + bias) @ v` over the unmasked elements only.

    A score is scaled, passed through `score_mod`, capped, and then gets `relative_bias` and `bias`.
    All the arguments combine, and every tensor of floats gets a gradient. A query with no unmasked
    key gives zeros and zero gradients. A masked key or value has no effect, even if it is NaN or
    infinite.

    Args:
        q: Queries, `[B, H, Lq, D]`, in float32, float16, bfloat16 or float64, with any strides.
        k: Keys, `[B or 1, Hkv, Lk, D]`. For grouped-query attention (GQA), `H` is a multiple of
            `Hkv`. A batch of 1 serves every batch element.
        v: Values, `[B or 1, Hkv, Lk, Dv]`.
        mask: A pattern, a list of `H` patterns, or a layout of 1 or `H` groups. The last 64
            lowered patterns are cached, up to 128 MiB.
        key_mask: Bool or integer `[B, Lk]`, in which False or 0 masks a key.
        segment_ids: Integer `[B, L]` if `Lq == Lk`, or else a pair for queries and keys. A query
            attends only to the keys of its own segment.
        bias: Floats that broadcast to `[B, H, Lq, Lk]` without being expanded; `-inf` masks.
            One that requires grad makes the call store its unmasked scores.
        scale: A number, or a 0-d tensor. The default is `D ** -0.5`.
        dropout_p: The probability of dropping a weight. It always applies, so pass 0 in
            evaluation. The mask follows `torch.manual_seed`, alike on `cpu` and `portable`.
        q_offset: The position of the first query: a number, or integers `[B]`. Patterns,
            `relative_bias`, `TopK` and a `score_mod` that reads positions use it, and require it
            when `Lq != Lk`; `full()` does not. Otherwise the default is `k_offset`.
        k_offset: The position of the first key, in the same form.
        softcap: A positive `c`, which turns each score `s` into `c * tanh(s / c)`.
        relative_bias: Floats `[H or 1, 2R + 1]`. The score from position `i` to position `j`
            gets entry `R + clamp(j - i, -R, R)`.
        sinks: Floats `[H]`. `exp(sinks[h])` is added to the softmax denominator of each row.
        score_mod: `score_mod(score, batch, head, i, j)` gives the new score from position `i` to
            position `j`, as in FlexAttention. It is written for 0-d tensors, and may index the
            tensors that it captures, which get gradients.
        select: A `Selection`, or a `TopK` that makes one. Keys in other blocks are masked.
        return_lse: Whether to return the log-sum-exp too.

    Returns:
        `out`, `[B, H, Lq, Dv]`, or with `return_lse` the pair `(out, lse)`. `lse` is `[B, H, Lq]`,
            in float32 (float64 for float64): the natural log of each row's sum of `exp(score)`,
            before dropout and without `sinks`. It is differentiable, and `-inf` in an empty row.

    Raises:
        ValueError: If the shapes do not fit, if `q_offset` is missing, or if `key_mask` has a
            negative entry, as an additive mask would.
        TypeError: If an argument has the wrong type or dtype.

    Examples:
        With equal scores, each query averages the values in its window:

        >>> q = torch.zeros(1, 1, 4, 8)
        >>> v = torch.tensor([0.0, 2.0, 4.0, 6.0]).view(1, 1, 4, 1)
        >>> ps.attention(q, q, v, P.sliding_window(2)).flatten()
        tensor([0., 1., 3., 5.])

        A decoding step passes its position:

        >>> ps.attention(q[:, :, 3:], q, v, P.sliding_window(2), q_offset=3).flatten()
        tensor([5.])
    """
    q, k, v = checks.operands(q, k, v)
    mask = checks.mask(mask, q, k)
    if select is not None and not isinstance(select, (Selection, TopK)):
        raise TypeError(f"select must be a Selection or a TopK, got {type(select).__name__}")
    topk = select._config() if isinstance(select, TopK) else None
    needed = relative_bias is not None or topk is not None
    allowed = needed or select is not None or score_mod is not None
    starts = check_offsets(q_offset, k_offset, q, k, mask, needed, allowed)
    program = None if score_mod is None else trace.score_mod(score_mod, q, k, starts)
    if program is not None and q_offset is None and trace.reads(program, QUERY, KEY):
        check_offsets(q_offset, k_offset, q, k, mask, True, True)
    scoring = bias, scale, dropout_p, softcap, relative_bias, sinks
    options = checks.options(q, k, starts, key_mask, segment_ids, *scoring, return_lse)
    if key_mask is not None and is_export_or_ipu_trace():
        q = checks.nan_if_additive(q, key_mask)
    if isinstance(select, Selection):
        options = checks.with_selection(options, select._indices, select._block, q, k)
    return attend(q, k, v, mask, starts, options, topk, program)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern],
    starts: Offsets,
    options: AttentionOptions,
    topk: TopKConfig | None,
    program: trace.Traced | None,
) -> Tensor | tuple[Tensor, Tensor]:
    if dispatch.custom_ops_unavailable():
        return dispatch.call_outside_dynamo(attend, q, k, v, mask, starts, options, topk, program)
    backend = _backends.name_for(q)
    if backend == "portable" and program is None and keep_kernels.covers(mask, options, topk):
        return keep_kernels.attention(q, k, v, mask, starts, options, topk)
    if backend == "portable" and program is None and onnx_attention.covers(mask, options, topk):
        assert not isinstance(mask, Layout)
        return onnx_attention.attention(q, k, v, mask, starts, options)
    selects = topk is not None or options.block_indices is not None
    layout = layout_cache.lower(mask, q, k, starts, backend, selects)
    if topk is not None:
        masks = checks.Masks(options.key_mask, options.q_segments, options.k_segments)
        indices = block_indices(layout, backend, q, k, mask, masks, starts, topk, None)
        options = checks.with_selection(options, indices, (topk.height, topk.width), q, k)
    if options.block_indices is not None and is_export_or_ipu_trace():
        q = checks.nan_if_over_budget(q, options.block_indices)
    if program is not None:
        return modified.attention(layout, backend, q, k, v, options, program)
    return function.attend(layout, backend, q, k, v, options)
