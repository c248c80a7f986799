"""`popsparse demo`."""

from __future__ import annotations

import argparse
import statistics
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from tqdm import tqdm

from .. import Layout
from .._bench import timing
from . import byte_model
from .arguments import positive

_LONGEST_CONTEXT = 16384  # the dense comparison needs memory for its square


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "text_file", nargs="?", type=Path, help="default: the source of Python's standard library"
    )
    parser.add_argument("--steps", type=positive, default=300, help="default: %(default)s")
    parser.add_argument("--context", type=positive, default=4096, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> None:
    """Train a small transformer with block-sparse attention, then compare it with dense."""
    context = arguments.context
    if context > _LONGEST_CONTEXT:
        raise ValueError(f"--context must be at most {_LONGEST_CONTEXT}, got {context}")
    text = byte_model.read_text(arguments.text_file)
    corpus = byte_model.Corpus(text, context)
    torch.manual_seed(0)
    model = byte_model.ByteTransformer()
    layout = Layout.from_pattern(byte_model.PATTERN, (context, context), 64)
    source = repr(str(arguments.text_file)) if arguments.text_file else "Python's standard library"
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Text: {len(text):,} bytes of {source}")
    print(f"Model: {parameters:,} parameters, attending to {byte_model.PATTERN}")
    print(f"{layout}\n\n{layout.draw()}\n", flush=True)

    before = byte_model.held_out_loss(model, corpus)
    _train(model, corpus, arguments.steps)
    print(
        f"Held-out loss: {before:.3f} before, {byte_model.held_out_loss(model, corpus):.3f} after\n"
    )
    _compare(model, corpus.held_out_samples(1)[0], layout.to_dense_mask())


def _train(model: byte_model.ByteTransformer, corpus: byte_model.Corpus, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    progress = tqdm(
        byte_model.train(model, optimizer, corpus, steps), total=steps, unit="step", leave=False
    )
    recent = []
    for step, loss in enumerate(progress, 1):
        recent.append(loss)
        progress.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        if step % -(-steps // 10) == 0 or step == steps:
            progress.write(f"step {step:4}  loss {statistics.mean(recent):.3f}")
            recent.clear()


def _compare(model: byte_model.ByteTransformer, sample: Tensor, mask: Tensor) -> None:
    def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)

    def step(attend: byte_model.Attend) -> tuple[Tensor, ...]:
        loss = byte_model.loss_of(model, sample, attend)
        return (loss.detach(), *torch.autograd.grad(loss, list(model.parameters())))

    runs = [lambda: step(byte_model.sparse_attention), lambda: step(dense_attention)]
    difference = max(float((a - b).abs().max()) for a, b in zip(runs[0](), runs[1]()))
    sparse, dense = map(statistics.median, timing.interleaved(runs, rounds=3))
    print("One step of the whole model, forward and backward:")
    print(f"  block-sparse attention  {sparse * 1e3:7.0f} ms")
    print(f"  dense masked attention  {dense * 1e3:7.0f} ms  ({dense / sparse:.1f} times as long)")
    print(f"  largest difference in the loss or any gradient: {difference:.1e}")
