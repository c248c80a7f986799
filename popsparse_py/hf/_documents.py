"""Reads `cu_seq_lens_q`, which counts the packed documents through all the samples in turn."""

from __future__ import annotations

import torch
from torch import Tensor

from .._internal import at_trace_time, is_compiling
from . import _callers


def numbered(ends: Tensor, batch: int, length: int, device: torch.device) -> Tensor:
    """`[batch, length]`."""
    slots = torch.arange(batch * length, device=device)
    return torch.bucketize(slots, ends.to(slots), right=True).view(batch, length)


def of_callers(tokens: int) -> Tensor | None:
    """Those of another number of tokens are meant for another part of the model."""
    ends = _callers.document_ends()
    return ends if ends is not None and ends[-1] == tokens else None


def are_out_of_reach() -> bool:
    """Whether the compiled model was given some, which only a break in its graph can fetch."""
    return is_compiling() and _are_given()


@at_trace_time
def _are_given() -> bool:
    return _callers.document_ends() is not None
