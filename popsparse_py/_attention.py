"""The public `attention`: its checks, and the lowering of its mask."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from . import _autocast, _checks, _dispatch, _limits
from ._backends.interface import AttentionOptions
from ._checks import Pair
from .layout import Layout
from .patterns import Pattern


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Pattern | Sequence[Pattern],
    *,
    key_mask: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    q_offset: int | None = None,
    k_offset: int = 0,
) -> Tensor:
    """`softmax(q @ k.mT * scale + bias) @ v` over the kept elements only; `[B, H, Lq, Dv]`.

    A query that sees no key gives zeros and zero gradients.

    Args:
        q: `[B, H, Lq, D]`.
        k: `[B, Hkv, Lk, D]`, with `H` a multiple of `Hkv`.
        v: `[B, Hkv, Lk, Dv]`.
        mask: a pattern, a list of `H` patterns, or a layout of 1 or `H` groups.
        key_mask: bool `[B, Lk]`. Keys and values where it is False are ignored, even if NaN.
        segment_ids: integer `[B, L]` if `Lq == Lk`, or else a pair for queries and keys. A query
            sees only the keys of its own segment.
        bias: floats that broadcast to `[B, H, Lq, Lk]`; `-inf` masks.
        scale: `D ** -0.5` by default.
        dropout_p: applied whenever it is not zero, so pass 0 in evaluation.
        q_offset: the position of the first query, for patterns. Needed when `Lq != Lk`.
        k_offset: the position of the first key.
    """
    _checks.tensor("q", q)
    _checks.tensor("k", k)
    _checks.tensor("v", v)
    sizes = _check_shapes(q, k, v)
    dropout_p = _checks.real("dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must lie in [0, 1], got {dropout_p}")
    segments = (None, None) if segment_ids is None else _check_segments(segment_ids, q, sizes)
    options = AttentionOptions(
        max(q.shape[3], 1) ** -0.5 if scale is None else _checks.real("scale", scale),
        dropout_p,
        None if key_mask is None else _check_key_mask(key_mask, q, sizes),
        segments[0],
        segments[1],
        None if bias is None else _check_bias(bias, q, sizes),
    )
    if isinstance(mask, Layout):
        _check_layout(mask, sizes, q_offset, k_offset)
        return _autocast.run(_run, (q, k, v), mask, (0, 0), options)
    patterns = _check_patterns(mask, sizes[1])
    offset = _check_offsets(patterns, sizes, q_offset, k_offset)
    return _autocast.run(_run, (q, k, v), patterns, offset, options)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Layout | Sequence[Pattern],
    offset: Pair,
    options: AttentionOptions,
) -> Tensor:
    _checks.floating("q", q)
    _checks.alike("k", k, "q", q)
    _checks.alike("v", v, "q", q)
    return _dispatch.attention(q, k, v, mask, offset, options)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int, int]:
    """Returns `B, H, Lq, Lk`."""
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or len(v_shape) != 4:
        rule = "q, k and v must be [batch, heads, length, depth]"
    elif q_shape[0] != k_shape[0] or q_shape[3] != k_shape[3]:
        rule = "k must have the batch and depth of q"
    elif k_shape[0] != v_shape[0] or k_shape[1] != v_shape[1] or k_shape[2] != v_shape[2]:
        rule = "v must have the batch, heads and length of k"
    elif q_shape[1] == 0 or k_shape[1] == 0 or q_shape[1] % k_shape[1]:
        rule = "the heads of q must be a positive multiple of the heads of k"
    else:
        return q_shape[0], q_shape[1], q_shape[2], k_shape[2]
    raise ValueError(f"{rule}, got q {tuple(q_shape)}, k {tuple(k_shape)} and v {tuple(v_shape)}")


def _check_per_token(name: str, value: Any, q: Tensor, length: int) -> None:
    _checks.tensor(name, value)
    _checks.same_device(name, value, "q", q)
    if value.shape != (q.shape[0], length):
        raise ValueError(f"{name} must have shape {(q.shape[0], length)}, got {tuple(value.shape)}")


def _check_key_mask(key_mask: Tensor, q: Tensor, sizes: Sequence[int]) -> Tensor:
    _check_per_token("key_mask", key_mask, q, sizes[3])
    if key_mask.dtype in _checks.INTEGER_DTYPES:  # as tokenizers give it
        return key_mask != 0
    if key_mask.dtype != torch.bool:
        raise TypeError(
            f"key_mask must be bool, True to keep, got {key_mask.dtype}; "
            "pass an additive mask as bias"
        )
    return key_mask


def _check_segments(ids: Any, q: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    if not isinstance(ids, (tuple, list)):
        if sizes[2] != sizes[3]:
            raise ValueError(
                f"segment_ids must be a pair, for the {sizes[2]} queries and the {sizes[3]} keys, "
                "got a single one"
            )
        ids = ids, ids
    if len(ids) != 2:
        raise ValueError(f"segment_ids must be a tensor or a pair of them, got {len(ids)} items")
    for side, length in zip(ids, sizes[2:]):
        _check_per_token("segment_ids", side, q, length)
        if side.dtype not in _checks.INTEGER_DTYPES:
            raise TypeError(f"segment_ids must hold integers, got {side.dtype}")
    return (ids[0], ids[1]) if ids[0].dtype == ids[1].dtype else (ids[0].long(), ids[1].long())


def _check_bias(bias: Tensor, q: Tensor, sizes: Sequence[int]) -> Tensor:
    _checks.tensor("bias", bias)
    _checks.floating("bias", bias)
    _checks.same_device("bias", bias, "q", q)
    shape = (1,) * (4 - bias.dim()) + tuple(bias.shape)
    if len(shape) > 4 or any(size != 1 and size != full for size, full in zip(shape, sizes)):
        raise ValueError(f"bias must broadcast to {tuple(sizes)}, got shape {tuple(bias.shape)}")
    return bias.reshape(shape)


def _check_layout(layout: Layout, sizes: Sequence[int], q_offset: Any, k_offset: Any) -> None:
    _, heads, queries, keys = sizes
    if layout.shape != (queries, keys):
        raise ValueError(
            f"mask must be a layout for {queries} queries and {keys} keys, got shape {layout.shape}"
        )
    if layout.groups != 1 and layout.groups != heads:
        raise ValueError(f"mask must have 1 group or one per head, {heads}, got {layout.groups}")
    if q_offset or k_offset:
        raise ValueError(
            f"a layout takes no offsets, got q_offset={q_offset} and k_offset={k_offset}: "
            "give them to Layout.from_pattern, or pass the pattern itself"
        )


def _check_patterns(mask: Any, heads: int) -> Sequence[Pattern]:
    if isinstance(mask, Pattern):
        return (mask,)
    if not isinstance(mask, (list, tuple)) or not all(isinstance(p, Pattern) for p in mask):
        raise TypeError(
            f"mask must be a Layout, a Pattern or a list of patterns, got {type(mask).__name__}; "
            "Layout.from_dense_mask converts a tensor"
        )
    if len(mask) != heads:
        raise ValueError(f"mask must list one pattern for each of {heads} heads, got {len(mask)}")
    return mask


def _check_offsets(
    patterns: Sequence[Pattern], sizes: Sequence[int], q_offset: Any, k_offset: Any
) -> Pair:
    _, _, queries, keys = sizes
    k_offset = _checks.integer("k_offset", k_offset, -_limits.MAX_POSITION, _limits.MAX_POSITION)
    if q_offset is not None:
        limit = _limits.MAX_POSITION
        return _checks.integer("q_offset", q_offset, -limit, limit), k_offset
    if queries != keys and any(pattern._spec[0] != "full" for pattern in patterns):
        raise ValueError(
            f"q_offset is needed, as there are {queries} queries and {keys} keys: "
            f"pass q_offset={k_offset + keys - queries} to align their ends, as in decoding"
        )
    return k_offset, k_offset
