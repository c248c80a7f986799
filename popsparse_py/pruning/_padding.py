"""Finds the padding masks of a batch, and drops padded positions from a model's activations."""

from __future__ import annotations

import inspect
import re
from typing import Iterator

import torch
from torch import Tensor, nn

from ._batches import Batch, Path, tensors

# Names of arguments. The first two are the conventions of transformers and of torch.nn.
_ONE_IS_REAL = re.compile(r"(decoder_)?attention_mask")
_ONE_IS_PADDING = re.compile(r".*key_padding_mask")
_MASK = re.compile(r"mask(?![a-z])|pad")
_LENGTHS = re.compile(r"(?<![a-z])len(gth)?s?$")
_NOT_PADDING = re.compile(r"ids|indices|type|segment|label|loss|global|special|head|causal|pixel")
_OF_DECODER = re.compile(r"^dec|tgt|trg|target|^labels$")
# Names of modules and outputs.
_SIDE = re.compile(r"(?<![a-z])(enc|dec|^logits$|^last_hidden_state$)")

_IGNORED_LABEL = -100
_ADDITIVE = -1000  # an additive mask is below this at padding


class Padding:
    """The padding of one batch, for a model that may have an encoder and a decoder."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        configs = (getattr(x, "config", None) for x in (model, *model.children()))
        self._has_decoder = any(getattr(x, "is_encoder_decoder", False) for x in configs)
        self._model = model
        found: dict[bool, list[tuple[int, Tensor]]] = {False: [], True: []}
        for name, rank, real in _masks(model, batch):
            if name != "labels" or self._has_decoder:
                found[bool(_OF_DECODER.search(name))].append((rank, real))
        self._source, self._target = (
            [real for rank, real in side if rank == min(rank for rank, _ in side)]
            for side in found.values()
        )

    def rows(self, x: Tensor, path: Path) -> Tensor:
        """`x` as `[rows, features]`, without padding. `path` names its module or output."""
        masks = self._source + self._target
        sides = _SIDE.findall(".".join(map(str, path)))
        if sides and (self._has_decoder or self._target):
            masks = self._source if sides[-1] == "enc" else self._target
        for view in self._batch_first_views(x, masks):
            fitting = [real for real in masks if real.shape == view.shape[:2]]
            if fitting:
                x = view[torch.stack(fitting).all(0).to(x.device)]
                break
        return x.flatten(0, -2) if x.dim() > 1 else x[None]

    def _batch_first_views(self, x: Tensor, masks: list[Tensor]) -> Iterator[Tensor]:
        """Each way in which `x` could be `[batch, length, ...]`, the likeliest first."""
        if x.dim() > 2 or (x.dim() == 2 and self._ends_in_length(x, masks)):
            yield x
        if x.dim() > 2:
            yield x.transpose(0, 1)
        if x.dim() > 3 or (x.dim() == 3 and self._ends_in_length(x, masks)):
            yield x.transpose(1, 2)  # heads or channels come before the length
        if x.dim() < 3:
            yield from (x.unflatten(0, real.shape) for real in masks if real.numel() == len(x))

    def _ends_in_length(self, x: Tensor, masks: list[Tensor]) -> bool:
        """A last dimension that is as long as a mask holds features, if a layer has so many."""
        widths = (getattr(layer, "out_features", None) for layer in self._model.modules())
        return any(real.shape[1] == x.shape[-1] for real in masks) and x.shape[-1] not in widths


def _masks(model: nn.Module, batch: Batch) -> Iterator[tuple[str, int, Tensor]]:
    """Each argument that may mark padding: its name, its rank (0 is surest), its real tokens."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    arguments = {**dict(zip(names, batch.args)), "": batch.args[len(names) :], **batch.kwargs}
    inputs = {
        at: x for at, x in tensors(arguments) if x.layout is torch.strided and not x.is_nested
    }
    for position, (path, x) in enumerate(inputs.items()):
        name = [key for key in path if isinstance(key, str)][-1]
        if _ONE_IS_REAL.fullmatch(name) or _ONE_IS_PADDING.fullmatch(name):
            yield name, 0, _real_tokens(name, x)
        elif name == "labels" and x.dim() == 2:
            yield name, 1, x != _IGNORED_LABEL
        elif _LENGTHS.search(name) and x.dim() == 1 and not x.is_floating_point():
            for length in {n for other in inputs.values() for n in other.shape if n >= x.max()}:
                yield name, 1, torch.arange(length, device=x.device) < x[:, None]
        elif len(inputs) > 1 and not _NOT_PADDING.search(name) and _is_binary(x):
            if _MASK.search(name):
                yield name, 1, _real_tokens(name, x)
            elif x.dim() == 2 and ((x != 0).diff().sum(1) <= 1).all():  # padded at one end
                yield name, 2 + position, _real_tokens(name, x)


def _is_binary(x: Tensor) -> bool:
    is_low = x < _ADDITIVE if x.is_floating_point() else False
    return bool(((x == 0) | (x == 1) | is_low).all())


def _real_tokens(name: str, mask: Tensor) -> Tensor:
    """Bool `[batch, length]`, from a mask of any rank and convention."""
    if mask.dim() > 2 and mask.shape[-1] in (1, mask.shape[-2]):
        mask = mask[..., 0] if mask.shape[-1] == 1 else mask.diagonal(0, -2, -1)
    mask = mask.flatten(1, -2)[:, -1] if mask.dim() > 2 else torch.atleast_2d(mask)
    if mask.is_floating_point() and mask.max() <= 0:
        return mask > _ADDITIVE
    ones = mask != 0
    if _ONE_IS_REAL.fullmatch(name) or _ONE_IS_PADDING.fullmatch(name):
        return ones if _ONE_IS_REAL.fullmatch(name) else ~ones
    # Other names come in both conventions. No sequence is all padding, and most are padded right.
    if ones.all(1).any():
        return ones
    has_row_of_zeros, starts_at_zero = not ones.any(1).all(), not ones[:, 0].any()
    may_mark_padding = mask.dtype is torch.bool or "pad" in name
    return ~ones if has_row_of_zeros or (starts_at_zero and may_mark_padding) else ones
