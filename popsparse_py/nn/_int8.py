"""The stored form of an int8 layer (docs/formats.md): quantizes to it, and validates loads.

The layer's `layout` tensor starts with one more integer than a float layer's: the int8 tag. Loaders
that bypass the module cast tensors and skip unknown keys, but they do compare shapes, so the tag
keeps them from loading one kind of layer into the other.
"""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._backends.interface import INT8_LARGEST, INT8_LONGEST_SUM, acc_dtype
from .._backends.portable import rotation
from .._backends.portable.blocks import fill_masked
from .._layout import int8_form, serialization
from .._utils import checks
from ..layout import Layout

_CHUNK_ELEMENTS = 2**16
_TINY = torch.finfo(torch.float32).tiny
_REMEDY = "ps.load_sparse gives each layer of a model the kind that was saved"
SHARDS_REMEDY = (
    "If the checkpoint is sharded, merge the shards into one state_dict and load that, or use "
    "ps.hf.from_pretrained"
)


def rotated(layout: Layout) -> Layout:
    """The layout that a newly quantized layer holds."""
    return Layout(int8_form.rotated(layout._index))


def encode(layout: Layout, is_int8: bool) -> np.ndarray:
    """The contents of a layer's `layout` tensor."""
    return (int8_form if is_int8 else serialization).encode(layout._index)


def has_tag(serialized: Any) -> bool:
    return _first_word(serialized) < 0


def decode(serialized: Any, is_int8: bool) -> Layout:
    """Reads a tensor or an array. Raises if a layer of the other kind saved it."""
    first = _first_word(serialized)
    if first < 0 and not is_int8:
        raise ValueError(f"it is an int8 layer's, but this layer holds floats: {_REMEDY}")
    if first > 0 and is_int8:
        raise ValueError(f"it is a float layer's, but this layer is int8: {_REMEDY}")
    if isinstance(serialized, np.ndarray):
        return Layout(int8_form.decode(serialized))
    if first < 0 and serialized.dtype is torch.int32:
        return Layout(int8_form.decode(serialized.cpu().numpy()))
    return Layout.from_tensor(serialized)


def _first_word(serialized: Any) -> int:
    """0 for anything but an integer vector, which the layout's decoder then refuses."""
    if isinstance(serialized, Tensor):
        is_plain = serialized.layout is torch.strided and not (
            serialized.is_meta or serialized.is_nested
        )
        if not is_plain or serialized.dtype not in checks.INTEGER_DTYPES:
            return 0
    elif not isinstance(serialized, np.ndarray) or serialized.dtype.kind != "i":
        return 0
    return int(serialized[0]) if serialized.ndim == 1 and len(serialized) else 0


def check_sums(name: str, layout: Layout) -> None:
    longest = int(np.diff(layout._index.row_offsets).max(initial=0)) * layout.block[1]
    if longest > INT8_LONGEST_SUM:
        raise ValueError(
            f"{name} stores {longest:,} inputs for one output, but an int8 layer takes at most "
            f"{INT8_LONGEST_SUM:,}, or its sums could overflow"
        )


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def quantized(name: str, weight: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Float `[blocks, height, width]` as int8, and the float32 scale of each output."""
    if weight.is_meta:
        raise ValueError(f"the weight of {name} must hold values, but it is on 'meta'")
    checks.floating(f"the weight of {name}", weight)
    check_sums(name, layout)
    index, size, height = layout._index, layout._rotation, layout.block[0]
    values, rows = fill_masked(weight, index), layout.block_indices()[1].to(weight.device)
    integers = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scale = weight.new_zeros(index.grid[0], height, dtype=torch.float32)
    # A few block rows at a time: an output head in float32 can outweigh its model, and large
    # temporaries between the results leave the heap full of holes.
    step = max(1, _CHUNK_ELEMENTS // max(1, height * layout.shape[1]))
    for first in range(0, index.grid[0], step):
        own = slice(*index.row_offsets[[first, min(first + step, index.grid[0])]].tolist())
        part = values[own].to(acc_dtype(weight.dtype))
        if size > 1:
            part = (part.unflatten(2, (-1, size)) @ rotation.matrix(part, size)).flatten(2)
        peaks = part.abs().amax(2).float()
        if not peaks.isfinite().all():
            raise ValueError(f"the weight of {name} must be finite in float32 to be quantized")
        peaks = (peaks / INT8_LARGEST).clamp_(min=_TINY)
        scale.scatter_reduce_(0, rows[own, None].expand(peaks.shape), peaks, "amax")
        integers[own] = (part / scale[rows[own], :, None]).round_()
    # The inputs are divided by `size` as they are rotated, and so were these weights.
    return integers, scale.flatten()[: layout.shape[0]].clamp(min=_TINY) * size


def dequantized(weight: Tensor, scale: Tensor, layout: Layout) -> Tensor:
    """The float32 `[blocks, height, width]` that an int8 weight stands for."""
    scales = functional.pad(scale.detach(), (0, -len(scale) % layout.block[0]))
    scales = scales.view(-1, layout.block[0], 1)[layout.block_indices()[1].to(scale.device)]
    return rotation.rotate_back(weight.float(), layout._rotation) * scales


def check_kind(state_dict: Mapping[str, Any], prefix: str, is_int8: bool) -> None:
    """Checks that a saved layer is of this kind, float or int8, even if its layout is missing."""
    keys = [prefix + name for name in ("weight", "scale", "layout")]
    missing = [key for key in keys if key not in state_dict]
    if is_int8 and 0 < len(missing) < len(keys):  # none has a meaning without the others
        raise ValueError(
            f"an int8 layer loads {', '.join(keys)} together, but {missing[0]} is missing. "
            + SHARDS_REMEDY
        )
    if not is_int8 and getattr(state_dict.get(keys[0]), "dtype", None) is torch.int8:
        raise ValueError(
            f"cannot load {prefix}weight: it is int8, but this layer holds floats: {_REMEDY}"
        )


def check_values(state_dict: Mapping[str, Any], prefix: str, layout: Layout) -> None:
    """Validates a saved weight and scale, whose shapes are known to fit `layout`."""
    weight, scale = state_dict[prefix + "weight"], state_dict[prefix + "scale"]
    for name, saved, dtype in ("weight", weight, torch.int8), ("scale", scale, torch.float32):
        if saved.dtype is not dtype or saved.layout is not torch.strided:
            raise ValueError(
                f"cannot load {prefix}{name}: an int8 layer's must be a dense tensor of {dtype}, "
                f"got {saved.dtype} in {saved.layout}"
            )
    check_sums(f"{prefix}layout", layout)
    if not scale.is_meta and not scale.isfinite().all():
        raise ValueError(f"cannot load {prefix}scale: it must be finite")
    if weight.is_meta or not weight.numel():
        return
    if weight.min() < -INT8_LARGEST:
        raise ValueError(f"cannot load {prefix}weight: it must lie in [-127, 127], got -128")
    if not torch.equal(fill_masked(weight, layout._index), weight):
        raise ValueError(f"cannot load {prefix}weight: its slots outside the mask must be zero")
