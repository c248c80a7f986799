"""Tells whether a backward pass is running, and when the node that it executes was recorded."""

from __future__ import annotations

import functools
import itertools
from typing import Any, Callable

import torch

# The autograd node that this thread is executing, or None outside a backward pass.
running_node: Callable[[], Any] = torch._C._current_autograd_node

# The number of the next node that this thread records. torch 2.0 does not show these numbers.
next_sequence_number: Callable[[], int] = getattr(
    torch._C._autograd, "_get_sequence_nr", functools.partial(next, itertools.count(1))
)


def sequence_number(node: Any, default: int) -> int:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else default
