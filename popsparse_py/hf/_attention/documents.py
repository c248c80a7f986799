"""Packed documents, as `cu_seq_lens_q` counts them through all the samples in turn."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._compat.tracing import assume_constant_result, is_compiling
from .. import _callers
from . import dense_mask
from .inputs import Call


def numbered(ends: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    """`[batch, length]`."""
    slots = torch.arange(batch * length, device=device)
    return torch.bucketize(slots, ends.to(slots), right=True).view(batch, length)


def of_callers(tokens: int) -> Tensor | None:
    """None for a part of the model whose tokens are neither those counted nor the whole input."""
    ends = _callers.document_ends()
    if ends is None or ends[-1] == tokens:
        return ends
    inputs = [*_callers.arguments("inputs_embeds")][-1:] + [*_callers.arguments("input_ids")][-1:]
    return ends if inputs and inputs[-1].shape[:2].numel() == tokens else None


def are_out_of_reach() -> bool:
    """Whether the compiled model was given some, which only a break in its graph can fetch."""
    return is_compiling() and _are_given()


@assume_constant_result
def _are_given() -> bool:
    return _callers.document_ends() is not None


def are_unmarked(call: Call, positions: Tensor | None) -> bool:
    """Whether positions restart among a prompt's real tokens, and nothing keeps them apart."""
    if positions is None or call.places.documents is not None or call.places.q_slot != 0:
        return False
    restarts, real = (positions[:, 1:] == 0) & (positions[:, :-1] > 0), call.operands.key_mask
    if real is not None:
        real = real[:, : positions.shape[1]].to(restarts.device)
        restarts = restarts & real[:, 1:] & real[:, :-1]
    return bool(restarts.any())


def are_mixed(call: Call, appended: Call | None) -> bool:
    """Whether the model chose or made keys without regard to the documents."""
    numbers, indices = call.places.documents, call.operands.indices
    if numbers is None:
        return False
    own = numbers[:, None, :, None]
    if indices is not None:
        firsts, width = indices.long() * call.scoring.index_width, call.scoring.index_width
        samples = torch.arange(len(numbers), device=numbers.device)[:, None, None, None]
        first, last = (
            numbers[samples, x.clamp(0, numbers.shape[1] - 1)] for x in (firsts, firsts + width - 1)
        )
        return bool(((indices >= 0) & ((last < own) | (first > own))).any())
    if appended is None or appended.operands.bias is None:
        return False
    kept = appended.operands.bias > dense_mask.HIDES
    return bool((kept & (own < own.where(kept, -1).amax(2, keepdim=True))).any())
