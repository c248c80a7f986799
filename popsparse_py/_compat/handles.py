"""Handles: tensors that stand for Python objects, which a compiled graph cannot hold.

A handle holds its object's token, a number. It is an input of the graph, never a constant, so
several layouts can share one graph. It keeps its object alive, also from forward to backward.
"""

from __future__ import annotations

import itertools
import secrets
import weakref
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from . import tracing
from .versions import TORCH_VERSION

# These versions save a detached alias of a graph's input for backward, without its attributes.
_DETACHES_INPUTS = (2, 4) <= TORCH_VERSION < (2, 6)
_tokens = itertools.count(1 + secrets.randbits(62))  # a token from another process must not resolve
_targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Checked:
    """Resolves to `target`, unless `check` raises."""

    def __init__(self, target: object, check: Callable[[], None]) -> None:
        self.target, self.check = target, check


def token(target: object) -> int:
    """Returns a positive number that `resolve` maps to `target`, for as long as that lives."""
    number = vars(target).setdefault("_token", next(_tokens))
    _targets[number] = target
    return number


def of_token(number: int) -> Tensor:
    """Returns a handle that keeps nothing alive: one int64 on the CPU."""
    if torch.is_inference_mode_enabled() or tracing.needs_torch_ops():
        with tracing.disable_tracing_modes():  # the handle may be cached, and outlive the mode
            return torch.from_numpy(np.array([number], np.int64))
    return torch.from_numpy(np.array([number], np.int64))


def make(target: object) -> Tensor:
    handle = of_token(token(target))
    vars(handle)["target"] = target
    if _DETACHES_INPUTS and type(target) is not Checked:  # which would close a cycle through C++
        vars(handle.untyped_storage())["target"] = target
    return handle


def resolve(handle: Tensor | int) -> Any:
    target = _targets.get(int(handle))
    if target is None:
        raise RuntimeError(
            "the layout or pattern of this compiled graph no longer exists: a graph cannot leave "
            "its process, and hooks on saved tensors must leave CPU tensors as they are"
        )
    if type(target) is Checked:
        target.check()
        return target.target
    return target
