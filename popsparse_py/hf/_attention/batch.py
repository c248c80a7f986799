"""Attends for a whole batch at once, with each sample's positions counted from its own start."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._ops.attention.api import attention
from ..._ops.attention.pattern_queries import is_diagonal
from ...selection import Selection
from . import hiding
from .inputs import Call, Operands
from .registry import DENSE, Sparsity


def attend(call: Call, sparsity: Sparsity) -> Tensor:
    """`[B, Lq, H, Dv]`. The compiler can trace it, unless `_pieces.may_cut` the call."""
    queries, tail = call.operands.query.shape[2], sparsity.dense_tail
    if tail == 0 or sparsity.is_dense():
        return _attend(call, sparsity)
    if queries <= tail:
        return _attend(call, DENSE)
    body, end = call.operands.split("queries", [queries - tail, tail])
    later = call.places._replace(q_slot=call.places.q_slot + queries - tail)
    sparse = _attend(call._replace(operands=body), sparsity)
    return torch.cat([sparse, _attend(call._replace(operands=end, places=later), DENSE)], 1)


def as_sinks(call: Call) -> tuple[Tensor, Tensor]:
    """All that a dense call sees, as one sink and its value for each query of another call."""
    out, lse = _attention(call, DENSE, True)
    lse, sinks = lse.clamp(min=torch.finfo(lse.dtype).min), call.operands.sinks  # or inf - inf
    if sinks is None:
        return lse, out
    return lse.logaddexp(sinks), _share(out, lse - sinks)


def _share(values: Tensor, log_odds: Tensor) -> Tensor:
    return values * log_odds.sigmoid().unsqueeze(3).to(values.dtype)


def _attend(call: Call, sparsity: Sparsity) -> Tensor:
    x = call.operands
    if x.sinks is None:
        return _attention(call, sparsity, False).transpose(1, 2)
    out, lse = _attention(call, sparsity, True)  # its own sinks cannot differ by query
    out = _share(out, lse - x.sinks)
    return (out if x.sunk is None else out + _share(x.sunk, x.sinks - lse)).transpose(1, 2)


def _attention(call: Call, sparsity: Sparsity, return_lse: bool) -> Any:
    x, (q_offset, k_slot, starts, documents), reach, scoring = call
    patterns, select = reach.limit(sparsity.patterns), sparsity.select
    k_offset: Any = k_slot
    if starts is not None and (select is not None or not all(map(is_diagonal, patterns))):
        q_offset, k_offset = q_offset - starts, k_offset - starts
    if select is not None and (starts is not None or k_slot % select.block[1]):
        x, k_offset = _on_block_borders(x, k_offset, select.block[1])
    mask: Any = patterns[0] if len(patterns) == 1 else patterns
    if hiding.misleads_rule(x, sparsity):  # so the batch was cut into samples
        q_offset, k_offset = int(q_offset), int(k_offset)
        layout = hiding.narrowed(patterns, x, q_offset, k_offset)
        mask = mask if layout is None else layout
    return attention(
        x.query,
        x.key,
        x.value,
        mask,
        key_mask=x.key_mask,
        segment_ids=documents,
        bias=x.bias,
        scale=scoring.scale,
        softcap=scoring.softcap or None,
        dropout_p=scoring.dropout_p,
        q_offset=q_offset,
        k_offset=k_offset,
        select=select if x.indices is None else Selection(x.indices, (1, scoring.index_width)),
        return_lse=return_lse,
    )


def _on_block_borders(x: Operands, k_offset: Any, width: int) -> tuple[Operands, Tensor]:
    """Moves each sample's keys to the right, until its first token begins a block."""
    (batch, _, keys, _), device = x.key.shape, x.key.device
    offsets = k_offset + torch.zeros(batch, dtype=torch.int64, device=device)
    shifts = offsets % width
    wanted = torch.arange(keys + width - 1, device=device) - shifts[:, None]
    samples, sources = torch.arange(batch, device=device)[:, None], wanted.clamp(0, keys - 1)
    kept, bias = wanted == sources, x.bias
    if x.key_mask is not None:
        kept = kept & x.key_mask[samples, sources]
    if bias is not None and bias.shape[3] == keys:
        bias = bias.expand(batch, -1, -1, -1)[samples, :, :, sources].movedim(1, 3)
    key, value = (part[samples, :, sources].transpose(1, 2) for part in (x.key, x.value))
    return x._replace(key=key, value=value, key_mask=kept, bias=bias), offsets - shifts
