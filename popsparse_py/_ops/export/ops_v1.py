"""The custom ops that saved programs call (docs/deployment.md). `keep_kernels` emits them.

Their schemas and meanings never change. A new need gets a last argument with a default, or the next
version beside this one. Each argument may come from a damaged file, so all are checked, and each
result has the sizes that its fake kernel promises, on which a compiled program relies.
"""

from __future__ import annotations

import functools
import json
from typing import Any

from torch import Tensor

from ..._backends.interface import acc_dtype
from ..._compat import autocast
from ..._compat.custom_op import stored_custom_op
from ..._utils import checks
from ...selection import Selection, TopK
from .. import int8_linear, matmul
from ..attention.api import attention
from ..softmax import softmax
from ..topk.select import fake_indices
from .mask_args import read_layout, read_patterns

# A layout, or else patterns. Offsets in tensors take the place of the numbers.
_MASK_ARGUMENTS = (
    "Tensor? layout, str patterns, SymInt q_offset, SymInt k_offset, Tensor? q_offsets, "
    "Tensor? k_offsets, Tensor? key_mask, Tensor? q_segments, Tensor? k_segments"
)


@stored_custom_op(
    "matmul_v1(Tensor values, Tensor dense, Tensor layout, int outer, bool transpose, "
    "bool dense_first) -> Tensor",
    matmul.fake_spmm,
)
def _matmul_v1(
    values: Tensor, dense: Tensor, stored: Tensor, outer: int, transpose: bool, dense_first: bool
) -> Tensor:
    layout = read_layout(stored)
    values, dense = _factors(values, dense)
    batch, groups, rows, cols = dense.shape
    inner = cols if dense_first else rows
    shape = (outer, inner) if transpose == dense_first else (inner, outer)
    _require_fit("the dense operand", (groups, *shape), (layout.groups, *layout.shape))
    _require_fit("the values", values.shape, (batch, layout.num_blocks, *layout.block))
    return matmul.spmm(values, dense, layout, transpose, dense_first)


@stored_custom_op(
    "sampled_v1(Tensor a, Tensor b, Tensor layout, int blocks, int height, int width) -> Tensor",
    lambda a, b, layout, *sizes: a.new_empty((a.shape[0], *sizes)),
)
def _sampled_v1(a: Tensor, b: Tensor, stored: Tensor, *sizes: int) -> Tensor:
    layout = read_layout(stored)
    a, b = _factors(a, b)
    (batch, _, _, inner), (rows, cols) = a.shape, layout.shape
    _require_fit("a", a.shape, (batch, layout.groups, rows, inner))
    _require_fit("b", b.shape, (batch, layout.groups, inner, cols))
    _require_fit("the values", sizes, (layout.num_blocks, *layout.block))
    return matmul.sddmm(a, b, layout).contiguous()


@stored_custom_op(
    "softmax_v1(Tensor values, Tensor layout) -> Tensor",
    lambda values, layout: values.new_empty(values.shape),
)
def _softmax_v1(values: Tensor, stored: Tensor) -> Tensor:
    layout = read_layout(stored)
    checks.floating("values", values)
    _require_fit("the values", values.shape[1:], (layout.num_blocks, *layout.block))
    return softmax(values, layout).contiguous()


@stored_custom_op(
    "quantized_linear_v1(Tensor input, Tensor weight, Tensor scale, Tensor? bias, Tensor layout) "
    "-> Tensor",
    lambda input, weight, scale, bias, layout: input.new_empty((*input.shape[:-1], *scale.shape)),
)
def _quantized_linear_v1(
    input: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, stored: Tensor
) -> Tensor:
    layout = read_layout(stored)
    _require_fit("the scales", (1, *scale.shape), (layout.groups, layout.shape[0]))
    return int8_linear.quantized_linear(weight, scale, bias, input, layout)


def _empty_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    rows, return_lse = q.shape[:3], rest[-1]
    lse = [q.new_empty(rows, dtype=acc_dtype(q.dtype))] if return_lse else []
    return [q.new_empty((*rows, v.shape[3])), *lse]


@stored_custom_op(
    f"attention_v1(Tensor q, Tensor k, Tensor v, {_MASK_ARGUMENTS}, str rule, Tensor? indices, "
    "int height, int width, float scale, Tensor? scale_tensor, float softcap, "
    "Tensor? relative_bias, Tensor? bias, Tensor? sinks, bool return_lse) -> Tensor[]",
    _empty_attention,
)
def _attention_v1(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    """Returns `[out]` or `[out, lse]`. An empty `rule` and a `softcap` of 0 mean none."""
    *masks, rule, indices, height, width = rest[:-7]
    scale, scale_tensor, softcap, relative_bias, bias, sinks, return_lse = rest[-7:]
    selection = None if indices is None else Selection(indices, (height, width))
    results = attention(
        q,
        k,
        v,
        **_keywords(*masks),
        select=_read_rule(rule) if rule else selection,
        scale=scale if scale_tensor is None else scale_tensor,
        softcap=softcap or None,
        relative_bias=relative_bias,
        bias=bias,
        sinks=sinks,
        return_lse=return_lse,
    )
    return [x.contiguous() for x in (results if return_lse else [results])]


@functools.lru_cache(256)
def _read_rule(text: str) -> TopK:
    try:
        return TopK(**json.loads(text))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"the program's rule is corrupt: {error}") from None


@stored_custom_op(
    f"choose_v1(Tensor q, Tensor k, {_MASK_ARGUMENTS}, str rule) -> Tensor",
    lambda q, k, *rest: fake_indices(q, k, _read_rule(rest[-1])._config()),
)
def _choose_v1(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    *masks, rule = rest
    return _read_rule(rule).choose(q, k, **_keywords(*masks)).indices.contiguous()


def _keywords(layout: Tensor | None, patterns: str, *rest: Any) -> dict[str, Any]:
    """From `_MASK_ARGUMENTS` to those of `attention` and `TopK.choose`."""
    q_offset, k_offset, q_offsets, k_offsets, key_mask, q_segments, k_segments = rest
    has_segments = q_segments is not None or k_segments is not None
    return {
        "mask": read_patterns(patterns) if layout is None else read_layout(layout),
        "q_offset": q_offset if q_offsets is None else q_offsets,
        "k_offset": k_offset if k_offsets is None else k_offsets,
        "key_mask": key_mask,
        "segment_ids": (q_segments, k_segments) if has_segments else None,
    }


def _factors(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    if autocast.is_on_anywhere():
        first, second = autocast.cast(first, second)
    checks.floating("a factor", first)
    checks.alike("a factor", second, "the other", first)
    if first.dim() != 4 or second.dim() != 4:
        raise ValueError(f"factors must have 4 dimensions, got {first.dim()} and {second.dim()}")
    return first, second


def _require_fit(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise ValueError(
            f"a layout in this program does not fit {name}: it needs the sizes {wanted}, "
            f"got {tuple(found)}"
        )
