"""Cuts a batch into documents or samples, where one call would not give what each gives alone."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from ..._ops.attention.pattern_queries import calls_function, is_diagonal
from . import batch, hiding
from .inputs import Call, Places
from .registry import DENSE, Sparsity


def may_cut(call: Call, sparsity: Sparsity) -> bool:
    """Told without reading any tensor's values."""
    if call.places.documents is not None and _minds_documents(call, sparsity):
        return True
    if hiding.may_mislead_rule(call.operands, sparsity):
        return True
    is_padded = call.operands.key_mask is not None
    return is_padded and (_minds_left_padding(call, sparsity) or _minds_right_padding(sparsity))


def attend(call: Call, sparsity: Sparsity) -> Tensor:
    """`[B, Lq, H, Dv]`."""
    x, places = call.operands, call.places
    if places.documents is not None and _minds_documents(call, sparsity):
        return torch.cat([_attend_documents(sample, sparsity) for sample in _samples(call)])
    if x.query.shape[2] <= sparsity.dense_tail:
        sparsity = DENSE
    minds_left = places.starts is not None and _minds_left_padding(call, sparsity)
    minds_right = _minds_right_padding(sparsity) and _ends_in_padding(call)
    if minds_left or minds_right or hiding.misleads_rule(x, sparsity):
        return torch.cat([_attend_unpadded(sample, sparsity) for sample in _samples(call)])
    return batch.attend(call, sparsity)


def _minds_documents(call: Call, sparsity: Sparsity) -> bool:
    if sparsity.select is not None or (sparsity.dense_tail > 0 and not sparsity.is_dense()):
        return True
    return not all(map(is_diagonal, call.reach.limit(sparsity.patterns)))


def _minds_left_padding(call: Call, sparsity: Sparsity) -> bool:
    """Rows that choose together start with the sample. A function may not expect to see -1."""
    has_rows = _chooses_in_rows(sparsity) and call.operands.query.shape[2] > 1
    return has_rows or any(map(calls_function, sparsity.patterns))


def _minds_right_padding(sparsity: Sparsity) -> bool:
    return _chooses_in_rows(sparsity) or (sparsity.dense_tail > 0 and not sparsity.is_dense())


def _chooses_in_rows(sparsity: Sparsity) -> bool:
    return sparsity.select is not None and sparsity.select.block[0] > 1


def _real_queries(call: Call) -> Tensor:
    x, first = call.operands, int(call.places.q_slot) - call.places.k_slot
    assert x.key_mask is not None
    return x.key_mask[:, first : first + x.query.shape[2]]


def _ends_in_padding(call: Call) -> bool:
    return call.operands.key_mask is not None and not _real_queries(call)[:, -1].all()


def _samples(call: Call) -> list[Call]:
    q_slot, k_slot, *by_sample = call.places
    samples = []
    for n, operands in enumerate(call.operands.split("samples", [1] * len(call.operands.query))):
        starts, documents = (None if x is None else x[n : n + 1] for x in by_sample)
        places = Places(q_slot, k_slot, starts, documents)
        samples.append(call._replace(operands=operands, places=places))
    return samples


def _attend_documents(sample: Call, sparsity: Sparsity) -> Tensor:
    x, numbers = sample.operands, sample.places.documents
    assert numbers is not None
    lengths = numbers[0].unique_consecutive(return_counts=True)[1].tolist()
    outs = []
    firsts = itertools.accumulate(lengths, initial=0)
    # Without a bias, which each document's rows split anew, one split of the keys serves all.
    key_parts = x._replace(bias=None).split("keys", lengths)
    for rows, keys, first, length in zip(x.split("queries", lengths), key_parts, firsts, lengths):
        start = first if keys.key_mask is None else first + int(keys.key_mask.byte().argmax())
        starts = None if start == 0 else numbers.new_tensor([start], dtype=torch.int64)
        if x.indices is None:
            bias = rows.bias
            if bias is not None and bias.shape[3] > 1:
                bias = bias.narrow(3, first, length)
            own = rows._replace(key=keys.key, value=keys.value, key_mask=keys.key_mask, bias=bias)
            places = Places(
                0, 0, None if starts is None or start == first else starts - first, None
            )
        else:  # they count in the whole sample's keys
            kept = numbers == numbers[0, first]
            own = rows._replace(key_mask=kept if x.key_mask is None else kept & x.key_mask)
            places = Places(first, 0, starts, None)
        outs.append(attend(sample._replace(operands=own, places=places), sparsity))
    return torch.cat(outs, 1)


def _attend_unpadded(sample: Call, sparsity: Sparsity) -> Tensor:
    """The padding's own results are zeros."""
    x, (q_slot, k_slot, starts, _) = sample.operands, sample.places
    queries, keys, start = x.query.shape[2], x.key.shape[2], 0 if starts is None else int(starts)
    end = queries
    if x.key_mask is not None:
        end = int((_real_queries(sample).flip(1).cumsum(1) > 0).sum())
    first = min(max(start - int(q_slot), 0), end)
    skipped = min(max(start - k_slot, 0), keys - 1) if x.indices is None else 0
    x = x.split("queries", [first, end - first, queries - end])[1]
    x = x.split("keys", [skipped, keys - skipped])[1]
    places = Places(q_slot + first - start, k_slot + skipped - start, None, None)
    out = batch.attend(sample._replace(operands=x, places=places), sparsity)
    return functional.pad(out, (0, 0, 0, 0, first, queries - end))
