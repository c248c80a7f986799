"""Turns what users have as data into a stream of calls of the model."""

from __future__ import annotations

from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

_REMEMBERED_BYTES = 2**30  # a generator may have no end


class Batch(NamedTuple):
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            return cls((), batch)
        return cls(batch if isinstance(batch, (list, tuple)) else [batch], {})

    def to(self, device: torch.device) -> Batch:
        def moved(x: Any) -> Any:
            return x.detach().to(device) if isinstance(x, Tensor) else x

        return Batch([*map(moved, self.args)], {name: moved(x) for name, x in self.kwargs.items()})

    def size_in_bytes(self) -> int:
        values = *self.args, *self.kwargs.values()
        return sum(x.numel() * x.element_size() for x in values if isinstance(x, Tensor))


def repeated(batches: Iterable[Any], device: torch.device) -> Iterator[Batch]:
    """Without end. A loader is read again, and so reshuffles; a generator has to be remembered."""
    if isinstance(batches, (Tensor, Mapping, str)) or not hasattr(batches, "__iter__"):
        raise TypeError(
            f"batches must be a list, loader or generator of batches, got {type(batches).__name__}"
        )
    if isinstance(batches, Iterator):
        remembered, room = [], _REMEMBERED_BYTES
        for given in batches:
            batch = Batch.of(given)
            if room > 0:
                remembered.append(given)
                room -= batch.size_in_bytes()
            yield batch.to(device)
        batches = remembered
    while True:
        is_empty = True
        for given in batches:
            is_empty = False
            yield Batch.of(given).to(device)
        if is_empty:
            raise ValueError("batches must not be empty")
