"""The arguments of one forward pass, and the tensors in nested containers."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from .._utils.interrupts import with_cleanup
from . import _texts

Path = Tuple[Any, ...]  # the keys and indices that lead to a tensor in nested containers


class Batch(NamedTuple):
    """The arguments of one forward pass."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def to(self, device: torch.device) -> Batch:
        def moved(x: Any) -> Any:
            if type(x) is dict:
                return {name: moved(value) for name, value in x.items()}
            return x.detach().to(device) if isinstance(x, Tensor) else x

        return Batch([*map(moved, self.args)], moved(dict(self.kwargs)))

    def run(self, model: nn.Module, hooks: Mapping[nn.Module, Callable[..., Any]]) -> Any:
        """The model's output, with forward hooks of `(module, args, kwargs, output)` installed."""
        args, kwargs = copy.deepcopy(self)  # a model may write into its input
        handles = []

        def forward() -> Any:
            for module, hook in hooks.items():
                handles.append(module.register_forward_hook(hook, with_kwargs=True))
            return _texts.result_of(model, model(*args, **kwargs))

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


def digest(value: Any) -> str:
    """A hash of the ordinary tensors in nested containers."""
    found = hashlib.sha256()
    for _, x in tensors(value):
        if x.layout is torch.strided and not (x.is_nested or x.is_quantized):
            flat = x.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            found.update(flat.view(torch.uint8).numpy().data)
    return found.hexdigest()


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device
