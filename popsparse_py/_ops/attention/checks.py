"""Checks attention's arguments, and converts them to the form that the backends take."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _backends
from ..._backends.interface import AttentionOptions, acc_dtype
from ..._backends.ipu.ops import widen_half
from ..._backends.portable.blocks import is_export_or_ipu_trace, nan
from ..._backends.portable.topk import OVER_BUDGET
from ..._compat import autocast, autograd, tracing
from ..._compat.custom_op import custom_op
from ..._layout.arithmetic import Pair
from ..._utils import checks
from ...layout import Layout
from ...patterns import Pattern
from .. import dispatch
from .offsets import FROM_ZERO, Offsets

_NO_OPTIONS = AttentionOptions()._asdict()  # torch 2.0 cannot compile a named tuple's defaults
_SELECTION = AttentionOptions._fields.index("block_indices")


class Masks(NamedTuple):
    """The fields of `AttentionOptions` that top-k selection reads."""

    key_mask: Tensor | None
    q_segments: Tensor | None
    k_segments: Tensor | None


def operands(q: Tensor, k: Tensor, v: Tensor, has_v: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Checks them, and applies autocast. A call that has no `v` passes `k` in its place."""
    checks.tensor("q", q)
    checks.tensor("k", k)
    checks.tensor("v", v)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if len(q_shape) != 4 or len(k_shape) != 4 or len(v_shape) != 4:
        rule = f"{'q, k and v' if has_v else 'q and k'} must be [batch, heads, length, head_dim]"
    elif (q_shape[0] != k_shape[0] and k_shape[0] != 1) or q_shape[3] != k_shape[3]:
        rule = "k must have the batch and head dimension of q, though its batch may be 1"
    elif k_shape[0] != v_shape[0] or k_shape[1] != v_shape[1] or k_shape[2] != v_shape[2]:
        rule = "v must have the batch, heads and length of k"
    elif q_shape[1] == 0 or k_shape[1] == 0 or q_shape[1] % k_shape[1]:
        rule = "the heads of q must be a positive multiple of the heads of k"
    else:
        if autocast.is_on_anywhere():
            q, k = autocast.cast(q, k)
            v = autocast.cast(v)[0] if has_v else k
        checks.floating("q", q)
        checks.alike("k", k, "q", q)
        checks.alike("v", v, "q", q)
        return q, k, v
    if not has_v:
        raise ValueError(f"{rule}, got q {tuple(q_shape)} and k {tuple(k_shape)}")
    raise ValueError(f"{rule}, got q {tuple(q_shape)}, k {tuple(k_shape)} and v {tuple(v_shape)}")


def mask(given: Any, q: Tensor, k: Tensor) -> Layout | tuple[Pattern, ...]:
    if isinstance(given, Pattern):
        return (given,)
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    if isinstance(given, Layout):
        if given.shape != (queries, keys):
            raise ValueError(
                f"mask must be a layout for {queries} queries and {keys} keys, "
                f"got shape {given.shape}"
            )
        if given.groups != 1 and given.groups != heads:
            raise ValueError(f"mask must have 1 group or one per head, {heads}, got {given.groups}")
        return given
    if not isinstance(given, (list, tuple)) or not all(isinstance(p, Pattern) for p in given):
        raise TypeError(
            f"mask must be a Layout, a Pattern or a list of patterns, got {type(given).__name__}; "
            "Layout.from_dense_mask converts a tensor"
        )
    if len(given) != heads:
        raise ValueError(f"mask must list one pattern for each of {heads} heads, got {len(given)}")
    return tuple(given)


def masks(key_mask: Any, segment_ids: Any, q: Tensor, k: Tensor) -> Masks:
    kept = None if key_mask is None else bool_key_mask(key_mask, q, k)
    of_queries, of_keys = (None, None) if segment_ids is None else _segments(segment_ids, q, k)
    return Masks(kept, of_queries, of_keys)


def options(
    q: Tensor,
    k: Tensor,
    starts: Offsets,
    key_mask: Any,
    segment_ids: Any,
    bias: Any,
    scale: Any,
    dropout_p: Any,
    softcap: Any,
    relative_bias: Any,
    sinks: Any,
    return_lse: Any,
) -> AttentionOptions:
    """Checks the keyword arguments. It skips the defaults, which counts in a tiny call."""
    fields = _NO_OPTIONS.copy()
    if scale is None:
        fields["scale"] = (q.shape[3] or 1) ** -0.5
    elif type(scale) is not float and isinstance(scale, Tensor):
        fields["scale_tensor"] = _scale_tensor(scale, q)
    else:
        fields["scale"] = checks.real("scale", scale)
    if softcap is not None:
        fields["softcap"] = _softcap(softcap)
    if relative_bias is not None:
        fields["relative_bias"] = _relative_bias(relative_bias, q)
        fields["distance"], fields["distances"] = starts.distance(q)
        fields["relative_bias_requires_grad"] = dispatch.needs_grad(relative_bias)
    if bias is not None:
        fields["bias"] = _bias(bias, q, k)
        fields["bias_requires_grad"] = dispatch.needs_grad(bias)
    if key_mask is not None:
        fields["key_mask"] = bool_key_mask(key_mask, q, k)
    if segment_ids is not None:
        fields["q_segments"], fields["k_segments"] = _segments(segment_ids, q, k)
    if sinks is not None:
        fields["sinks"] = _sinks(sinks, q)
    if type(dropout_p) is not float or dropout_p != 0:
        fields["dropout_p"] = checks.share("dropout_p", dropout_p)
        if dropout_p and not tracing.running_on_ipu():
            fields["seed"] = autograd.random_seed(q.device)
    if return_lse is not False:
        if return_lse is not True:
            raise TypeError(f"return_lse must be True or False, got {return_lse!r}")
        fields["returns_lse"] = True
    return AttentionOptions(*fields.values())


def plain_options(q: Tensor, k: Tensor, scale: Any, return_lse: bool) -> AttentionOptions:
    return options(q, k, FROM_ZERO, None, None, None, scale, 0.0, None, None, None, return_lse)


def with_selection(
    options: AttentionOptions, indices: Tensor, block: Pair, q: Tensor, k: Tensor
) -> AttentionOptions:
    """Checks a selection's block indices, and returns `options` with them."""
    checks.same_device("select's indices", indices, "q", q)
    (batch, heads, queries, _), kv_heads = q.shape, k.shape[1]
    own_batch, groups, rows, length = indices.shape
    wanted_rows = (queries + block[0] - 1) // block[0]
    if (
        (own_batch != batch and own_batch != 1)
        or (groups != 1 and groups != kv_heads and groups != heads)
        or rows != wanted_rows
    ):
        raise ValueError(
            f"select's indices must be [{batch}, G, {wanted_rows}, K] for {queries} queries in "
            f"rows of {block[0]}, with G one of 1, {kv_heads} and {heads}, "
            f"got shape {tuple(indices.shape)}"
        )
    if length == 0:
        indices = q.new_full((1, 1, rows, 1), -1, dtype=torch.int32)
    elif indices.dtype not in (torch.int64, torch.int32):
        indices = indices.int()
    fields: Any = list(options)  # older versions of Dynamo cannot trace `_replace`
    fields = [*fields[:_SELECTION], indices, *block, *fields[_SELECTION + 3 :]]
    return AttentionOptions(*fields)


def nan_if_additive(q: Tensor, key_mask: Tensor) -> Tensor:
    """For a traced program, which may be unable to raise: makes `q` NaN for an additive mask."""
    if not key_mask.dtype.is_signed:
        return q
    key_mask = key_mask if key_mask.dtype is torch.int64 else key_mask.int()
    return q.masked_fill(_any(key_mask < 0), nan(q))


def nan_if_over_budget(q: Tensor, block_indices: Tensor) -> Tensor:
    """Likewise, if top-k selection had to drop first or local keys."""
    return q.masked_fill(_any(block_indices.narrow(3, 0, 1) == OVER_BUDGET), nan(q))


def _any(flags: Tensor) -> Tensor:
    return flags.float().sum() > 0  # in ops that every runtime has


def _keeping_infinities(x: Tensor) -> Tensor:
    if x.dtype is torch.float16 and tracing.running_on_ipu():
        return widen_half(x, _backends.ipu_chosen())
    return x


def _small_floats(name: str, value: Any, q: Tensor) -> Tensor:
    """Checks a small tensor of floats, and returns it in the accumulation dtype."""
    checks.tensor(name, value)
    checks.floating(name, value)
    checks.same_device(name, value, "q", q)
    return _keeping_infinities(value).to(acc_dtype(q.dtype))


def _scale_tensor(scale: Tensor, q: Tensor) -> Tensor:
    if scale.dim() != 0:
        raise ValueError(f"scale must be a number or a 0-d tensor, got shape {tuple(scale.shape)}")
    scale = scale.to(q.device) if scale.is_cpu else scale  # as torch allows
    return _small_floats("scale", scale, q)


def _softcap(softcap: Any) -> float:
    if isinstance(softcap, bool):
        raise TypeError(f"softcap must be a number, got {softcap}")
    number = checks.real("softcap", softcap)
    if number <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, got {softcap}")
    return min(max(number, 1e-30), 1e30)  # beyond these bounds it could only overflow


def _relative_bias(given: Any, q: Tensor) -> Tensor:
    table, heads = _small_floats("relative_bias", given, q), q.shape[1]
    shape = tuple(table.shape)
    if len(shape) != 2 or (shape[0] != 1 and shape[0] != heads) or shape[1] % 2 == 0:
        raise ValueError(
            f"relative_bias must be [{heads} or 1, 2R + 1], for the distances from -R to R, "
            f"got shape {shape}"
        )
    return table


def _sinks(given: Any, q: Tensor) -> Tensor:
    sinks = _small_floats("sinks", given, q)
    if sinks.shape != (q.shape[1],):
        raise ValueError(
            f"sinks must have shape ({q.shape[1]},), one for each head, got {tuple(sinks.shape)}"
        )
    return sinks


def _per_token(name: str, value: Any, q: Tensor, tokens: Tensor) -> Tensor:
    """Returns `value` as `[B, L]`. It may have the batch of `tokens`, which is `q` or `k`."""
    checks.tensor(name, value)
    checks.same_device(name, value, "q", q)
    shape = q.shape[0], tokens.shape[2]
    if value.shape == shape:
        return value
    if value.shape != (tokens.shape[0], tokens.shape[2]):
        raise ValueError(f"{name} must have shape {shape}, got {tuple(value.shape)}")
    return value.expand(shape)


def bool_key_mask(given: Any, q: Tensor, k: Tensor) -> Tensor:
    kept = _per_token("key_mask", given, q, k)
    if kept.dtype in checks.INTEGER_DTYPES:  # as tokenizers give it
        if dispatch.custom_ops_unavailable():
            return dispatch.call_outside_dynamo(_kept_keys, kept)
        return _kept_keys_operator(kept) if tracing.is_compiling() else _kept_keys(kept)
    if kept.dtype != torch.bool:
        checks.not_wide_unsigned("key_mask", kept)
        raise TypeError(
            f"key_mask must be bool, True to keep, got {kept.dtype}; pass an additive mask as bias"
        )
    return kept


def _kept_keys(key_mask: Tensor) -> Tensor:
    """Refuses an additive mask, which has 0 where it keeps, and so would be inverted."""
    fault = "key_mask must not be negative: 1 keeps and 0 masks; pass an additive mask as bias"
    key_mask = key_mask.int() if tracing.running_on_ipu() else key_mask  # no narrower comparison
    tracing.require(key_mask >= 0, fault)
    if is_export_or_ipu_trace():  # a query must attend to a key for an invalid mask's NaN to show
        return (key_mask != 0) | _any(key_mask < 0)
    return key_mask != 0


@custom_op(lambda key_mask: key_mask.new_empty(key_mask.shape, dtype=torch.bool))
def _kept_keys_operator(key_mask: Tensor) -> Tensor:
    return _kept_keys(key_mask).contiguous()


def _segments(ids: Any, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(ids, (tuple, list)):
        if q.shape[2] != k.shape[2]:
            raise ValueError(
                f"segment_ids must be a pair, for the {q.shape[2]} queries and the "
                f"{k.shape[2]} keys, got a single one"
            )
        ids = ids, ids
    if len(ids) != 2:
        raise ValueError(f"segment_ids must be a tensor or a pair of them, got {len(ids)} items")
    of_queries = _per_token("segment_ids", ids[0], q, q)
    of_keys = _per_token("segment_ids", ids[1], q, k)
    for side in (of_queries, of_keys):
        checks.integers("segment_ids", side)
    if tracing.running_on_ipu():  # PopLibs cannot gather or compare narrower integers
        return of_queries.int(), of_keys.int()
    if of_queries.dtype != of_keys.dtype:
        return of_queries.long(), of_keys.long()
    return of_queries, of_keys


def _bias(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    checks.tensor("bias", bias)
    checks.floating("bias", bias)
    checks.same_device("bias", bias, "q", q)
    shape, sizes = (1,) * (4 - bias.dim()) + tuple(bias.shape), (*q.shape[:3], k.shape[2])
    if len(shape) > 4 or any(size != 1 and size != full for size, full in zip(shape, sizes)):
        raise ValueError(f"bias must broadcast to {sizes}, got shape {tuple(bias.shape)}")
    compact = _keeping_infinities(bias) if tracing.running_on_ipu() else autograd.unexpanded(bias)
    if bias.dim() == 4:  # `compact[()]` would be an alias, which PopTorch does not lower
        return compact
    return compact[(None,) * (4 - bias.dim())]
