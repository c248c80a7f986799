"""What `sparsify` or `quantize` did to each layer."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType
from typing import Dict, Mapping

# The report prints at most so many weights that cannot be converted, of at least this share each.
_LISTED = 8
_LARGE = 0.001


@dataclass(frozen=True)
class LayerReport:
    """Bytes count the weight, its layout and any scales. A layer left alone has a `reason`."""

    density: float
    bytes_before: int
    bytes_after: int
    reason: str | None = None


class Report(Dict[str, LayerReport]):
    """A dictionary from the name of each included layer to what became of it."""

    # Of all parameters and layouts, before the conversion. The first release's pickles lack both.
    model_bytes: int | None = None
    # The bytes of each weight that is no linear layer's, such as a convolution's, largest first.
    unconvertible: Mapping[str, int] = MappingProxyType({})

    @property
    def converted(self) -> list[str]:
        return [name for name, layer in self.items() if layer.reason is None]

    @property
    def bytes_before(self) -> int:
        return sum(layer.bytes_before for layer in self.values())

    @property
    def bytes_after(self) -> int:
        return sum(layer.bytes_after for layer in self.values())

    def __repr__(self) -> str:
        total = f"{len(self.converted)} of {len(self)} converted"
        width = max(map(len, [*self, total]))

        def line(name: str, density: str, before: str, after: str) -> str:
            return f"{name:{width}}  {density:>7}  {before:>13}  {after:>13}"

        lines = [line("layer", "density", "bytes before", "bytes after")]
        for name, layer in self.items():
            sizes = f"{layer.bytes_before:,}", f"{layer.bytes_after:,}"
            note = "" if layer.reason is None else f"  left alone: {layer.reason}"
            lines.append(line(name, f"{layer.density:.1%}", *sizes) + note)
        lines.append(line(total, "", f"{self.bytes_before:,}", f"{self.bytes_after:,}"))
        if self.model_bytes:
            lines += self._whole_model(self.model_bytes) + self._large_weights(self.model_bytes)
        return "\n".join(lines)

    def _whole_model(self, before: int) -> list[str]:
        share = sum(self[name].bytes_before for name in self.converted) / before
        after = before - self.bytes_before + self.bytes_after
        return [
            f"The converted layers were {share:.1%} of the whole model, "
            f"which goes from {before:,} to {after:,} bytes"
        ]

    def _large_weights(self, model_bytes: int) -> list[str]:
        shares = {name: size / model_bytes for name, size in self.unconvertible.items()}
        large = [name for name, share in shares.items() if share >= _LARGE][:_LISTED]
        if not large:
            return []
        lines = [f"{sum(shares.values()):.1%} of it is in weights that cannot be converted:"]
        lines += [f"{shares.pop(name):7.1%}  {name}" for name in large]
        if shares:
            lines.append(f"{sum(shares.values()):7.1%}  {len(shares)} more")
        return lines
