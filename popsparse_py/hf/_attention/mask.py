"""The mask function. Its result describes the model's own mask in linear memory."""

from __future__ import annotations

import copy
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.tracing import is_compiling
from .. import _introspection, _layer_roles
from . import documents, registry
from .inputs import AttentionInputs, Window


def create(name: str, request: dict[str, Any]) -> Mask | None:
    """`request` has the arguments of transformers' `eager_mask`."""
    given = request.get("attention_mask")
    if isinstance(given, Mask):  # `generate` makes it ahead for a static cache
        return given
    mask = Mask(name, request)
    if not torch.compiler.is_compiling() and mask.callers_documents is None:
        documents.require_unpacked_cache(mask.positions, mask.shape)
    if not is_compiling() and mask.is_omitted_by_eager() and mask.callers_documents is None:
        # A model that knows no other attention may rely on getting None, as from eager's function.
        model = next(filter(_layer_roles.is_model, _introspection.calling_modules()), None)
        if model is not None and _layer_roles.is_eager_only(model) and mask.positions.q_slot == 0:
            return None
    return mask


class LazyTensor:
    """Stands for eager attention's `[B, 1, Lq, Lk]` mask, and builds it only if it is used."""

    ndim = 4

    def __init__(self, name: str, shape: tuple[int, ...], dtype: Any, device: Any) -> None:
        self.registered_name, self.shape, self.dtype, self.device = name, shape, dtype, device
        self.is_edited = False  # in place, so that only the tensor tells what is kept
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
        text = "meets a model that computes with its attention mask, which takes quadratic memory"
        registry.warn(self.registered_name, text)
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
        if func is torch.cat and args and len(args[0]) == 2:
            (own, rest), dim = args[0], args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            if dim in (-1, 3) and isinstance(own, Mask) and own.own.is_causal and not own.is_edited:
                return ConcatMask(own, rest)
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


class Mask(LazyTensor):
    """One forward pass's mask for one kind of layer."""

    def __init__(self, name: str, request: dict[str, Any]) -> None:
        batch, queries = request["batch_size"], request["q_length"]
        shape, dtype = (batch, 1, queries, request["kv_length"]), request.get("dtype")
        super().__init__(name, shape, dtype or torch.float32, request.get("device", "cpu"))
        self._request, self.own = request, _introspection.ModelMask(request["mask_function"])
        self.positions = _read_positions(request, self.own.window)
        self.key_mask = self.positions.key_mask
        self.memo: dict[Any, Any] = {}  # what one layer works out for the next
        # Kept here, since gradient checkpointing reruns a layer without its callers.
        self.callers_documents = documents.of_callers(
            batch, queries, self._real_queries(), self.device
        )

    def documents(self, position_ids: Any) -> Tensor | None:
        """The ids of packed documents, given the `position_ids` that a layer got, if any."""
        (batch, _, queries, _), found = self.shape, self.memo.get("documents")
        if found is None:
            given = None
            if is_compiling() or self.callers_documents is None:
                given = documents.from_positions(position_ids, batch, queries, self._real_queries())
            found = [
                x for x in (self.own.documents, self.callers_documents, given) if x is not None
            ]
            if not is_compiling():  # where a checkpointed layer may have no side effects
                self.memo["documents"] = found
        return sum(found[1:], found[0]) if found else None  # ids rise, so sums keep every border

    def _real_queries(self) -> Tensor | None:
        queries, keys = self.shape[2:]
        is_self_attention = queries > 1 and (self.own.is_causal or queries == keys)
        return self.positions.real_queries(queries) if is_self_attention else None

    def masks_only_padding(self) -> bool:
        return self.own.is_understood and self.own.window == Window() and self.own.documents is None

    def is_omitted_by_eager(self) -> bool:
        may_omit = self._request.get("allow_is_bidirectional_skip", False)
        return may_omit and self.masks_only_padding() and self.key_mask is None

    def is_plain_causal(self) -> bool:
        """Whether the last query attends to every key, so that sdpa may do without a mask."""
        (before, after, chunk), (queries, keys) = self.own.window, self.shape[2:]
        is_plain = self.own.is_understood and self.key_mask is None and after == 0
        is_wide = (before == -1 or keys <= before) and (chunk == -1 or keys < chunk)
        end = self.positions.q_slot + queries - self.positions.k_slot
        return is_plain and is_wide and not isinstance(end, Tensor) and end >= keys

    def _build(self) -> Tensor:
        from transformers import AttentionMaskInterface

        eager = AttentionMaskInterface()["eager"]
        tensor = eager(**{**self._request, "allow_is_bidirectional_skip": False})
        ids = self.callers_documents
        if ids is None or not self.own.is_causal or self.shape[2] != self.shape[3]:
            return tensor
        are_apart = ids.unsqueeze(2) != ids.unsqueeze(1)
        return tensor.masked_fill(are_apart.unsqueeze(1), torch.finfo(tensor.dtype).min)


class ConcatMask(LazyTensor):
    """For a decoder that appends other keys to its own: an encoder's, or compressed ones."""

    def __init__(self, first: Mask, rest: LazyTensor | Tensor) -> None:
        shape = *first.shape[:3], first.shape[3] + rest.shape[3]
        super().__init__(first.registered_name, shape, first.dtype, first.device)
        self.first, self.rest = first, rest

    def _build(self) -> Tensor:
        rest = self.rest.as_tensor() if isinstance(self.rest, LazyTensor) else self.rest
        return torch.cat([self.first.as_tensor(), rest], 3)


def _read_positions(request: dict[str, Any], window: Window) -> AttentionInputs:
    q_slot, k_slot = request.get("q_offset", 0), request.get("kv_offset", 0)
    if isinstance(q_slot, Tensor):  # a static cache's, which it goes on to change in place
        is_traced = torch.compiler.is_compiling()
        q_slot = request["q_offset"] = q_slot.clone() if is_traced else int(q_slot)
    padding, batch = request.get("attention_mask"), request["batch_size"]
    positions = AttentionInputs(q_slot=q_slot, k_slot=k_slot, window=window)
    if padding is None:
        return positions
    if padding.dim() != 2 or padding.shape[0] != batch:
        raise ValueError(
            f"attention_mask must be [{batch}, length], or have four dimensions, "
            f"got shape {tuple(padding.shape)}"
        )
    missing = k_slot + request["kv_length"] - padding.shape[1]
    if missing != 0:  # a static cache has slots past the end of the padding mask
        padding = functional.pad(padding, (0, missing))
    key_mask = padding.narrow(1, k_slot, request["kv_length"])
    starts = key_mask.byte().argmax(1)
    if k_slot != 0:
        starts = starts + k_slot - padding.narrow(1, 0, k_slot).sum(1)
    return positions._replace(key_mask=key_mask, starts=starts).simplified()
