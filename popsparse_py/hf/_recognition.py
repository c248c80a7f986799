"""Reads transformers' mask functions as patterns, since evaluating one takes quadratic time."""

from __future__ import annotations

from typing import Any, Callable

from torch import Tensor

from .. import patterns
from ..patterns import Pattern


class ModelMask:
    """What a mask function asks for, apart from padding."""

    def __init__(self, mask_function: Callable[..., Any]) -> None:
        self.pattern: Pattern = patterns.full()
        self.causal = False
        self.documents: Tensor | None = None  # [B, L] ids of packed sequences
        self._read(mask_function)

    def _read(self, function: Any, remapped: bool = False) -> None:
        name = getattr(function, "__qualname__", repr(function))
        known = getattr(function, "__module__", None) == "transformers.masking_utils"
        maker = name.partition(".")[0] if known else None
        if maker == "and_masks":
            for part in _captured(function, "mask_functions"):
                self._read(part, remapped)
        elif maker == "causal_mask_function":
            self.causal = True
            self.pattern &= patterns.causal()
        elif maker == "sliding_window_overlay":
            self.pattern &= patterns.band(_captured(function, "sliding_window") - 1, -1)
        elif maker == "sliding_window_bidirectional_overlay":
            reach = _captured(function, "sliding_window")
            self.pattern &= patterns.band(reach, reach)
        elif maker == "chunked_overlay" and not remapped:  # it too counts from the first real token
            self.pattern &= patterns.block_diagonal(_captured(function, "chunk_size"))
        elif maker == "packed_sequence_mask_function":
            self.documents = _captured(function, "packed_sequence_mask")
        elif maker == "remap_positions_for_packed_sequence":
            # This shifts each document's positions, which changes no band.
            self._read(_captured(function, "mask_function"), remapped=True)
        elif maker != "bidirectional_mask_function":
            raise ValueError(
                f"block-sparse attention cannot honour the mask function {name}"
                f"{' on packed sequences' * remapped}: it knows causal, bidirectional, "
                "sliding-window, chunked and packed masks"
            )


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
