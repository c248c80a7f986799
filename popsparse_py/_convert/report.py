"""What `sparsify` did to each layer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Dict


@dataclass(frozen=True)
class LayerReport:
    """Bytes are those of the weight and its layout. A layer left alone has a `reason`."""

    density: float
    bytes_before: int
    bytes_after: int
    reason: str | None = None


class Report(Dict[str, LayerReport]):
    """A dictionary from the name of each included layer to what became of it."""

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
        return "\n".join(lines)
