"""Runs attention so that each sequence or packed document gets what it would get alone."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor

from ..._compat.tracing import assert_in_graph, is_exporting
from ..._ops.attention.api import attention
from ..._ops.attention.pattern_queries import calls_function, is_diagonal
from ...selection import Selection
from . import budget, dense_mask, documents
from .inputs import AttentionInputs, CachePositions, Operands, Window, gather
from .registry import DENSE, Sparsity


def attend(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """Returns `[B, Lq, H, Dv]`. It reads the masks' values, so it cannot be traced."""
    x = inputs.operands
    if inputs.positions.documents is not None:
        if inputs.positions.q_slot != 0:
            raise ValueError(
                "packed documents, which cu_seq_lens_q or restarting position_ids mark, need an "
                "empty cache"
            )
        if x.indices is not None:
            width = inputs.scoring.index_width
            documents.require_own_indices(inputs.positions.documents, x.indices, width)
        queries, keys = x.query.shape[2], x.key.shape[2]
        if keys > queries:  # the unused slots of a static cache
            inputs = inputs._replace(operands=x.split("keys", [queries, keys - queries])[0])
        if _splits_documents(inputs, sparsity):
            inputs = inputs._replace(scoring=inputs.scoring._replace(drafts=0))
            return torch.cat([_attend_documents(row, sparsity) for row in _rows(inputs)])
    if sparsity.is_auto and _has_budget(inputs):
        return _attend_with_budget(inputs)
    if inputs.scoring.drafts and not sparsity.is_dense():
        return _attend_with_drafts(inputs, sparsity)
    if dense_mask.masks_through_bias(x, sparsity):  # each row needs a layout of its own
        return torch.cat([attend_batch(row, sparsity) for row in _rows(inputs)])
    return attend_batch(inputs, sparsity)


def is_traceable(inputs: AttentionInputs, sparsity: Sparsity) -> bool:
    """Whether `attend_batch` suffices whatever the masks hold, and does not copy a KV cache."""
    x, positions = inputs.operands, inputs.positions
    has_cache = x.query.shape[2] != x.key.shape[2]
    is_checked = has_cache or x.indices is not None
    if positions.documents is not None and (is_checked or _splits_documents(inputs, sparsity)):
        return False
    if sparsity.is_auto and inputs.window.after == 0:
        return False
    if inputs.scoring.drafts or (sparsity.select is not None and x.bias is not None):
        return False
    return sparsity.is_dense() or x.key_mask is None or (positions.has_gaps and not has_cache)


def attend_in_export(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """A program cannot split a batch by its values, so it checks that there is no need."""
    x, ids = inputs.operands, inputs.positions.documents
    has_cache = x.query.shape[2] != x.key.shape[2]
    if ids is not None and (has_cache or _splits_documents(inputs, sparsity)):
        fault = "this exported attention cannot take packed documents: pad them instead"
        assert_in_graph((ids == ids.narrow(1, 0, 1)).all(), fault)
        inputs = inputs._replace(positions=inputs.positions._replace(documents=None))
    if sparsity.select is not None and x.bias is not None:
        fault = "an exported TopK cannot take a mask of four dimensions: pass [batch, length]"
        assert_in_graph((x.bias > dense_mask.MASKED).all(), fault)
    return attend_batch(inputs, sparsity)


def _splits_documents(inputs: AttentionInputs, sparsity: Sparsity) -> bool:
    """Segment ids suffice where it does not matter at which position a document starts."""
    if sparsity.select is not None or sparsity.dense_tail > 0:
        return True
    return not all(map(is_diagonal, inputs.window.limit(sparsity.patterns)))


def _has_budget(inputs: AttentionInputs) -> bool:
    """Whether `"auto"` may select: in a long causal sequence, whose scores are plain products."""
    x, positions, window, _ = inputs
    is_plain = x.bias is None and x.indices is None and positions.documents is None
    is_long = positions.k_slot == 0 and positions.q_slot + x.query.shape[2] > budget.STEP
    return is_long and is_plain and window == Window(after=0) and x.query.is_cpu


def _attend_with_budget(inputs: AttentionInputs) -> Tensor:
    x, positions, _, scoring = inputs
    if positions.starts is not None and len(x.query) > 1:
        return torch.cat([_attend_with_budget(row) for row in _rows(inputs)])
    first = positions.q_slot - (0 if positions.starts is None else int(positions.starts))
    outs, group = [], x.query.shape[1] // x.key.shape[1]
    for count, select in budget.runs(first, x.query.shape[2], scoring.drafts, group):
        own, inputs = _split_queries(inputs, count)
        outs.append(attend_batch(own, DENSE._replace(select=select)))
    return torch.cat(outs, 1)


def _attend_with_drafts(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """The queries before the drafts end the prompt, and each draft attends as in its own step."""
    queries, select = inputs.operands.query.shape[2], sparsity.select
    known = max(queries - inputs.scoring.drafts, 1)
    inputs = inputs._replace(scoring=inputs.scoring._replace(drafts=0))
    prompt, drafts = _split_queries(inputs, known)
    if sparsity.dense_tail or select is None:
        decoding = sparsity._replace(dense_tail=queries)
    else:
        decoding = sparsity._replace(select=dataclasses.replace(select, block=(1, select.block[1])))
    return torch.cat([attend(prompt, sparsity), attend(drafts, decoding)], 1)


def _rows(inputs: AttentionInputs) -> list[AttentionInputs]:
    rows, whole = [], inputs.positions
    for n, operands in enumerate(inputs.operands.split("batch", [1] * len(inputs.operands.query))):
        starts, ids = (None if x is None else x[n : n + 1] for x in (whole.starts, whole.documents))
        positions = whole._replace(starts=starts, documents=ids)
        rows.append(inputs._replace(operands=operands, positions=positions))
    return rows


def _attend_documents(row: AttentionInputs, sparsity: Sparsity) -> Tensor:
    x, ids = row.operands, row.positions.documents
    lengths = ids[0].unique_consecutive(return_counts=True)[1].tolist()
    firsts, outs = itertools.accumulate(lengths, initial=0), []
    # Without the bias, which is split by queries, one split of the keys serves every document.
    key_parts = x._replace(bias=None).split("keys", lengths)
    for own, keys, first, length in zip(x.split("queries", lengths), key_parts, firsts, lengths):
        if x.indices is None:
            bias = own.bias
            if bias is not None and bias.shape[3] > 1:
                bias = bias.narrow(3, first, length)
            own = own._replace(key=keys.key, value=keys.value, bias=bias)
            q_slot, real = 0, keys.key_mask
        else:  # they index the whole row's keys
            q_slot, real = first, ids == ids[0, first]
            real = real if x.key_mask is None else real & x.key_mask
        positions = CachePositions(q_slot, 0, None if real is None else real.byte().argmax(1))
        outs.append(attend(row._replace(operands=own).with_padding(positions, real), sparsity))
    return torch.cat(outs, 1)


def attend_batch(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """Returns `[B, Lq, H, Dv]` from one call of `attention`, or two with a dense tail."""
    queries, tail = inputs.operands.query.shape[2], sparsity.dense_tail
    if _must_unpad(inputs, sparsity):
        return _attend_unpadded(inputs, sparsity)
    if tail == 0:
        return _attend(inputs, sparsity)
    if queries <= tail:
        return _attend(inputs, DENSE)
    body, end = _split_queries(inputs, queries - tail)
    return torch.cat([_attend(body, sparsity), _attend(end, DENSE)], 1)


def _split_queries(inputs: AttentionInputs, count: int) -> tuple[AttentionInputs, AttentionInputs]:
    """The first `count` queries and the others, each with all the keys."""
    x = inputs.operands
    first, rest = x.split("queries", [count, x.query.shape[2] - count])
    later = inputs.positions._replace(q_slot=inputs.positions.q_slot + count)
    return inputs._replace(operands=first), inputs._replace(operands=rest, positions=later)


def _must_unpad(inputs: AttentionInputs, sparsity: Sparsity) -> bool:
    """Whether an offset for each batch element cannot make up for the padding."""
    x, positions, window, _ = inputs
    queries, select, tail = x.query.shape[2], sparsity.select, sparsity.dense_tail
    if is_exporting():  # whose offsets cannot be tensors, and whose length may be below the tail
        counts_positions = not sparsity.is_dense() or window.chunk != -1
        if tail > 0 or (counts_positions and x.key_mask is not None):
            return True
    if sparsity.is_dense():
        return False
    if queries <= tail:
        return positions.has_gaps and window.is_local()
    is_shifted = positions.starts is not None
    if positions.has_gaps or (is_shifted and any(map(calls_function, sparsity.patterns))):
        return True  # a user's function may not expect negative positions
    if select is not None and (is_shifted or positions.k_slot % select.block[1] != 0):
        return True  # blocks of keys start with the sequence
    if x.key_mask is None or not (tail > 0 or (queries > 1 and sparsity.selects_by_rows())):
        return False
    return not positions.real_queries(x.key_mask, queries)[:, -1].all()


def _attend_unpadded(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    """Moves each batch element's real tokens to the front, so that only right padding is left."""
    x, positions, window, scoring = inputs
    queries, real = x.query.shape[2], x.key_mask
    if real is None:
        real = x.key.new_ones((x.query.shape[0], x.key.shape[2]), dtype=torch.bool)
    width = 1 if sparsity.select is None else sparsity.select.block[1]
    if torch.compiler.is_compiling():
        moves = _move_keys(real, positions, width)
    else:  # every layer of a forward pass gets the same key mask
        memo, topic = vars(real).setdefault("popsparse_moves", {}), (positions.q_slot, width)
        moves = memo[topic] = memo.get(topic) or _move_keys(real, positions, width)
    sources, targets, key_mask, q_offset, k_offset = moves
    x = x._replace(key_mask=None).gather("keys", sources)._replace(key_mask=key_mask)
    if x.indices is not None:
        x = x._replace(indices=_moved_indices(x.indices, scoring.index_width, targets))
    moved, scoring = CachePositions(q_offset, k_offset), scoring._replace(index_width=1)
    if queries == 1:
        inputs = AttentionInputs(x, moved, window, scoring)
        return _attend(inputs, DENSE if sparsity.dense_tail else sparsity)

    real = positions.real_queries(real, queries)
    sources, targets, _ = _to_front(real, 0, queries)
    if positions.documents is not None:
        moved = moved._replace(documents=positions.documents.gather(1, sources))
    inputs = AttentionInputs(x.gather("queries", sources), moved, window, scoring)
    out = _attend_right_padded(inputs, sparsity, real.sum(1, keepdim=True))
    out = gather(out, 1, targets.clamp(max=queries - 1))
    return out.masked_fill(~real.unsqueeze(2).unsqueeze(3), 0)


def _move_keys(real: Tensor, positions: CachePositions, width: int) -> tuple[Any, ...]:
    """The results of `_to_front`, and then the positions of the first query and the first slot."""
    keys = real.shape[1]
    if not isinstance(positions.q_slot, Tensor) and positions.q_slot == 0:
        return *_to_front(real, 0, keys), 0, 0
    is_cached = torch.arange(keys, device=real.device) < positions.q_slot - positions.k_slot
    first = positions.first_key(real)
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


def _moved_indices(indices: Tensor, width: int, targets: Tensor) -> Tensor:
    """The model's selection as single keys, since its blocks do not survive the move."""
    keys = (indices.unsqueeze(4) * width + torch.arange(width, device=indices.device)).flatten(3)
    keys = keys.expand(targets.shape[0], -1, -1, -1)
    inside = keys.clamp(0, targets.shape[1] - 1)
    return targets.gather(1, inside.flatten(1)).view_as(keys).masked_fill(inside != keys, -1)


def _attend_right_padded(inputs: AttentionInputs, sparsity: Sparsity, counts: Tensor) -> Tensor:
    """`counts`, `[B, 1]`, says how many queries are real. The dense tail is the last of those."""
    x, positions, window, scoring = inputs
    queries, tail, device = x.query.shape[2], sparsity.dense_tail, x.query.device
    if not is_exporting() and queries <= tail:
        return _attend(inputs, DENSE)
    in_tail = torch.arange(queries, device=device) - (counts - tail)  # negative before the tail
    if sparsity.selects_by_rows():  # the tail and the padding must not vote
        assert x.key_mask is not None
        segments = (in_tail >= 0).long(), torch.zeros_like(x.key_mask, dtype=torch.int64)
        inputs = inputs._replace(positions=positions._replace(documents=segments))
    out = _attend(inputs, sparsity)
    if tail == 0:
        return out
    rows = (counts - tail + torch.arange(tail, device=device)).clamp(min=0)
    distances = torch.zeros_like(counts.flatten())
    i = (distances + positions.q_slot).unsqueeze(1) + rows
    j = (distances + positions.k_slot).unsqueeze(1) + torch.arange(x.key.shape[2], device=device)
    end, kept = x.gather("queries", rows), window.keeps(i.unsqueeze(2), j.unsqueeze(1))
    end = with_mask(end, kept.unsqueeze(1))
    dense = _attend(AttentionInputs(end, CachePositions(), Window(), scoring), DENSE)
    dense = gather(dense, 1, in_tail.clamp(0, tail - 1))
    return dense.where((in_tail >= 0).unsqueeze(2).unsqueeze(3), out)


def with_mask(x: Operands, mask: Tensor) -> Operands:
    """Adds a 4-D mask to the bias."""
    bias = dense_mask.additive(mask, x.query, x.key.shape[2])
    return x._replace(bias=bias if x.bias is None else x.bias + bias)


def as_sinks(inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
    """Sums up a dense call as one sink and its value for each query, to join another call."""
    out, lse = _attention(inputs, DENSE, True)
    lse, sinks = lse.clamp(min=torch.finfo(lse.dtype).min), inputs.operands.sinks  # or inf - inf
    if sinks is None:
        return lse, out
    return lse.logaddexp(sinks), _weighted(out, lse - sinks)


def _weighted(values: Tensor, log_odds: Tensor) -> Tensor:
    return values * log_odds.sigmoid().unsqueeze(3).to(values.dtype)


def _attend(inputs: AttentionInputs, sparsity: Sparsity) -> Tensor:
    x = inputs.operands
    if x.sinks is None:
        return _attention(inputs, sparsity, False).transpose(1, 2)
    out, lse = _attention(inputs, sparsity, True)  # its `sinks` cannot differ by query
    out = _weighted(out, lse - x.sinks)
    if x.sink_values is not None:
        out = out + _weighted(x.sink_values, x.sinks - lse)
    return out.transpose(1, 2)


def _attention(inputs: AttentionInputs, sparsity: Sparsity, return_lse: bool) -> Any:
    x, (q_offset, k_offset, starts, _, segments), window, scoring = inputs
    patterns, select = window.limit(sparsity.patterns), sparsity.select
    if starts is not None and not all(map(is_diagonal, patterns)):
        q_offset, k_offset = q_offset - starts, k_offset - starts
    mask: Any = patterns[0] if len(patterns) == 1 else patterns
    if dense_mask.masks_through_bias(x, sparsity):  # so the batch was split into rows
        q_offset, k_offset = int(q_offset), int(k_offset)
        layout = dense_mask.to_layout(patterns, x, q_offset, k_offset)
        mask = mask if layout is None else layout
    return attention(
        x.query,
        x.key,
        x.value,
        mask,
        key_mask=x.key_mask,
        segment_ids=segments,
        bias=x.bias,
        scale=scoring.scale,
        softcap=scoring.softcap or None,
        dropout_p=scoring.dropout_p,
        q_offset=q_offset,
        k_offset=k_offset,
        select=select if x.indices is None else Selection(x.indices, (1, scoring.index_width)),
        return_lse=return_lse,
    )
