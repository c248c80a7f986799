"""Checks attention's arguments, and puts them in the form that the back ends take."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends.interface import AttentionOptions
from .._common import checks
from .._index import limits
from .._index.lowering import Offset
from .._torch import autograd, tracing
from .._torch.library import operator
from ..layout import Layout
from ..patterns import Pattern
from . import routing

_NO_OPTIONS = AttentionOptions()._asdict()  # torch 2.0 cannot compile a named tuple's defaults


class Sizes(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int


def sizes(q: Tensor, k: Tensor, v: Tensor) -> Sizes:
    checks.tensor("q", q)
    checks.tensor("k", k)
    checks.tensor("v", v)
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
        return Sizes(q_shape[0], q_shape[1], q_shape[2], k_shape[2])
    raise ValueError(f"{rule}, got q {tuple(q_shape)}, k {tuple(k_shape)} and v {tuple(v_shape)}")


def types(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.floating("q", q)
    checks.alike("k", k, "q", q)
    checks.alike("v", v, "q", q)


def mask(given: Any, sizes: Sizes) -> Layout | Sequence[Pattern]:
    if isinstance(given, Pattern):
        return (given,)
    if isinstance(given, Layout):
        if given.shape != (sizes.queries, sizes.keys):
            raise ValueError(
                f"mask must be a layout for {sizes.queries} queries and {sizes.keys} keys, "
                f"got shape {given.shape}"
            )
        if given.groups != 1 and given.groups != sizes.heads:
            raise ValueError(
                f"mask must have 1 group or one per head, {sizes.heads}, got {given.groups}"
            )
    elif not isinstance(given, (list, tuple)) or not all(isinstance(p, Pattern) for p in given):
        raise TypeError(
            f"mask must be a Layout, a Pattern or a list of patterns, got {type(given).__name__}; "
            "Layout.from_dense_mask converts a tensor"
        )
    elif len(given) != sizes.heads:
        raise ValueError(
            f"mask must list one pattern for each of {sizes.heads} heads, got {len(given)}"
        )
    return given


def offset(mask: Layout | Sequence[Pattern], sizes: Sizes, q_offset: Any, k_offset: Any) -> Offset:
    if isinstance(mask, Layout):
        if q_offset or k_offset:
            raise ValueError(
                f"a layout takes no offsets, got q_offset={q_offset} and k_offset={k_offset}: "
                "give them to Layout.from_pattern, or pass the pattern itself"
            )
        return Offset(0, 0)
    limit = limits.MAX_POSITION
    k_offset = checks.integer("k_offset", k_offset, -limit, limit)
    if q_offset is not None:
        return Offset(checks.integer("q_offset", q_offset, -limit, limit), k_offset)
    _, _, queries, keys = sizes
    if queries != keys and any(pattern._spec.name != "full" for pattern in mask):
        raise ValueError(
            f"q_offset is needed, as there are {queries} queries and {keys} keys: "
            f"pass q_offset={k_offset + keys - queries} to align their ends, as in decoding"
        )
    return Offset(k_offset, k_offset)


def options(
    q: Tensor, sizes: Sizes, scale: Any, key_mask: Any, segment_ids: Any, bias: Any, dropout_p: Any
) -> AttentionOptions:
    """Only what is given is looked at, which counts in a tiny call."""
    fields = dict(_NO_OPTIONS)
    fields["scale"] = max(q.shape[3], 1) ** -0.5 if scale is None else checks.real("scale", scale)
    if key_mask is not None:
        fields["key_mask"] = _key_mask(key_mask, q, sizes)
    if segment_ids is not None:
        fields["q_segments"], fields["k_segments"] = _segments(segment_ids, q, sizes)
    if bias is not None:
        fields["bias"] = _bias(bias, q, sizes)
        fields["learns_bias"] = bias.requires_grad and torch.is_grad_enabled()
    if type(dropout_p) is not float or dropout_p != 0:
        fields["dropout_p"] = checks.share("dropout_p", dropout_p)
        if dropout_p and not tracing.running_on_ipu():
            fields["seed"] = autograd.random_seed(q.device)
    return AttentionOptions(*fields.values())


def _per_token(name: str, value: Any, q: Tensor, length: int) -> None:
    checks.tensor(name, value)
    checks.same_device(name, value, "q", q)
    if value.shape != (q.shape[0], length):
        raise ValueError(f"{name} must have shape {(q.shape[0], length)}, got {tuple(value.shape)}")


def _key_mask(key_mask: Tensor, q: Tensor, sizes: Sizes) -> Tensor:
    _per_token("key_mask", key_mask, q, sizes.keys)
    if key_mask.dtype in checks.INTEGER_DTYPES:  # as tokenizers give it
        if routing.needs_detour():
            return routing.detour(_kept_keys, key_mask)
        return _kept_keys_operator(key_mask) if tracing.is_compiling() else _kept_keys(key_mask)
    if key_mask.dtype != torch.bool:
        raise TypeError(
            f"key_mask must be bool, True to keep, got {key_mask.dtype}; "
            "pass an additive mask as bias"
        )
    return key_mask


def _kept_keys(key_mask: Tensor) -> Tensor:
    """An additive mask, which has 0 where it keeps, would be read upside down."""
    if tracing.running_on_ipu():  # which cannot raise, and cannot compare narrower integers
        return key_mask.int() != 0
    fault = "key_mask must not be negative: 1 keeps and 0 hides; pass an additive mask as bias"
    values = tracing.values_of(key_mask)
    if values is None or not values.is_cpu:
        tracing.assert_in_graph((key_mask >= 0).all(), fault)
    else:
        with tracing.unwatched():
            if values.numel() and values.min() < 0:
                raise ValueError(fault)
    return key_mask != 0


@operator(lambda key_mask: key_mask.new_empty(key_mask.shape, dtype=torch.bool))
def _kept_keys_operator(key_mask: Tensor) -> Tensor:
    return _kept_keys(key_mask).contiguous()


def _segments(ids: Any, q: Tensor, sizes: Sizes) -> tuple[Tensor, Tensor]:
    if not isinstance(ids, (tuple, list)):
        if sizes.queries != sizes.keys:
            raise ValueError(
                f"segment_ids must be a pair, for the {sizes.queries} queries and the "
                f"{sizes.keys} keys, got a single one"
            )
        ids = ids, ids
    if len(ids) != 2:
        raise ValueError(f"segment_ids must be a tensor or a pair of them, got {len(ids)} items")
    for side, length in zip(ids, (sizes.queries, sizes.keys)):
        _per_token("segment_ids", side, q, length)
        if side.dtype not in checks.INTEGER_DTYPES:
            raise TypeError(f"segment_ids must hold integers, got {side.dtype}")
    of_queries, of_keys = ids
    if tracing.running_on_ipu():  # PopLibs cannot gather or compare narrower integers
        return of_queries.int(), of_keys.int()
    if of_queries.dtype != of_keys.dtype:
        return of_queries.long(), of_keys.long()
    return of_queries, of_keys


def _bias(bias: Tensor, q: Tensor, sizes: Sizes) -> Tensor:
    checks.tensor("bias", bias)
    checks.floating("bias", bias)
    checks.same_device("bias", bias, "q", q)
    shape = (1,) * (4 - bias.dim()) + tuple(bias.shape)
    if len(shape) > 4 or any(size != 1 and size != full for size, full in zip(shape, sizes)):
        raise ValueError(f"bias must broadcast to {tuple(sizes)}, got shape {tuple(bias.shape)}")
    compact = bias if tracing.running_on_ipu() else autograd.unexpanded(bias)
    return compact[(None,) * (4 - bias.dim())]
