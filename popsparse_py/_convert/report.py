"""The report of `sparsify`, `quantize` and `distill`, and the byte counts in it."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Dict, Mapping

from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from . import tables
from .replace import is_int8, is_sparse

# A report prints at most this many unconvertible weights, each at least this share of the model.
_MAX_LISTED = 8
_MIN_SHARE = 0.001


@dataclass(frozen=True)
class LayerReport:
    """What happened to one layer.

    Attributes:
        density: Kept elements over all elements.
        bytes_before: The size of the weight, its layout and any scales, before the conversion.
        bytes_after: The same after it.
        reason: Why the layer was skipped, or None if it was converted.
    """

    density: float
    bytes_before: int
    bytes_after: int
    reason: str | None = None


class Report(Dict[str, LayerReport]):
    """Maps the name of each included layer to its `LayerReport`, and prints as a table.

    Attributes:
        model_bytes: The size of all parameters and layouts, before the conversion.
        unconvertible: The size of each weight that belongs to no linear layer, largest first.
    """

    # Class defaults, since older pickles lack both.
    model_bytes: int | None = None
    unconvertible: Mapping[str, int] = MappingProxyType({})

    @property
    def converted(self) -> list[str]:
        """The names of the converted layers."""
        return [name for name, layer in self.items() if layer.reason is None]

    @property
    def bytes_before(self) -> int:
        """The total size of the included layers, before the conversion."""
        return sum(layer.bytes_before for layer in self.values())

    @property
    def bytes_after(self) -> int:
        """The total size of the included layers, after the conversion."""
        return sum(layer.bytes_after for layer in self.values())

    def __repr__(self) -> str:
        rows: list[Any] = [
            (name, x.density, x.bytes_before, x.bytes_after, x.reason and f"skipped: {x.reason}")
            for name, x in self.items()
        ]
        total = f"{len(self.converted)} of {len(self)} converted"
        rows.append((total, None, self.bytes_before, self.bytes_after, None))
        headers = "layer", "density", "bytes before", "bytes after", ""
        lines = [tabulate(rows, headers, "plain", floatfmt=".1%", intfmt=",")]
        if self.model_bytes:
            share = sum(self[name].bytes_before for name in self.converted) / self.model_bytes
            after = self.model_bytes - self.bytes_before + self.bytes_after
            lines.append(
                f"The converted layers were {share:.1%} of the whole model, "
                f"which goes from {self.model_bytes:,} to {after:,} bytes"
            )
            lines += self._large_weights(self.model_bytes)
        return "\n".join(lines)

    def _large_weights(self, model_bytes: int) -> list[str]:
        shares = {name: size / model_bytes for name, size in self.unconvertible.items()}
        large = [name for name, share in shares.items() if share >= _MIN_SHARE][:_MAX_LISTED]
        if not large:
            return []
        lines = [f"{sum(shares.values()):.1%} of it is in weights that cannot be converted:"]
        lines += [f"{shares.pop(name):7.1%}  {name}" for name in large]
        if shares:
            lines.append(f"{sum(shares.values()):7.1%}  {len(shares)} more")
        return lines


def nbytes(tensor: Tensor) -> int:
    return 0 if is_lazy(tensor) else tensor.numel() * tensor.element_size()


def bytes_of(layer: Any) -> int:
    """The size of a layer's weight, layout and scales."""
    if tables.is_int8(layer):
        return nbytes(layer.weight) + nbytes(layer.absmax)
    scales = nbytes(layer.scale) if is_int8(layer) else 0
    return nbytes(layer.weight) + _layout_bytes(layer) + scales


def model_bytes(model: nn.Module) -> int:
    return sum(map(nbytes, model.parameters())) + sum(map(_layout_bytes, model.modules()))


def _layout_bytes(layer: nn.Module) -> int:
    return nbytes(layer.get_buffer("layout")) if is_sparse(layer) else 0
