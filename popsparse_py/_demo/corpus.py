"""Text as bytes, split into a part to train on and a part to hold out."""

from __future__ import annotations

import sysconfig
from pathlib import Path

import torch

MOST_BYTES = 2**26  # far more than the demo has time to look at


def read_text(path: Path | None = None) -> bytes:
    """The start of a file, or by default the source of Python's standard library."""
    if path is not None:
        with path.open("rb") as file:
            return file.read(MOST_BYTES)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return b"".join(source.read_bytes() for source in sources)


class Corpus:
    """A sample is `[1, context + 1]` bytes: the inputs, and one more for the last target."""

    def __init__(self, text: bytes, context: int) -> None:
        self.length = context + 1
        if len(text) < 2 * self.length:
            raise ValueError(
                f"the text has {len(text):,} bytes, but a context of {context:,} needs at least "
                f"{2 * self.length:,}: give a longer text or a shorter --context"
            )
        data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        held_out = max(self.length, len(text) // 20)
        self._training, self._held_out = data[:-held_out], data[-held_out:]

    def training_sample(self, generator: torch.Generator) -> torch.Tensor:
        starts = len(self._training) - self.length + 1
        start = int(torch.randint(starts, (), generator=generator))
        return self._training[None, start : start + self.length].long()

    def held_out_samples(self, most: int) -> list[torch.Tensor]:
        """Spread evenly over the held-out part."""
        samples = self._held_out.unfold(0, self.length, self.length)
        return list(samples[:: -(-len(samples) // most)].long().split(1))
