"""Runs attention so that each sequence or packed document gets what it would get alone."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ..._compat.tracing import assert_in_graph, is_exporting
from ..._ops.attention.api import attention
from ..._ops.attention.pattern_queries import calls_function, is_diagonal
from ...selection import Selection
from . import budget, dense_mask, documents
from .inputs import AttentionInputs, Window, gather
from .registry import DENSE, Sparsity


def attend(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """Returns `[B, Lq, H, Dv]`. It reads the masks' values, so it cannot be traced."""
    queries, keys = x.query.shape[2], x.key.shape[2]
    has_budget = sparsity.is_auto and _has_budget(x)
    if x.documents is not None:
        documents.check(x)
        if keys > queries:  # the unused slots of a static cache
            x = x.split("keys", [queries, keys - queries])[0]
        if has_budget or _splits_documents(x, sparsity):
            return torch.cat([_attend_documents(row, sparsity) for row in _rows(x)])
    if has_budget:
        return _attend_with_budget(x)
    if x.drafts and not sparsity.is_dense():
        return _attend_with_drafts(x, sparsity)
    if dense_mask.masks_through_bias(x, sparsity):  # each row needs a layout of its own
        return torch.cat([attend_batch(row, sparsity) for row in _rows(x)])
    return attend_batch(x, sparsity)


def is_traceable(x: AttentionInputs, sparsity: Sparsity) -> bool:
    """Whether `attend_batch` suffices whatever the masks hold, and does not copy a KV cache."""
    has_cache = x.query.shape[2] != x.key.shape[2]
    is_checked = has_cache or x.indices is not None
    if x.documents is not None and (is_checked or _splits_documents(x, sparsity)):
        return False
    if sparsity.is_auto and x.window.after == 0:
        return False
    if x.drafts or (sparsity.select is not None and x.bias is not None):
        return False
    return sparsity.is_dense() or x.key_mask is None or (x.has_gaps and not has_cache)


def attend_in_export(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """A program cannot split a batch by its values, so it checks that there is no need."""
    has_cache = x.query.shape[2] != x.key.shape[2]
    if x.documents is not None and (has_cache or _splits_documents(x, sparsity)):
        fault = "this exported attention cannot take packed documents: pad them instead"
        assert_in_graph((x.documents == x.documents.narrow(1, 0, 1)).all(), fault)
        x = x._replace(documents=None)
    if sparsity.select is not None and x.bias is not None:
        fault = "an exported TopK cannot take a mask of four dimensions: pass [batch, length]"
        assert_in_graph((x.bias > dense_mask.MASKED).all(), fault)
    return attend_batch(x, sparsity)


def _splits_documents(x: AttentionInputs, sparsity: Sparsity) -> bool:
    """Segment ids suffice where it does not matter at which position a document starts."""
    if sparsity.select is not None or sparsity.dense_tail > 0:
        return True
    return not all(map(is_diagonal, x.window.limit(sparsity.patterns)))


def _has_budget(x: AttentionInputs) -> bool:
    """Whether `"auto"` may select: in a long causal sequence, whose scores are plain products."""
    is_plain = x.bias is None and x.indices is None and x.window == Window(after=0)
    is_long = x.k_slot == 0 and x.q_slot + x.query.shape[2] > budget.STEP
    return is_long and is_plain and x.query.is_cpu


def _attend_with_budget(x: AttentionInputs) -> Tensor:
    batch, heads, queries, _ = x.query.shape
    is_padded = x.starts is not None or x.has_gaps or _ends_in_padding(x)
    if is_padded and batch > 1:
        return torch.cat([_attend_with_budget(row) for row in _rows(x)])
    first, count, real = x.q_slot, queries, x.real_queries(queries)
    if is_padded:  # the budget follows the positions
        first, count = int(x.key_mask[0, :first].sum()), int(real.sum())
    runs = budget.runs(first, count, x.drafts, heads // x.key.shape[1])
    if all(select is None for _, select in runs):
        return attend_batch(x, DENSE)
    if is_padded:
        x = x.gather("queries", real[0].nonzero().T).gather("keys", x.key_mask[0].nonzero().T)
        x = x.with_padding(None, first)
    parts = zip(x.split("queries", [size for size, _ in runs]), runs)
    out = torch.cat([attend_batch(own, DENSE._replace(select=k)) for own, (_, k) in parts], 1)
    if is_padded:
        out = out.new_zeros(1, queries, *out.shape[2:]).index_put_((real,), out[0])
    return out


def _attend_with_drafts(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """The queries before the drafts end the prompt, and each draft attends as in its own step."""
    queries, select = x.query.shape[2], sparsity.select
    count = min(x.drafts, queries - 1)
    prompt, drafts = x._replace(drafts=0).split("queries", [queries - count, count])
    if sparsity.dense_tail or select is None:
        decoding = sparsity._replace(dense_tail=queries)
    else:
        decoding = sparsity._replace(select=dataclasses.replace(select, block=(1, select.block[1])))
    return torch.cat([attend(prompt, sparsity), attend(drafts, decoding)], 1)


def _rows(x: AttentionInputs) -> list[AttentionInputs]:
    return x.split("batch", [1] * len(x.query))


def _attend_documents(row: AttentionInputs, sparsity: Sparsity) -> Tensor:
    ids, row, outs = row.documents, row._replace(documents=None, drafts=0), []
    lengths = ids[0].unique_consecutive(return_counts=True)[1].tolist()
    # Without the bias, which is split by queries, one split of the keys serves every document.
    key_parts = row._replace(bias=None).split("keys", lengths)
    for own, keys in zip(row.split("queries", lengths), key_parts):
        first, bias = own.q_slot, own.bias
        if row.indices is None:
            if bias is not None and bias.shape[3] > 1:
                bias = bias.narrow(3, first, own.query.shape[2])
            own = own._replace(key=keys.key, value=keys.value, bias=bias)
            own = own.with_padding(keys.key_mask, 0)
        else:  # they index the whole row's keys
            real = ids == ids[0, first]
            own = own.with_padding(real if row.key_mask is None else real & row.key_mask, first)
        outs.append(attend(own, sparsity))
    return torch.cat(outs, 1)


def attend_batch(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """Returns `[B, Lq, H, Dv]` from one call of `attention`, or two with a dense tail."""
    queries, tail = x.query.shape[2], sparsity.dense_tail
    if _must_unpad(x, sparsity):
        return _attend_unpadded(x, sparsity)
    if tail == 0:
        return _attend(x, sparsity)
    if queries <= tail:
        return _attend(x, DENSE)
    body, end = x.split("queries", [queries - tail, tail])
    return torch.cat([_attend(body, sparsity), _attend(end, DENSE)], 1)


def _must_unpad(x: AttentionInputs, sparsity: Sparsity) -> bool:
    """Whether an offset for each batch element cannot make up for the padding."""
    queries, select, tail = x.query.shape[2], sparsity.select, sparsity.dense_tail
    if is_exporting():  # whose offsets cannot be tensors, and whose length may be below the tail
        counts_positions = not sparsity.is_dense() or x.window.chunk != -1
        if tail > 0 or (counts_positions and x.key_mask is not None):
            return True
    if sparsity.is_dense():
        return False
    if queries <= tail:
        return x.has_gaps and x.window.is_local()
    is_shifted = x.starts is not None
    if x.has_gaps or (is_shifted and any(map(calls_function, sparsity.patterns))):
        return True  # a user's function may not expect negative positions
    if select is not None and (is_shifted or x.k_slot % select.block[1] != 0):
        return True  # blocks of keys start with the sequence
    return (tail > 0 or (queries > 1 and sparsity.selects_by_rows())) and _ends_in_padding(x)


def _ends_in_padding(x: AttentionInputs) -> bool:
    return x.key_mask is not None and not x.real_queries(x.query.shape[2])[:, -1].all()


def _attend_unpadded(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """Moves each batch element's real tokens to the front, so that only right padding is left."""
    batch, _, queries, _ = x.query.shape
    if x.key_mask is None:
        x = x._replace(key_mask=x.key.new_ones((batch, x.key.shape[2]), dtype=torch.bool))
    width = 1 if sparsity.select is None else sparsity.select.block[1]
    if torch.compiler.is_compiling():
        moves = _move_keys(x, width)
    else:  # every layer of a forward pass gets the same key mask
        memo, topic = vars(x.key_mask).setdefault("popsparse_moves", {}), (x.q_slot, width)
        moves = memo[topic] = memo.get(topic) or _move_keys(x, width)
    sources, targets, key_mask, q_slot, k_slot = moves
    moved = x._replace(key_mask=None, starts=None).gather("keys", sources)
    moved = moved._replace(key_mask=key_mask, q_slot=q_slot, k_slot=k_slot)
    if x.indices is not None:  # as single keys, since its blocks do not survive the move
        moved = moved._replace(indices=_moved_indices(x, targets), index_width=1)
    if queries == 1:
        return _attend(moved, DENSE if sparsity.dense_tail else sparsity)

    real = x.real_queries(queries)
    sources, targets, _ = _to_front(real, 0, queries)
    if x.documents is not None:
        moved = moved._replace(documents=x.documents.gather(1, sources))
    out = _attend_right_padded(moved.gather("queries", sources), sparsity, real.sum(1, True))
    out = gather(out, 1, targets.clamp(max=queries - 1))
    return out.masked_fill(~real.unsqueeze(2).unsqueeze(3), 0)


def _move_keys(x: AttentionInputs, width: int) -> tuple[Any, ...]:
    """The results of `_to_front`, and then the positions of the first query and the first slot."""
    real, keys = x.key_mask, x.key_mask.shape[1]
    if not isinstance(x.q_slot, Tensor) and x.q_slot == 0:
        return *_to_front(real, 0, keys), 0, 0
    is_cached, first = torch.arange(keys, device=real.device) < x.q_slot - x.k_slot, x.first_key()
    shift = first % width  # leaves room for the dropped keys of the first block
    moves = _to_front(real, shift.unsqueeze(1), keys + width - 1)
    return *moves, first + (real & is_cached).sum(1), first - shift


def _to_front(real: Tensor, shift: Any, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Places each row's real tokens in `size` slots, from `shift` on.

    Returns each slot's token, each token's slot (`size` for padding), and which slots are filled.
    """
    targets = (real.cumsum(1) - 1 + shift).masked_fill(~real, size)
    tokens = torch.arange(real.shape[1], device=real.device).expand_as(targets)
    sources = targets.new_full((real.shape[0], size + 1), -1).scatter(1, targets, tokens)
    sources = sources.index_select(1, torch.arange(size, device=real.device))
    return sources.clamp(min=0), targets, sources >= 0


def _moved_indices(x: AttentionInputs, targets: Tensor) -> Tensor:
    keys = x.indices.unsqueeze(4) * x.index_width + torch.arange(x.index_width, device=x.key.device)
    keys = keys.flatten(3).expand(targets.shape[0], -1, -1, -1)
    inside = keys.clamp(0, targets.shape[1] - 1)
    return targets.gather(1, inside.flatten(1)).view_as(keys).masked_fill(inside != keys, -1)


def _attend_right_padded(x: AttentionInputs, sparsity: Sparsity, counts: Tensor) -> Tensor:
    """`counts`, `[B, 1]`, says how many queries are real. The dense tail is the last of those."""
    queries, tail, device = x.query.shape[2], sparsity.dense_tail, x.query.device
    if not is_exporting() and queries <= tail:
        return _attend(x, DENSE)
    in_tail = torch.arange(queries, device=device) - (counts - tail)  # negative before the tail
    segments = x.documents
    if sparsity.selects_by_rows():  # the tail and the padding must not affect the selection
        segments = (in_tail >= 0).long(), torch.zeros_like(x.key_mask, dtype=torch.int64)
    out = _attend(x._replace(documents=segments), sparsity)
    if tail == 0:
        return out
    rows = (counts - tail + torch.arange(tail, device=device)).clamp(min=0)
    zeros = torch.zeros_like(counts.flatten())
    i = (zeros + x.q_slot).unsqueeze(1) + rows
    j = (zeros + x.k_slot).unsqueeze(1) + torch.arange(x.key.shape[2], device=device)
    end = x.gather("queries", rows)._replace(q_slot=0, k_slot=0, window=Window())
    end = dense_mask.add_to_bias(end, x.window.keeps(i.unsqueeze(2), j.unsqueeze(1)).unsqueeze(1))
    dense = gather(_attend(end, DENSE), 1, in_tail.clamp(0, tail - 1))
    return dense.where((in_tail >= 0).unsqueeze(2).unsqueeze(3), out)


def with_appended_keys(x: AttentionInputs, appended: AttentionInputs) -> AttentionInputs:
    """Reduces dense attention over `appended` to one sink and its value for each query of `x`."""
    if x.documents is not None and appended.bias is not None:
        documents.require_own_keys(x.documents, appended.bias)
    out, lse = _attention(appended, DENSE, True)
    lse = lse.clamp(min=torch.finfo(lse.dtype).min)  # or inf - inf
    if x.sinks is not None:
        out, lse = _weighted(out, lse - x.sinks), lse.logaddexp(x.sinks)
    return x._replace(sinks=lse, sink_values=out)


def _weighted(values: Tensor, log_odds: Tensor) -> Tensor:
    return values * log_odds.sigmoid().unsqueeze(3).to(values.dtype)


def _attend(x: AttentionInputs, sparsity: Sparsity) -> Tensor:
    if x.sinks is None:
        return _attention(x, sparsity, False).transpose(1, 2)
    out, lse = _attention(x, sparsity, True)  # its `sinks` cannot differ by query
    out = _weighted(out, lse - x.sinks)
    if x.sink_values is not None:
        out = out + _weighted(x.sink_values, x.sinks - lse)
    return out.transpose(1, 2)


def _attention(x: AttentionInputs, sparsity: Sparsity, return_lse: bool) -> Any:
    patterns, q_offset, k_offset = x.window.limit(sparsity.patterns), x.q_slot, x.k_slot
    if x.starts is not None and not all(map(is_diagonal, patterns)):
        q_offset, k_offset = q_offset - x.starts, k_offset - x.starts
    mask: Any = patterns[0] if len(patterns) == 1 else patterns
    if dense_mask.masks_through_bias(x, sparsity):  # so the batch was split into rows
        q_offset, k_offset = int(q_offset), int(k_offset)
        mask = dense_mask.narrowed(mask, x, q_offset, k_offset)
    return attention(
        x.query,
        x.key,
        x.value,
        mask,
        key_mask=x.key_mask,
        segment_ids=x.documents,
        bias=x.bias,
        scale=x.scale,
        softcap=x.softcap or None,
        dropout_p=x.dropout_p,
        q_offset=q_offset,
        k_offset=k_offset,
        select=sparsity.select if x.indices is None else Selection(x.indices, (1, x.index_width)),
        return_lse=return_lse,
    )
