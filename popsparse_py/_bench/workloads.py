"""Inputs and wrappers that several benchmark suites share."""

from __future__ import annotations

from typing import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .. import Layout
from .._utils import checks
from .timing import Run

sdpa = functional.scaled_dot_product_attention


def random_layout(shape: Sequence[int], block: checks.Block, density: float) -> Layout:
    """Exactly that share of the blocks, chosen at random."""
    height, width = checks.block(block)
    grid = -(-shape[0] // height), -(-shape[1] // width)
    stored = torch.randperm(grid[0] * grid[1]).view(grid) < density * grid[0] * grid[1]
    kept = stored.repeat_interleave(height, 0).repeat_interleave(width, 1)
    return Layout.from_dense_mask(kept[: shape[0], : shape[1]], block)


def kept_elements(layout: Layout) -> float:
    return layout.density * layout.shape[0] * layout.shape[1]


def with_backward(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> Run:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def run() -> tuple[Tensor, ...]:
        out = forward(*leaves)
        return (out, *torch.autograd.grad(out, leaves, grad_output))

    return run
