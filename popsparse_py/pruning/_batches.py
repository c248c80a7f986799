"""Turns a user's data into a stream of batches, and runs a model on them."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from .._utils.interrupts import with_cleanup

Path = Tuple[Any, ...]  # the keys and indices that lead to a tensor in nested containers

_CACHED_BYTES = 2**30  # a generator may be endless


class Batch(NamedTuple):
    """The arguments of one forward pass."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, batch: Any, device: torch.device) -> Batch:
        def moved(x: Any) -> Any:
            return x.detach().to(device) if isinstance(x, Tensor) else x

        if isinstance(batch, Mapping):
            return cls((), {name: moved(x) for name, x in batch.items()})
        return cls([*map(moved, batch if isinstance(batch, (list, tuple)) else [batch])], {})

    def run(self, model: nn.Module, hooks: Mapping[nn.Module, Callable[..., Any]]) -> Any:
        """The model's output, with forward hooks of `(module, args, kwargs, output)` installed."""
        args, kwargs = copy.deepcopy(self)  # a model may write into its input
        handles = []

        def forward() -> Any:
            for module, hook in hooks.items():
                handles.append(module.register_forward_hook(hook, with_kwargs=True))
            return model(*args, **kwargs)

        def remove_hooks() -> None:
            for handle in handles:
                handle.remove()

        return with_cleanup(forward, remove_hooks)


def tensors(value: Any, path: Path = ()) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in nested containers, except empty ones and scalars, such as a loss."""
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Tensor) and value.dim() > 0 and value.numel() > 0:
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in items:
            yield from tensors(item, (*path, key))


def check(batches: Any) -> None:
    if isinstance(batches, (Tensor, Mapping, str)) or not hasattr(batches, "__iter__"):
        raise TypeError(
            f"batches must be a list, loader or generator of batches, got {type(batches).__name__}"
        )


def repeated(batches: Iterable[Any], device: torch.device) -> Iterator[Batch]:
    """Cycles through `batches`. A loader is read again, and reshuffles; a generator is cached."""
    check(batches)
    if isinstance(batches, Iterator):
        cached, room = [], _CACHED_BYTES
        for given in batches:
            if room > 0:
                cached.append(given)
                room -= sum(x.numel() * x.element_size() for _, x in tensors(given))
            yield Batch.of(given, device)
        batches = cached
    while True:
        is_empty = True
        for given in batches:
            is_empty = False
            yield Batch.of(given, device)
        if is_empty:
            raise ValueError("batches must not be empty")
