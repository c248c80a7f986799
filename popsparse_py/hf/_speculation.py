"""Counts the draft tokens at the end of a call, which must attend as if decoded one by one.

Assisted decoding and prompt lookup ask for the logits of the drafts and of the token before them.
Only the model's `forward` is told, so a pair of module hooks passes the number on.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

_ALL = 2**31


class _Drafts(threading.local):
    count = 0


drafts = _Drafts()


def watch(model: Any) -> None:
    if hasattr(model, "generate") and not hasattr(model, "popsparse_counts_drafts"):
        model.popsparse_counts_drafts = True
        model.register_forward_pre_hook(count_drafts, with_kwargs=True)
        model.register_forward_hook(forget_drafts, always_call=True)


def count_drafts(model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Pickled models name this hook and the next."""
    cache, kept = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("logits_to_keep")
    if cache is None or torch.is_grad_enabled():  # not a call from `generate`
        return
    if isinstance(kept, int) and kept > 1:
        drafts.count = kept - 1
    elif kept is None and model.config.is_encoder_decoder:  # whose decoder has no long prompt
        drafts.count = _ALL


def forget_drafts(model: Any, args: Any, output: Any) -> None:
    if drafts.count:
        drafts.count = 0
