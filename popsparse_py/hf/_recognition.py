"""Reads transformers' mask functions, since evaluating one takes quadratic time."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from .._compat.dynamo import captured
from ._attention.inputs import Reach


class ModelMask:
    """What a mask function asks for, apart from padding."""

    def __init__(self, mask_function: Callable[..., Any]) -> None:
        self.reach = Reach()
        self.is_causal = False  # though an overlay may let some queries see ahead
        self.documents: Tensor | None = None  # [B, L] numbers of packed sequences
        self.is_understood = True  # if not, it keeps less than the others say
        self._read(mask_function)

    def _read(self, function: Any) -> None:
        maker = _maker(function)
        if maker == "and_masks":
            for part in captured(function, "mask_functions"):
                self._read(part)
        elif maker == "or_masks":
            parts = [x for x in captured(function, "mask_functions") if not _keeps_nothing(x)]
            if len(parts) == 1:
                self._read(parts[0])
            else:
                self.is_causal = self.is_causal or any(ModelMask(x).is_causal for x in parts)
                self.is_understood = False
        elif maker == "causal_mask_function":
            self.is_causal = True
            self._narrow(-1, 0)
        elif maker == "sliding_window_overlay":
            self._narrow(captured(function, "sliding_window") - 1, -1)
        elif maker == "sliding_window_bidirectional_overlay":
            size = captured(function, "sliding_window")
            self._narrow(size, size)
        elif maker == "chunked_overlay":  # it too counts from the first real token
            self.reach = self.reach._replace(chunk=captured(function, "chunk_size"))
        elif maker == "packed_sequence_mask_function":
            self.documents = captured(function, "packed_sequence_mask")
        elif maker == "remap_positions_for_packed_sequence":  # as we do for every pattern
            self._read(captured(function, "mask_function"))
        elif maker != "bidirectional_mask_function":
            self.is_understood = False

    def _narrow(self, before: int, after: int) -> None:
        old = self.reach
        self.reach = Reach(_nearer(old.before, before), _nearer(old.after, after), old.chunk)


def _nearer(first: int, second: int) -> int:
    return max(first, second) if first == -1 or second == -1 else min(first, second)


def _keeps_nothing(function: Any) -> bool:
    """As does the overlay for images, in a call that has none."""
    if _maker(function) != "blockwise_overlay" or torch.compiler.is_compiling():
        return False
    return bool((captured(function, "block_sequence_ids") < 0).all())


def _maker(function: Any) -> str | None:
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return None
    if not function.__code__.co_freevars:  # the compiler hides such a one's qualified name
        return function.__code__.co_name
    return function.__qualname__.partition(".")[0]
