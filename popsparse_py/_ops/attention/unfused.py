"""Attention without a fused kernel: as SDDMM, softmax and SpMM on any backend, or by gathering.

Gathering (`portable/attention.py`) serves every selection, and all of `portable` and any
`score_mod`, unless the call is traced for another runtime.
"""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np
import torch
from torch import SymInt, Tensor

from ..._backends.interface import AttentionOptions, AttentionOutput, acc_dtype
from ..._backends.ipu.ops import require_elements, zeros
from ..._backends.portable import attention as gathering
from ..._backends.portable import blocks, layout_lookup, non_finite, score_mods
from ..._backends.portable.matmul_softmax import logsumexp
from ..._backends.portable.program import Program
from ..._backends.portable.score_mods import MASKED
from ..._compat.tracing import running_on_ipu
from ..._layout.index import BlockIndex
from ...layout import Layout
from ..matmul import sddmm, spmm
from ..softmax import softmax


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    options: AttentionOptions,
    backend: str,
    program: Program | None = None,
) -> AttentionOutput:
    index, selects = layout._index, options.block_indices is not None
    if running_on_ipu():
        require_elements((*q.shape, v.shape[3]))
        if not layout.num_blocks:
            lse = zeros(q.shape[:3], [q]).float() + MASKED if options.returns_lse else None
            return AttentionOutput(zeros((*q.shape[:3], v.shape[3]), [q, k, v]), None, lse)
    is_traced = blocks.is_export_or_ipu_trace() or isinstance(q.shape[0], SymInt)
    wants_chunks = backend == "portable" or (program is not None and backend != "ipu")
    gathers = (selects or (wants_chunks and not is_traced)) and layout.num_blocks
    if not (gathers and q.shape[0]):
        attend = functools.partial(_in_three_steps, layout, options, program, backend)
    elif not is_traced and (q.shape[2] < k.shape[2] or non_finite.can_branch(q)):
        # Each chunk screens its own keys, which may be few of those in a KV cache.
        results = gathering.attend(index, options, program, False, True, q, k, v)
        return score_mods.as_output(*results)
    else:
        attend = functools.partial(gathering.attend, index, options, program, is_traced, False)
    masks = selects or score_mods.may_mask(options) or not layout_lookup.keeps_all(index)
    if masks and backend != "ipu" and not running_on_ipu():  # PopTorch cannot test for NaN
        return score_mods.as_output(*non_finite.isolate(attend, q, k, v))
    return score_mods.as_output(*attend(q, k, v))


def _in_three_steps(
    layout: Layout,
    options: AttentionOptions,
    program: Program | None,
    backend: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
) -> list[Tensor]:
    dtype = q.dtype if backend == "ipu" else acc_dtype(q.dtype)  # of the two products
    mapping = BatchHeadMapping(q, layout._index)
    if options.key_mask is not None:
        masked = ~options.key_mask.unsqueeze(1).unsqueeze(3)
        k, v = (x.expand(mapping.batch, -1, -1, -1).masked_fill(masked, 0) for x in (k, v))
    queries, keys, values = (mapping.fold(x.to(dtype)) for x in (q, k, v))
    scale = options.scale if options.scale_tensor is None else options.scale_tensor.to(dtype)
    products = sddmm(queries * scale, keys.transpose(2, 3), layout, backend)
    scores = score_mods.apply(mapping.unflatten(products), mapping, options, program)
    scores = scores.reshape(products.shape)
    weights = softmax(scores, layout, backend).to(dtype)
    if options.dropout_p:
        weights = score_mods.dropout(mapping.unflatten(weights), mapping, options)
        weights = weights.reshape(products.shape)
    out = mapping.unfold(spmm(weights, values, layout, False, False, backend))
    if options.sinks is None and not options.returns_lse:
        return [out.to(q.dtype)]
    lse = mapping.unfold(logsumexp(scores, layout._index))
    return score_mods.finish(out, lse, options, q.dtype)


class BatchHeadMapping:
    """Maps attention's batch and heads to the batch and groups of SDDMM and SpMM.

    Each of the two becomes groups if the layout differs along it, and else joins the batch. This is
    also the `ScoreIndexer` of the three steps.
    """

    def __init__(self, q: Tensor, index: BlockIndex) -> None:
        self.index = index
        self.batch, self.heads = q.shape[:2]
        self.sizes = (self.batch, self.heads, *index.shape)
        self._batch_groups, self._head_groups = index.samples, index.groups // index.samples
        # How many batch elements, and how many heads, share each group.
        self._sharing = self.batch if index.samples == 1 else 1, self.heads // self._head_groups

    def fold(self, x: Tensor) -> Tensor:
        """`[B or 1, H or Hkv, rows, n]` as `[batch, groups, rows, n]`."""
        _, own_heads, rows, n = x.shape
        x = x.unsqueeze(2).expand(self.batch, own_heads, self.heads // own_heads, rows, n)
        return self._spread(x.reshape(self.batch, self.heads, rows, n)).flatten(0, 1)

    def unfold(self, x: Tensor) -> Tensor:
        """The reverse of `fold`, to `[B, H, rows, n]`."""
        if self._batch_groups > 1 and self._head_groups == 1:
            return x.transpose(0, 1).contiguous()
        return x.reshape(self.batch, self.heads, *x.shape[2:])

    def unflatten(self, values: Tensor) -> Tensor:
        """Block values as `[sharing batch, sharing heads, blocks, height, width]`."""
        return values.reshape(*self._sharing, *values.shape[1:])

    def at(self, x: Tensor) -> Tensor:
        """`[B or 1, H or 1, Lq or 1, Lk or 1]` as values that broadcast with `unflatten`'s."""
        spread = self._spread(x)
        gathered = blocks.gather(spread.flatten(0, 1), self.index)
        return gathered.reshape(*spread.shape[:2], *gathered.shape[1:])

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        """As `at`, for `relative_bias`. It is looked up once for each diagonal of blocks."""
        reach, (height, width) = table.shape[1] // 2, self.index.block
        corners, diagonal_of_block = self.index.derived(_diagonals, _diagonals)
        within = np.arange(width) - np.arange(height)[:, None]
        distances = corners[:, None] + within.ravel() + int(options.distance)
        if options.distances is None:
            slots = blocks.constant(np.clip(distances, -reach, reach)[None] + reach, table)
        else:
            of_batch = blocks.constant(distances, table) + options.distances[:, None, None]
            slots = of_batch.clamp(-reach, reach) + reach
        found = table.index_select(1, slots.flatten()).reshape(table.shape[0], *slots.shape)
        spread = self._spread(found.transpose(0, 1))
        batch, heads, groups, count, _ = spread.shape

        def positions(index: BlockIndex) -> np.ndarray:
            return index.coordinates()[0] % groups * count + diagonal_of_block

        chosen = blocks.table(self.index, ("diagonal positions", groups), positions, table)
        stacked = spread.reshape(batch, heads, groups * count, height, width)
        return stacked.index_select(2, chosen)

    def masked(self, like: Tensor) -> Tensor | None:
        if not len(self.index.tiles):
            return None
        return blocks.table(self.index, "masked slots", lambda index: ~index.kept(), like)

    def kept_positions(self, queries: Tensor, keys: Tensor) -> Sequence[Tensor]:
        masked = self.masked(keys) if blocks.is_export_or_ipu_trace() else None
        if masked is None:
            return queries, keys
        firsts = blocks.table(self.index, _first_kept, _first_kept, keys)
        return [torch.where(masked, firsts[n], x) for n, x in enumerate((queries, keys))]

    def _spread(self, x: Tensor) -> Tensor:
        """`[B or 1, H or 1, a, b]` as `[sharing batch or 1, sharing heads or 1, G, a, b]`.

        `G` divides the number of groups, and group `g` takes entry `g % G`.
        """
        if self._batch_groups == 1:
            return x.unsqueeze(1 if self._head_groups > 1 else 2)
        if self._head_groups == 1:
            return x.transpose(0, 1)[None]
        heads = x.shape[1] if x.shape[0] == 1 else self.heads
        return x.expand(-1, heads, -1, -1).flatten(0, 1)[None, None]


def _first_kept(index: BlockIndex) -> np.ndarray:
    """`[2, blocks, 1, 1]`: the row and the column of each block's first kept element."""
    _, *lines = index.coordinates()
    within = np.divmod(index.kept().reshape(index.num_blocks, -1).argmax(1), index.block[1])
    return (np.stack(lines) * np.array(index.block)[:, None] + within)[:, :, None, None]


def _diagonals(index: BlockIndex) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of column minus row at the blocks' corners, and which each block has."""
    _, row, col = index.coordinates()
    return np.unique(col * index.block[1] - row * index.block[0], return_inverse=True)
