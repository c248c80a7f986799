"""The byte-level language model of `popsparse demo`, with its text and training loop."""

from __future__ import annotations

import sysconfig
from pathlib import Path
from typing import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import attention, patterns

_MAX_BYTES = 2**26  # far more than the demo has time to look at


def read_text(path: Path | None = None) -> bytes:
    """The start of a file, or by default the source of Python's standard library."""
    if path is not None:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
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


Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

PATTERN = patterns.causal() & (patterns.sliding_window(256) | patterns.global_tokens(4))


def sparse_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, PATTERN)


def _rotations(length: int, head_dim: int) -> Tensor:
    """Rotary positions, as unit complex numbers `[length, 1, 1, head_dim / 2]`."""
    angles = torch.outer(torch.arange(length), 1000.0 ** -torch.linspace(0, 1, head_dim // 2))
    return torch.polar(torch.ones(()), angles)[:, None, None]


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key = nn.Linear(width, 2 * width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Tensor, rotations: Tensor, attend: Attend) -> Tensor:
        normed = self.attention_norm(x)
        pairs = self.query_key(normed).unflatten(2, (2, self.heads, -1, 2))
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * rotations).flatten(4)
        q, k = rotated.permute(2, 0, 3, 1, 4)
        v = self.value(normed).unflatten(2, (self.heads, -1)).transpose(1, 2)
        x = x + self.output(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class ByteTransformer(nn.Module):
    def __init__(self, width: int = 128, heads: int = 4, layers: int = 2) -> None:
        super().__init__()
        self.head_dim = width // heads
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor, attend: Attend = sparse_attention) -> Tensor:
        """Logits `[batch, length, 256]` for the byte after each token."""
        x, rotations = self.embedding(tokens), _rotations(tokens.shape[1], self.head_dim)
        for layer in self.layers:
            x = layer(x, rotations, attend)
        return self.head(self.norm(x))


_PEAK_RATE = 6e-3


def loss_of(model: ByteTransformer, sample: Tensor, attend: Attend = sparse_attention) -> Tensor:
    logits = model(sample[:, :-1], attend)
    return functional.cross_entropy(logits.flatten(0, 1), sample[:, 1:].flatten())


def train(
    model: ByteTransformer, optimizer: torch.optim.Optimizer, corpus: Corpus, steps: int
) -> Iterator[float]:
    """Yields the loss after each step, and sets the optimizer's learning rate itself."""
    generator = torch.Generator().manual_seed(0)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = _PEAK_RATE * min((step + 1) / 10, 1, 3 * (1 - step / steps))
        optimizer.zero_grad()
        loss = loss_of(model, corpus.training_sample(generator))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield loss.item()


def held_out_loss(model: ByteTransformer, corpus: Corpus, samples: int = 8) -> float:
    with torch.no_grad():
        losses = [loss_of(model, sample) for sample in corpus.held_out_samples(samples)]
    return float(torch.stack(losses).mean())
