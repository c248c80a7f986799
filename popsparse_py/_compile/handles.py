"""Tensors that stand for Python objects, since an operator takes only tensors and numbers.

A handle is an input of the compiled graph, never a constant in it, so a graph that is shared by
two layouts still runs each with its own. It keeps its object alive, also from forward to backward.
"""

from __future__ import annotations

import itertools
import secrets
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _compat

_tokens = itertools.count(secrets.randbits(62))  # so that another process's mean nothing here
_targets: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def make(target: object) -> Tensor:
    """One int64 on the CPU. A copy of it serves too, for as long as `target` lives."""
    token = vars(target).setdefault("_token", next(_tokens))
    _targets[token] = target
    with _compat.ordinary_tensors():
        handle = torch.from_numpy(np.array([token], np.int64))
    vars(handle)["target"] = target
    return handle


def resolve(handle: Tensor) -> Any:
    target = _targets.get(int(handle))
    if target is None:
        raise RuntimeError(
            "the layout or pattern of this compiled graph no longer exists: a graph cannot leave "
            "its process, and hooks on saved tensors must leave CPU tensors as they are"
        )
    return target
