"""Allocates the results and launches the Triton kernels."""

from __future__ import annotations

from typing import Any, Collection, cast

import torch
from torch import Tensor

from ..._index.arithmetic import Pair
from ..._index.index import BlockIndex
from ..interface import Attended, AttentionOptions, Upstream
from . import attention, products, tables, tuning
from .arguments import Matrices, Scoring, Walk, matrices
from .launch import launch


def _launch_on_lines(
    kernel: Any, plan: tuning.Plan, count: int, walk: Walk, *arguments: Any
) -> None:
    """Runs a kernel on every line of `count` matrices."""
    launch(kernel, plan, lambda t: count * walk.lines * (t.height // t.rows), *arguments, walk)


def _block(index: BlockIndex, by_columns: bool) -> Pair:
    return index.geometry.transposed().block if by_columns else index.block


def _per_token(tensor: Tensor | None) -> Matrices | None:
    return None if tensor is None else matrices(tensor[:, None, None])


def _attend(
    kernel: Any,
    operands: tuple[Tensor, ...],
    index: BlockIndex,
    options: AttentionOptions,
) -> None:
    """`operands` start with `q`, `k` and `v`."""
    q, _, v = operands[:3]
    (batch, heads, queries, depth), (_, key_heads, keys, value_depth) = q.shape, v.shape
    row_segments, col_segments = options.q_segments, options.k_segments
    bias, dropout_p = options.bias, options.dropout_p
    by_columns = kernel is attention.backward_keys
    if by_columns:
        row_segments, col_segments = col_segments, row_segments
    if bias is not None:
        bias = bias.expand(batch, heads, queries, keys)
    scoring = Scoring(
        float(options.scale),
        _per_token(options.key_mask),
        _per_token(row_segments),
        _per_token(col_segments),
        None if bias is None else matrices(bias.mT if by_columns else bias),
        options.seed,
        float(dropout_p),
        1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
    )
    _launch_on_lines(
        kernel,
        tuning.attention(_block(index, by_columns), q.dtype, (depth, value_depth), by_columns),
        batch * (key_heads if by_columns else heads),
        tables.walk(index, q.device, by_columns),
        *map(matrices, operands),
        scoring,
        heads,
        heads // key_heads,
    )


def _softmax(kernel: Any, index: BlockIndex, *operands: Tensor) -> Tensor:
    out = operands[0].new_empty(operands[0].shape)
    plan, walk = tuning.elementwise(index.block, out.dtype), tables.walk(index, out.device)
    _launch_on_lines(kernel, plan, len(out) * index.groups, walk, *map(matrices, (*operands, out)))
    return out


def _cleared(values: Tensor, index: BlockIndex) -> Tensor:
    """With zeros in the masked slots. Values that the batch shares are copied once."""
    if not len(index.tiles):
        return values
    distinct = values if values.stride(0) else values[:1]
    out = values.new_empty(distinct.shape)
    launch(
        products.clear,
        tuning.elementwise(index.block, out.dtype),
        lambda tiling: out.numel() // (tiling.rows * tiling.step),
        *map(matrices, (distinct, out)),
        index.num_blocks,
        tables.walk(index, out.device),
    )
    return out.expand(values.shape)


class TritonKernels:
    """For blocks whose sides are multiples of 16, and attention no deeper than `MAX_DEPTH`."""

    def matmul(
        self, values: Tensor, index: BlockIndex, dense: Tensor, transpose: bool, dense_first: bool
    ) -> Tensor:
        # `dense @ S` is the transpose of `S.mT @ dense.mT`, and a transpose is a matter of strides.
        by_columns = transpose != dense_first
        values, dense = _cleared(values, index), dense.mT if dense_first else dense
        batch, groups, _, columns = dense.shape
        shape = index.outer_size(transpose, dense_first), columns
        out = dense.new_empty((batch, groups, *(shape[::-1] if dense_first else shape)))
        plan = tuning.matmul(_block(index, by_columns), dense.dtype, columns)
        _launch_on_lines(
            products.matmul,
            plan,
            batch * groups * -(-columns // plan.tiling.depth),
            tables.walk(index, dense.device, by_columns),
            matrices(values.mT if by_columns else values),
            matrices(dense),
            matrices(out.mT if dense_first else out),
        )
        return out

    def sampled(self, a: Tensor, b: Tensor, index: BlockIndex) -> Tensor:
        out = a.new_empty((len(a), index.num_blocks, *index.block))
        launch(
            products.sampled,
            tuning.sampled(index.block, a.dtype, a.shape[3]),
            lambda tiling: out.numel() // (tiling.rows * tiling.step),
            *map(matrices, (a, b, out)),
            tables.stacked_rows(index, a.device),
            index.num_blocks,
            tables.walk(index, a.device),
        )
        return out

    def softmax(self, values: Tensor, index: BlockIndex) -> Tensor:
        return _softmax(products.softmax, index, values)

    def softmax_grad(self, probabilities: Tensor, grad: Tensor, index: BlockIndex) -> Tensor:
        return _softmax(products.softmax_grad, index, probabilities, grad)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
    ) -> Attended:
        batch, heads, queries, _ = q.shape
        out = q.new_empty((batch, heads, queries, v.shape[3]))
        statistics = q.new_empty((batch, heads, queries, 2), dtype=torch.float32)
        by_kind = statistics.view(batch, heads, 2, queries)
        _attend(attention.forward, (q, k, v, out, by_kind), index, options)
        return Attended(out, statistics, None)

    def attention_backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: BlockIndex,
        options: AttentionOptions,
        results: Attended,
        upstream: Upstream,
        wanted: Collection[str],
    ) -> dict[str, Tensor]:
        batch, heads, queries, _ = q.shape
        grad_q, grad_k, grad_v = (x.new_empty(x.shape) for x in (q, k, v))
        statistics = cast(Tensor, results.statistics).view(batch, heads, 2, queries)
        shared = upstream.out, statistics, statistics.new_empty((batch, heads, 1, queries))
        _attend(attention.backward_queries, (q, k, v, results.out, *shared, grad_q), index, options)
        _attend(attention.backward_keys, (q, k, v, *shared, grad_k, grad_v), index, options)
        return {"q": grad_q, "k": grad_k, "v": grad_v}
