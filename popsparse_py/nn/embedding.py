"""An embedding table in int8."""

from __future__ import annotations

from typing import Any, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._backends.interface import INT8_LARGEST, acc_dtype
from .._utils import checks
from . import _checkpoint

__all__ = ["QuantizedEmbedding"]

_CHUNK_ELEMENTS = 2**20


class QuantizedEmbedding(nn.Module):
    """An `nn.Embedding` with an int8 table. `ps.quantize(model, embeddings=True)` makes these.

    It uses only standard operators, so it compiles and exports as any other module does. The
    constructor gives a table of zeros, to load into.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The size of each row.
        padding_idx: Kept for the dense table that `ps.densify` makes.
        device: The device of the parameters.
        dtype: The floating-point type of `absmax` and of the output.

    Attributes:
        weight: int8 `[num_embeddings, 1, embedding_dim]`, in -127 to 127. It has a third dimension
            so that no loader can cast it into a float table.
        absmax: `[num_embeddings]`, each row's largest absolute value, for which 127 stands. It is
            all that can train.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 32))
        >>> report = ps.quantize(model, embeddings=True)
        >>> model[0].weight.dtype, model(torch.tensor([[4, 7]])).shape
        (torch.int8, torch.Size([1, 2, 32]))
    """

    # Settings of `nn.Embedding`, which peft reads and `densify` restores.
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False
    embed_scale: Any
    # If it replaces a subclass of transformers that multiplies rows by `embed_scale`, that class.
    _scaled_class: type | None = None

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings = checks.integer("num_embeddings", num_embeddings, 0)
        self.embedding_dim = checks.integer("embedding_dim", embedding_dim, 0)
        self.padding_idx = padding_idx
        absmax = torch.zeros(self.num_embeddings, device=device, dtype=dtype)
        checks.floating("dtype", absmax)
        # First, since models take their dtype from `next(self.parameters())`.
        self.absmax = nn.Parameter(absmax)
        weight = absmax.new_zeros(self.num_embeddings, 1, self.embedding_dim, dtype=torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        """Maps indices `[...]` to their rows, `[..., embedding_dim]`."""
        integers = functional.embedding(input, self.weight.flatten(1))
        rows = dequantized(integers, functional.embedding(input, self.absmax[:, None]))
        if self._scaled_class is None:
            return rows
        factor = self.embed_scale
        return rows * (factor.to(rows.dtype) if isinstance(factor, Tensor) else factor)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"

    def _load_from_state_dict(self, saved: Any, prefix: str, *args: Any) -> None:
        try:
            if prefix + "weight" in saved or prefix + "absmax" in saved:
                check_saved(saved, prefix, self)
        except ValueError as error:
            args[-1].append(str(error))
        else:
            super()._load_from_state_dict(saved, prefix, *args)


@torch.no_grad()
def quantized(name: str, table: Tensor) -> tuple[Tensor, Tensor]:
    """The `weight` and `absmax` for a float table. `name` describes it in an error."""
    if table.is_meta:
        raise ValueError(f"the weight of {name} must hold values, but it is on 'meta'")
    checks.floating(f"the weight of {name}", table)
    integers, absmax = torch.zeros_like(table, dtype=torch.int8), table.new_zeros(len(table))
    # A few rows at a time, since a table in float32 can outweigh its model.
    step = max(1, _CHUNK_ELEMENTS // max(1, table.shape[1]))
    for first in range(0, len(table) if table.numel() else 0, step):
        rows = table[first : first + step].to(acc_dtype(table.dtype))
        peaks = rows.abs().amax(1, keepdim=True)
        if not peaks.isfinite().all():
            raise ValueError(f"the weight of {name} must be finite to be quantized")
        absmax[first : first + step] = peaks[:, 0]
        integers[first : first + step] = (rows / peaks * INT8_LARGEST).nan_to_num_().round_()
    return integers[:, None].contiguous(), absmax


def dequantized(integers: Tensor, absmax: Tensor) -> Tensor:
    """Rows `[..., n]` with their `[..., 1]` largest values, as floats of the latter's dtype."""
    wide = acc_dtype(absmax.dtype)
    return (integers.to(wide) * (absmax.to(wide) / INT8_LARGEST)).to(absmax.dtype)


def check_saved(saved: Mapping[str, Any], prefix: str, table: Any) -> None:
    """Validates the saved tensors of an int8 table, for a `table` of either kind."""
    rows = table.num_embeddings
    for name, shape in ("absmax", (rows,)), ("weight", (rows, 1, table.embedding_dim)):
        if prefix + name not in saved:
            raise ValueError(
                f"an int8 table loads {prefix}weight and {prefix}absmax together, but "
                f"{prefix}{name} is missing"
            )
        _checkpoint.check_saved(prefix + name, saved[prefix + name], shape)
    weight, absmax = saved[prefix + "weight"], saved[prefix + "absmax"]
    if weight.dtype is not torch.int8:
        raise ValueError(f"cannot load {prefix}weight: it must be int8, got {weight.dtype}")
    if not absmax.is_floating_point() or not (absmax.is_meta or absmax.isfinite().all()):
        raise ValueError(f"cannot load {prefix}absmax: it must hold finite floats")
