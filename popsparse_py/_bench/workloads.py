"""Inputs, baselines and references that several benchmark suites share."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Iterable, Sequence

import torch
from torch import Tensor

from .. import Layout, Selection
from .._utils import checks
from .timing import Run

Keeps = Callable[[Tensor, Tensor], Tensor]  # a mask, as a function of query and key positions

sdpa = torch.nn.functional.scaled_dot_product_attention
_CHECKED = 64  # of the last queries, whose results are compared with a dense computation


def random_layout(shape: Sequence[int], block: checks.Block, density: float) -> Layout:
    """Exactly that share of the blocks, chosen at random."""
    height, width = checks.block(block)
    grid = -(-shape[0] // height), -(-shape[1] // width)
    stored = torch.randperm(grid[0] * grid[1]).view(grid) < density * grid[0] * grid[1]
    return Layout.from_block_mask(stored, block, shape=shape)


def kept_elements(layout: Layout) -> float:
    return layout.density * layout.shape[0] * layout.shape[1]


def bind(
    forward: Callable[..., Any],
    inputs: Iterable[Tensor],
    grad_output: Any = None,
    parameters: Iterable[Tensor] = (),
) -> Run:
    """Returns the call to time.

    Given `grad_output`, that call returns the output, then the gradients of inputs and parameters.
    """
    if grad_output is None:
        return partial(forward, *inputs)
    leaves = [x.detach().requires_grad_() for x in inputs]
    wanted = [*leaves, *parameters]

    def run() -> tuple[Any, ...]:
        out = forward(*leaves)
        return (out, *torch.autograd.grad(out, wanted, grad_output))

    return run


def flex(
    keeps: Keeps, length: int, device: str, blocks: Sequence[int], modes: Sequence[str]
) -> list[Callable[..., Tensor]]:
    """FlexAttention in each compile mode and block size, with its block mask made beforehand."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()
    compiled: list[Any] = [torch.compile(flex_attention, dynamic=False, mode=x) for x in modes]
    masks = [
        create_block_mask(lambda b, h, i, j: keeps(i, j), None, None, length, length, device, block)
        for block in blocks
    ]
    return [partial(function, block_mask=mask) for function in compiled for mask in masks]


def selected_reference(q: Tensor, k: Tensor, v: Tensor, selection: Selection) -> Tensor:
    """Dense causal attention on the selected keys, for the last queries."""
    (height, width), keys = selection.block, torch.arange(k.shape[2], device=k.device)
    queries = torch.arange(q.shape[2], device=q.device)[-_CHECKED:]
    indices = selection.indices[:, :, queries // height].long()
    listed = indices.new_zeros((*indices.shape[:3], len(keys) // width + 2), dtype=torch.bool)
    kept = listed.scatter_(3, indices + 1, True)[..., keys // width + 1]
    k, v = (x.expand(-1, q.shape[1], -1, -1) for x in (k, v))
    return sdpa(q[:, :, queries], k, v, attn_mask=kept & (keys <= keys[-len(queries) :, None]))


def last_queries(result: Any) -> Tensor:
    """The part of an output, or of a training step's results, that `selected_reference` gives."""
    return (result if isinstance(result, Tensor) else result[0])[:, :, -_CHECKED:]
