"""A causal transformer over bytes, whose attention is passed in."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor, nn

from .. import attention, patterns

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

PATTERN = patterns.causal() & (patterns.sliding_window(256) | patterns.global_tokens(4))


def sparse_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, PATTERN)


def _rotations(length: int, depth: int) -> Tensor:
    """Rotary positions, as unit complex numbers `[length, 1, 1, depth / 2]`."""
    angles = torch.outer(torch.arange(length), 1000.0 ** -torch.linspace(0, 1, depth // 2))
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
        self.head_depth = width // heads
        self.embedding = nn.Embedding(256, width)
        self.layers = nn.ModuleList(_Layer(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: Tensor, attend: Attend = sparse_attention) -> Tensor:
        """Logits `[batch, length, 256]` for the byte after each token."""
        x, rotations = self.embedding(tokens), _rotations(tokens.shape[1], self.head_depth)
        for layer in self.layers:
            x = layer(x, rotations, attend)
        return self.head(self.norm(x))
