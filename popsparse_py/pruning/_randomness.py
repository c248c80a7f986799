"""Private states for the global random generators, so that a run can be replayed."""

from __future__ import annotations

import random
from typing import Any, Callable, Sequence, TypeVar

import numpy as np
import torch

_Result = TypeVar("_Result")


class Randomness:
    """Seeds torch, on the CPU and on `device`, NumPy and `random`, but only during `run`.

    The user's own `generators` start from their present state, to which each `run` returns them.
    """

    def __init__(self, seed: int, device: torch.device, generators: Sequence[Any] = ()) -> None:
        seed %= 2**32
        seeded = [torch.default_generator]
        seeded += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._generators = [*seeded, *generators]
        starts = [*(torch.Generator(x.device).manual_seed(seed) for x in seeded), *generators]
        self._states = [
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            *(x.get_state() for x in starts),
        ]

    def run(self, action: Callable[..., _Result], *args: Any) -> _Result:
        """Calls `action`, which goes on drawing from where the last one stopped."""
        outer = self._exchange(self._states)
        try:
            return action(*args)
        finally:
            self._states = self._exchange(outer)

    def _exchange(self, new: list[Any]) -> list[Any]:
        old = [random.getstate(), np.random.get_state(), *(x.get_state() for x in self._generators)]
        random.setstate(new[0])
        np.random.set_state(new[1])
        for generator, state in zip(self._generators, new[2:]):
            generator.set_state(state)
        return old
