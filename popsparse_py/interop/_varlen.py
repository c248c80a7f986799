"""`varlen_attn`: sequences that lie end to end, or whose keys lie in pages, as one layout."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .._backends.interface import acc_dtype
from .._compat import autocast, tracing
from .._compat.custom_op import custom_op
from .._ops import dispatch
from .._ops.attention import api
from .._ops.attention import checks as attention_checks
from .._ops.attention.offsets import FROM_ZERO
from .._utils import checks
from ..layout import Layout
from ._flex_attention import check_heads, requests_lse
from ._sequences import RepeatedPage, Sequences, layout_of

_FEW_QUERIES = 16  # up to which sequences of equal length are batch elements, as in decoding


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: Sequence[int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """`torch.nn.attention.varlen.varlen_attn`: attention within each of `N` packed sequences.

    A sequence's last query lines up with its last key. A query with no key gives zeros, and so does
    one past the last sequence. `query`, `key` and `value` get gradients.

    Args:
        query: `[Tq, H, D]`, in float32, float16, bfloat16 or float64.
        key: `[Tk, Hkv, D]`, or with `block_table` the pool `[pages, page size, Hkv, D]`.
        value: Like `key`, with any last dimension `Dv`.
        cu_seq_q: Integers `[N + 1]`, from 0: where each sequence's queries start, and the end.
        cu_seq_k: The same for the keys. With `block_table` it is not read, and may be None.
        max_q: At least the most queries of a sequence.
        max_k: At least the most keys that a sequence uses.
        return_aux: torch's `AuxRequest`, or anything else whose `lse` asks for the log-sum-exp.
        scale: The default is `D ** -0.5`.
        window_size: How many keys before and after its own position a query sees, or -1 for all.
            `(-1, 0)` is causal.
        enable_gqa: Whether `H` may be a multiple of `Hkv`.
        seqused_k: Integers `[N]`: each sequence uses only so many of its first keys.
        block_table: Integers `[N, n]`: each sequence's pages, in order. It needs `seqused_k`.
        num_splits: Ignored, since it tunes torch's own kernels.

    Returns:
        `out`, `[Tq, H, Dv]`, or if it is asked for, `(out, lse)`. `lse` is `[H, Tq]`, as torch's
            kernel gives it, and `-inf` for a query with no key.

    Raises:
        ValueError: If the shapes do not fit, if offsets fall or pass the end, if a sequence is
            longer than stated, or if a page in use lies outside the pool.

    Examples:
        With equal scores, each query averages its own sequence's values so far:

        >>> q, v = torch.zeros(5, 1, 8), torch.tensor([0.0, 2.0, 10.0, 20.0, 30.0]).view(5, 1, 1)
        >>> offsets = torch.tensor([0, 2, 5])
        >>> ps.interop.varlen_attn(q, q, v, offsets, offsets, 3, 3, window_size=(-1, 0)).flatten()
        tensor([ 0.,  1., 10., 15., 20.])
    """
    is_paged = block_table is not None
    _check_operands(query, key, value, is_paged)
    check_heads(query.shape[1], key.shape[-2], enable_gqa)
    tables = cu_seq_q, None if is_paged else cu_seq_k, seqused_k, block_table
    count = _count_sequences(*tables)
    max_q, max_k = checks.integer("max_q", max_q, 0), checks.integer("max_k", max_k, 0)
    window = checks.pair("window_size", window_size, -1)
    is_batch = count > 1 and 0 < max_q <= _FEW_QUERIES and count * max_q == query.shape[0]
    sizes = query.shape[0], key.shape[0], key.shape[1] if is_paged else 0, count if is_batch else 1
    given = Sequences(*tables, max_q, max_k, *window, *sizes)
    wants_lse = requests_lse(return_aux)
    scale = (query.shape[2] or 1) ** -0.5 if scale is None else checks.real("scale", scale)
    results = _run(query, key, value, scale, wants_lse, given)
    return tuple(results) if wants_lse else results[0]


def _check_operands(query: Tensor, key: Tensor, value: Tensor, is_paged: bool) -> None:
    for name, x in ("query", query), ("key", key), ("value", value):
        checks.tensor(name, x)
    if query.dim() != 3 or key.dim() != 3 + is_paged:
        form = "[pages, page size, heads, head_dim]" if is_paged else "too, without a block_table"
        rule = f"query must be [tokens, heads, head_dim], and key {form}"
    elif key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[2]:
        rule = "key must have the head dimension of query, and value the tokens and heads of key"
    elif is_paged and key.shape[1] == 0:
        rule = "a page must hold a token"
    else:
        return
    shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
    raise ValueError(f"{rule}, got {shapes}")


def _count_sequences(cu_seq_q: Tensor, cu_seq_k: Any, seqused_k: Any, block_table: Any) -> int:
    if block_table is None and cu_seq_k is None:
        raise ValueError("cu_seq_k is needed, unless there is a block_table")
    if block_table is not None and seqused_k is None:
        raise ValueError("block_table needs seqused_k, the number of keys of each sequence")
    checks.tensor("cu_seq_q", cu_seq_q)
    count = max(cu_seq_q.numel() - 1, 0)
    for name, x, rank, length in (
        ("cu_seq_q", cu_seq_q, 1, count + 1),
        ("cu_seq_k", cu_seq_k, 1, count + 1),
        ("seqused_k", seqused_k, 1, count),
        ("block_table", block_table, 2, count),
    ):
        if x is not None:
            checks.tensor(name, x)
            checks.integers(name, x)
            if x.dim() != rank or x.shape[0] != length:
                raise ValueError(
                    f"{name} must have shape [{length}{', pages' * (rank - 1)}] for {count} "
                    f"sequences, got {tuple(x.shape)}"
                )
    return count


def _run(
    q: Tensor, k: Tensor, v: Tensor, scale: float, wants_lse: bool, given: Sequences
) -> list[Tensor]:
    is_paged = given.block_table is not None
    if tracing.is_compiling():
        if dispatch.custom_ops_unavailable() or (is_paged and dispatch.needs_grad(q, k, v)):
            return tracing.uncompiled(_run)(q, k, v, scale, wants_lse, given)
        if is_paged:  # how it reads the pool depends on the strides and on the table
            q, k, v = autocast.cast(q, k, v)
            return _paged_attention_operator(q, k, v, scale, wants_lse, *given)
    if is_paged:
        k, v, layout = _pool_as_rows(k, v, given)
    else:
        layout = layout_of(given)
    by_sample = q.unflatten(0, (given.samples, q.shape[0] // given.samples))
    q, k, v = (x.transpose(1, 2) for x in (by_sample, k[None], v[None]))
    q, k, v = attention_checks.operands(q, k, v)
    options = attention_checks.plain_options(q, k, scale, wants_lse)
    if not tracing.is_compiling():  # a custom op's results are contiguous
        options = options._replace(out_by_token=True)
    results: Any = api.attend(q, k, v, layout, FROM_ZERO, options, None, None)
    out = (results[0] if wants_lse else results).transpose(1, 2).flatten(0, 1).contiguous()
    return [out, results[1].transpose(0, 1).flatten(1).contiguous()] if wants_lse else [out]


def _pool_as_rows(k: Tensor, v: Tensor, given: Any) -> tuple[Tensor, Tensor, Layout]:
    """The pool as `[rows, Hkv, D]`, and the layout whose columns are those rows.

    That is a view if the pages are a whole number of rows apart, whatever lies between them.
    """
    (pages, size), pitch = k.shape[:2], _pitch(k)
    is_viewable = pitch == size or not (dispatch.needs_grad(k, v) or tracing.needs_torch_ops())
    if pitch < size or pitch != _pitch(v) or not is_viewable:
        pitch = size
    try:
        layout = layout_of(given, pitch)
    except RepeatedPage:  # so each use gets a copy of its own
        listed = given.block_table.long().clamp(0, pages - 1).to(k.device)
        table = torch.arange(listed.numel(), device="cpu").view(listed.shape)
        k, v, pitch = k[listed.flatten()], v[listed.flatten()], size
        layout = layout_of(given._replace(block_table=table, keys=listed.numel()), size)
    if pitch == size:
        return k.flatten(0, 1), v.flatten(0, 1), layout
    k, v = (x.as_strided((layout.shape[1], *x.shape[2:]), x.stride()[1:]) for x in (k, v))
    return k, v, layout


def _pitch(pool: Tensor) -> int:
    """How many rows apart the pages are, or 0 if that is no whole number."""
    of_pages, of_rows = pool.stride()[:2]
    return of_pages // of_rows if of_rows and of_pages % of_rows == 0 else 0


def _fake(q: Tensor, k: Tensor, v: Tensor, scale: float, wants_lse: bool, given: Any) -> Any:
    lse = [q.new_empty(q.shape[1], q.shape[0], dtype=acc_dtype(q.dtype))] if wants_lse else []
    return [q.new_empty(*q.shape[:2], v.shape[3]), *lse]


@custom_op(_fake)
def _paged_attention_operator(
    q: Tensor, k: Tensor, v: Tensor, scale: float, wants_lse: bool, given: Sequences
) -> list[Tensor]:
    return _run(q, k, v, scale, wants_lse, given)
