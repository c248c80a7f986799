"""Gives RMSNorms, gated MLPs and attention's projections one kernel call each.

Every model has classes of its own for them, so they are recognized by what they compute on a trial
input. Importing this imports transformers.
"""

from __future__ import annotations

import contextlib

import torch
from torch import nn

from .attention import FusedAttention
from .base import Fused, is_plain
from .layers import FusedGatedMLP, FusedRMSNorm

__all__ = ["Fused", "fuse"]


def fuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Fused) or not is_plain(module):
            continue
        for kind in FusedRMSNorm, FusedGatedMLP, FusedAttention:
            # A module that is something else may fail on the trial input in any way.
            with contextlib.suppress(Exception), torch.no_grad():
                if kind.try_on(module):
                    break
