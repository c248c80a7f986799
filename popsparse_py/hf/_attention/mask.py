"""The mask hook. What it returns describes the model's own mask, and is of linear size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat.tracing import is_compiling
from .. import _callers, _survey
from .._recognition import ModelMask
from . import documents as _documents
from .inputs import Places, Reach
from .lazy_tensor import LazyTensor


class Mask(LazyTensor):
    def __init__(self, name: str, request: dict[str, Any]) -> None:
        batch, queries = request["batch_size"], request["q_length"]
        shape, dtype = (batch, 1, queries, request["kv_length"]), request.get("dtype")
        super().__init__(name, shape, dtype or torch.float32, request.get("device", "cpu"))
        self._request, self.own = request, ModelMask(request["mask_function"])
        self.places, self.key_mask = _read_padding(request, self.own.documents)
        self.memo: dict[Any, Any] = {}  # what one layer works out for the next
        # Kept here, since checkpointing runs a layer again without its callers.
        self.document_ends = None if is_compiling() else _documents.of_callers(batch * queries)
        self.lacks_document_ends = _documents.are_out_of_reach()

    def is_by_key(self) -> bool:
        """Whether it hides padding at most."""
        return self.own.is_understood and self.own.reach == Reach() and self.own.documents is None

    def is_omitted_by_eager(self) -> bool:
        may_omit = self._request.get("allow_is_bidirectional_skip", False)
        return may_omit and self.is_by_key() and self.key_mask is None

    def _build(self) -> Tensor:
        from transformers import AttentionMaskInterface

        eager = AttentionMaskInterface()["eager"]
        tensor = eager(**{**self._request, "allow_is_bidirectional_skip": False})
        (batch, _, queries, keys), ends = self.shape, self.document_ends
        if ends is None or not self.own.is_causal or queries != keys:
            return tensor
        numbers = _documents.numbered(ends, batch, queries, tensor.device)[:, None]
        are_apart = numbers[..., None] != numbers[:, :, None]
        return tensor.masked_fill(are_apart, torch.finfo(tensor.dtype).min)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat and args and len(args[0]) == 2:
            (own, rest), dim = args[0], args[1] if len(args) > 1 else (kwargs or {}).get("dim")
            if dim in (-1, 3) and isinstance(own, Mask) and own.own.is_causal and not own.is_edited:
                return Joined(own, rest)
        return LazyTensor.__torch_function__(func, types, args, kwargs)


class Joined(LazyTensor):
    """For a decoder that appends other keys to its own: an encoder's, or compressed ones."""

    def __init__(self, first: Mask, rest: LazyTensor | Tensor) -> None:
        shape = *first.shape[:3], first.shape[3] + rest.shape[3]
        super().__init__(first.registered_name, shape, first.dtype, first.device)
        self.first, self.rest = first, rest

    def _build(self) -> Tensor:
        rest = self.rest.as_tensor() if isinstance(self.rest, LazyTensor) else self.rest
        return torch.cat([self.first.as_tensor(), rest], 3)


def create(name: str, **request: Any) -> Mask | None:
    """`request` has the arguments of transformers' `eager_mask`."""
    given = request.get("attention_mask")
    if isinstance(given, Mask):  # `generate` makes it ahead for a static cache
        return given
    mask = Mask(name, request)
    if not is_compiling() and mask.is_omitted_by_eager() and mask.document_ends is None:
        # A model that knows no other attention may rely on getting none, as from eager's hook.
        model = next(filter(_survey.is_model, _callers.running()), None)
        if model is not None and _survey.is_eager_only(model) and mask.places.q_slot == 0:
            return None
    return mask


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
