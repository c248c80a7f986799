"""The mask hook. What it returns describes the model's own mask, and is of linear size."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from .._internal import imports
from . import _warnings
from ._call import Places
from ._recognition import ModelMask


class Mask:
    """Travels through the model in place of eager attention's `[B, 1, Lq, Lk]` tensor.

    It turns into that tensor for a model that computes with it.
    """

    ndim = 4

    def __init__(self, name: str, request: dict[str, Any]) -> None:
        self._name, self._request, self._tensor = name, request, None
        self.own = ModelMask(request["mask_function"])
        self.shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
        self.places, self.key_mask = _read_padding(request, self.own.documents)
        self.memo: dict[Any, Any] = {}  # what one layer works out for the next

    def as_tensor(self) -> Tensor:
        if self._tensor is None:
            eager = imports.load("transformers").AttentionMaskInterface()["eager"]
            self._tensor = eager(**{**self._request, "allow_is_bidirectional_skip": False})
        return self._tensor  # type: ignore[return-value]

    def dim(self) -> int:
        return self.ndim

    def _used(self) -> Tensor:
        _warnings.of_dense_mask(self._name)
        return self.as_tensor()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("dtype", "device") and name in self._request:
            return self._request[name]
        return getattr(self._used(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = {name: _with_tensors(x) for name, x in (kwargs or {}).items()}
        return func(*_with_tensors(args), **keywords)

    __hash__ = object.__hash__


def _with_tensors(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_with_tensors, x))
    return x._used() if isinstance(x, Mask) else x


def _delegated(name: str) -> Callable[..., Any]:
    return lambda *operands: getattr(Tensor, name)(*_with_tensors(operands))


for _name in "add radd sub rsub mul rmul truediv neg eq ne lt le gt ge getitem setitem".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _delegated(f"__{_name}__"))


def create(name: str, **request: Any) -> Mask:
    """`request` has the arguments of transformers' `eager_mask`."""
    given = request.get("attention_mask")
    # `generate` makes the mask ahead for a static cache, and the model then asks again.
    return given if isinstance(given, Mask) else Mask(name, request)


def _read_padding(request: dict[str, Any], documents: Any) -> tuple[Places, Tensor | None]:
    may_read = not torch.compiler.is_compiling()
    q_slot, k_slot = request.get("q_offset", 0), request.get("kv_offset", 0)
    if isinstance(q_slot, Tensor):  # a static cache's, which it goes on to change in place
        q_slot = request["q_offset"] = int(q_slot) if may_read else q_slot.clone()
    padding, batch = request.get("attention_mask"), request["batch_size"]
    if padding is None:
        return Places(q_slot, k_slot, None, documents), None
    if padding.dim() != 2 or len(padding) != batch:
        raise ValueError(
            f"attention_mask must be [{batch}, length], or have four dimensions, "
            f"got shape {tuple(padding.shape)}"
        )
    # A static cache has slots past the end of the padding mask.
    missing = k_slot + request["kv_length"] - padding.shape[1]
    key_mask = functional.pad(padding, (0, missing))[:, k_slot:]
    starts = padding.byte().argmax(1)
    if may_read:
        places = Places(q_slot, k_slot, starts if starts.any() else None, documents)
        return places, None if key_mask.all() else key_mask
    return Places(q_slot, k_slot, starts, documents), key_mask
