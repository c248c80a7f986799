"""Kernels of SpMM, SDDMM and softmax. Each output element has one writer."""

from __future__ import annotations

import triton
import triton.language as tl

from ..arguments import Matrices, Walk
from .memory import LOWEST, MASKED, advance, assignment, begin, fill_masked, load, store


@triton.jit
def spmm(values: Matrices, dense: Matrices, out: Matrices, walk: Walk, T: tl.constexpr) -> None:
    """`out = sparse @ dense`, by panels of `T.dim` columns. Masked values must be zero.

    Masking them here would put them in registers, which Triton before 3.9 overwrites while an
    H100's tensor cores still read them (triton-lang/triton#9433).
    """
    panel, line, top = assignment(walk, T)
    panels = tl.cdiv(out.cols, T.dim)
    start = (panel % panels).to(tl.int64) * T.dim
    batch, group = panel // panels // walk.groups, panel // panels % walk.groups
    total = tl.zeros((T.rows, T.dim), tl.float32)
    steps, cursor = begin(walk, group, line, T)
    for step in range(steps):
        cursor, block, label, left, col = advance(cursor, step, T)
        if walk.stored is not None:
            block = label
        weights = load(values, (batch, block, top, left), T.rows, T.step)
        inputs = load(dense, (batch, group, col, start), T.step, T.dim)
        total = tl.dot(weights, inputs, total, input_precision=T.precision)
    store(out, (batch, group, line * T.height + top, start), total)


@triton.jit
def _stored_window(blocks: tl.tensor, T: tl.constexpr) -> tl.tuple:
    """This program's batch, block, top and left, when each window of the values has its own."""
    ACROSS: tl.constexpr = T.width // T.step
    WINDOWS: tl.constexpr = T.height // T.rows * ACROSS
    slot, window = tl.program_id(0) // WINDOWS, tl.program_id(0) % WINDOWS
    return slot // blocks, slot % blocks, window // ACROSS * T.rows, window % ACROSS * T.step


@triton.jit
def clear(values: Matrices, out: Matrices, blocks: tl.tensor, walk: Walk, T: tl.constexpr) -> None:
    """Copies the values, with zeros in the masked slots."""
    at = _stored_window(blocks, T)
    window, tile = load(values, at, T.rows, T.step), tl.load(walk.tile_ids + at[1])
    store(
        out, at, fill_masked(window, 0.0, walk.tiles, tile, at[2] + tl.arange(0, T.rows), at[3], T)
    )


@triton.jit
def sddmm(
    a: Matrices,
    b: Matrices,
    out: Matrices,
    stacked_rows: tl.tensor,
    blocks: tl.tensor,
    walk: Walk,
    T: tl.constexpr,
) -> None:
    """`a @ b` at one window of one stored block."""
    batch, block, top, left = _stored_window(blocks, T)
    tile, col = tl.load(walk.tile_ids + block), tl.load(walk.cols + block) * T.width + left
    stacked_row = tl.load(stacked_rows + block)
    group, row = stacked_row // walk.lines, stacked_row % walk.lines * T.height + top
    total = tl.zeros((T.rows, T.step), tl.float32)
    for start in range(0, a.cols, T.dim):
        of_a = load(a, (batch, group, row, start), T.rows, T.dim)
        of_b = load(b, (batch, group, start, col), T.dim, T.step)
        total = tl.dot(of_a, of_b, total, input_precision=T.precision)
    rows = top + tl.arange(0, T.rows)
    store(out, (batch, block, top, left), fill_masked(total, 0.0, walk.tiles, tile, rows, left, T))


@triton.jit
def softmax(values: Matrices, out: Matrices, walk: Walk, T: tl.constexpr) -> None:
    matrix, line, top = assignment(walk, T)
    batch, group = matrix // walk.groups, matrix % walk.groups
    rows = top + tl.arange(0, T.rows)
    steps, cursor = begin(walk, group, line, T)
    row_max = tl.full((T.rows,), LOWEST, tl.float32)
    row_sum = tl.zeros((T.rows,), tl.float32)
    for step in range(steps):
        cursor, block, tile, left, _col = advance(cursor, step, T)
        scores = load(values, (batch, block, top, left), T.rows, T.step).to(tl.float32)
        scores = fill_masked(scores, MASKED, walk.tiles, tile, rows, left, T)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(scores - new_max[:, None]), 1)
        row_max = new_max
    share = 1 / tl.where(row_sum == 0, 1.0, row_sum)
    steps, cursor = begin(walk, group, line, T)
    for step in range(steps):
        cursor, block, tile, left, _col = advance(cursor, step, T)
        at = (batch, block, top, left)
        weights = tl.exp(load(values, at, T.rows, T.step) - row_max[:, None]) * share[:, None]
        store(out, at, fill_masked(weights, 0.0, walk.tiles, tile, rows, left, T))


@triton.jit
def softmax_grad(
    probabilities: Matrices, grad: Matrices, out: Matrices, walk: Walk, T: tl.constexpr
) -> None:
    matrix, line, top = assignment(walk, T)
    batch, group = matrix // walk.groups, matrix % walk.groups
    rows = top + tl.arange(0, T.rows)
    steps, cursor = begin(walk, group, line, T)
    terms = tl.zeros((T.rows, T.step), tl.float32)
    for step in range(steps):
        cursor, block, tile, left, _col = advance(cursor, step, T)
        at = (batch, block, top, left)
        weights = load(probabilities, at, T.rows, T.step).to(tl.float32)
        terms += fill_masked(
            weights * load(grad, at, T.rows, T.step), 0.0, walk.tiles, tile, rows, left, T
        )
    mean = tl.sum(terms, 1)[:, None]
    steps, cursor = begin(walk, group, line, T)
    for step in range(steps):
        cursor, block, tile, left, _col = advance(cursor, step, T)
        at = (batch, block, top, left)
        result = load(probabilities, at, T.rows, T.step) * (load(grad, at, T.rows, T.step) - mean)
        store(out, at, fill_masked(result, 0.0, walk.tiles, tile, rows, left, T))
