"""Trains the byte model. Losses are in nats for each byte."""

from __future__ import annotations

from typing import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .corpus import Corpus
from .model import Attend, ByteTransformer, sparse_attention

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
