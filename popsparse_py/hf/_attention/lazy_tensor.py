"""An object that stands for a mask of length squared, and builds it only when someone computes."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch import Tensor

from . import warnings


class LazyTensor:
    """Travels through the model in place of eager attention's `[B, 1, Lq, Lk]` tensor."""

    ndim = 4

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self.registered_name, self.shape, self.dtype, self.device = name, shape, dtype, device
        self.is_edited = False  # in place, so that only the tensor tells what it keeps
        self._tensor: Tensor | None = None

    def _build(self) -> Tensor:
        raise NotImplementedError

    def as_tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = self._build().to(self.device)
        return self._tensor

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Stays lazy, since a `device_map` sends every argument of a layer to its device."""
        old = torch.empty(0, dtype=self.dtype, device=self.device)
        new = old.to(*args, **kwargs)
        if new.dtype != old.dtype or self.is_edited or kwargs.get("copy"):
            return self._used().to(*args, **kwargs)
        if new.device == old.device:
            return self
        moved = copy.copy(self)
        moved.device, moved._tensor = new.device, None
        return moved

    def _used(self) -> Tensor:
        warnings.of_dense_mask(self.registered_name)
        return self.as_tensor()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self.is_edited = self.is_edited or name.endswith("_")
        return getattr(self._used(), name)

    def __setitem__(self, where: Any, value: Any) -> None:
        self.is_edited = True
        self._used()[where] = _with_tensors(value)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: _with_tensors(x) for name, x in (kwargs or {}).items()}
        return func(*_with_tensors(args), **keywords)

    __hash__ = object.__hash__


def _with_tensors(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_with_tensors, x))
    return x._used() if isinstance(x, LazyTensor) else x


def _delegated(name: str) -> Callable[..., Any]:
    return lambda *operands: getattr(Tensor, name)(*_with_tensors(operands))


for _name in "add radd sub rsub mul rmul truediv neg eq ne lt le gt ge getitem".split():  # noqa: SIM905
    setattr(LazyTensor, f"__{_name}__", _delegated(f"__{_name}__"))
