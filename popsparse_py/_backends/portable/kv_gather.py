"""Finds the keys of each chunk of gather-based attention, on the device of the tensors."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._layout.arithmetic import Pair
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions
from . import blocks, chunking, layout_lookup, non_finite
from .chunking import ChunkSpec, RowLengths
from .kv_gather_traced import repeat_groups, selected_keys
from .recompute import GatherIndex, SliceIndex
from .score_mods import MASKED

_COPIES_OF_SCORES = 4  # about so many are alive at once


def _row_lengths(index: BlockIndex) -> RowLengths:
    each = np.diff(index.row_offsets).reshape(index.samples, -1, index.grid[0])
    return RowLengths(each, int(each.min()), int(each.max()))


class GatherPlan:
    """The sizes of a call, and its chunks. It holds no tensor."""

    def __init__(
        self, operands: dict[str, Tensor], index: BlockIndex, options: AttentionOptions
    ) -> None:
        self.shapes = {name: tuple(map(int, x.shape)) for name, x in operands.items()}
        self.index, self.device = index, operands["q"].device
        batch, heads, queries, _ = self.shapes["q"]
        kv_batch, kv_heads, keys, _ = self.shapes["k"]
        self.sizes, self.gqa_size = (batch, heads, queries, keys), heads // kv_heads
        if options.block_indices is None:
            self.block, lengths = index.block, index.derived(_row_lengths, _row_lengths)
            mask_batch, groups, _ = lengths.each.shape
        else:
            self.block = min(options.q_block_size, queries), min(options.kv_block_size, keys)
            mask_batch, groups, rows, count = map(int, options.block_indices.shape)
            lengths = RowLengths(np.full((1, 1, rows), count), count, count)
        # Whether one copy of a row's keys serves the whole batch, and a whole GQA group.
        self.batch_shares, self.heads_share = mask_batch == kv_batch == 1, groups <= kv_heads
        self.chunks = chunking.plan(lengths, range(batch), range(heads), self.gqa_size, self._cost)

    def skips_keys(self) -> bool:
        return sum(len(x.rows) * x.length for x in self.chunks) * self.block[1] < self.sizes[3]

    def _cost(self, batch: range, heads: range) -> Pair:
        (height, width), dims = self.block, self.shapes["q"][3] + self.shapes["v"][3]
        queries = len(batch) * len(heads) * height
        copies = -(-len(heads) // self.gqa_size) if self.heads_share else len(heads)
        copies *= 1 if self.batch_shares else len(batch)
        return queries * dims, width * (copies * dims + _COPIES_OF_SCORES * queries)


class ChunkGather:
    """The `ScoreIndexer` of one chunk. Scores are `[batch, heads, rows, height, gathered keys]`.

    The gathered keys and values are `[batch or 1, groups, rows, gathered keys, head_dim]`.
    """

    def __init__(self, plan: GatherPlan, spec: ChunkSpec, options: AttentionOptions) -> None:
        self.plan, self._spec, self.sizes = plan, spec, plan.sizes
        self._kv_heads = range(
            spec.heads.start // plan.gqa_size, (spec.heads.stop - 1) // plan.gqa_size + 1
        )
        self._groups = len(self._kv_heads if plan.heads_share else spec.heads)
        self._zero = torch.zeros((1,) * 5, dtype=torch.int64, device=plan.device)
        self._rows, self._query_count, self._q_index = self._find_queries()
        # `_keys` and `_is_filler` broadcast to `[batch, groups, rows, gathered keys]`.
        indices = options.block_indices
        self._keys, self._is_filler, self._masked = (
            self._of_layout() if indices is None else self._of_selection(indices)
        )
        self.holds_masked_keys = self._masked is not None
        self.can_branch = non_finite.can_branch(self._zero)
        if indices is None and plan.block[0] == 1 and not self.can_branch:
            self._skip_masked_keys()
        self._kv_index = self._find_kv()

    def index_into(self, name: str) -> SliceIndex | GatherIndex:
        """The chunk's part of the operand of this name."""
        shape = self.plan.shapes[name]
        if name in ("q", "k", "v"):
            return self._q_index if name == "q" else self._kv_index
        if name == "bias":
            return self._score_index(shape)
        return SliceIndex(self._spec.heads) if shape and shape[0] > 1 else SliceIndex()

    def at(self, x: Tensor) -> Tensor:
        """The bias is an operand, so it has been gathered already, into five dimensions."""
        return x if x.dim() == 5 else self._score_index(x.shape).take(x)

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        reach, starts = table.shape[1] // 2, int(options.distance) - self._coordinate(2)
        if options.distances is not None:
            starts = starts + self.at(options.distances[:, None, None, None])
        slots = (self._coordinate(3) + (starts + reach)).clamp(0, 2 * reach)
        heads = self._along(1, range(table.shape[0]))
        return GatherIndex(table.shape, (heads, slots)).take(table)

    def unused_keys(self, key_mask: Tensor | None, kv_batch: int) -> Tensor | None:
        """Bool: gathered keys that only fill a row, or that `key_mask` masks for all who share."""
        if key_mask is None:
            return self._is_filler
        batch = self._along(0, self._spec.batch)[..., 0]
        unused = ~GatherIndex(key_mask.shape, (batch, self._keys)).take(key_mask)
        unused = unused if self._is_filler is None else unused | self._is_filler
        return unused if len(unused) == kv_batch else unused.all(0, keepdim=True)

    def multiply_keys(self, q: Tensor, k: Tensor) -> Tensor:
        (batch, heads, _, head_dim), height = q.shape, self.plan.block[0]
        shape = batch, self._groups, heads // self._groups, len(self._spec.rows), height, head_dim
        by_group = blocks.split_rows(q, height).reshape(shape)
        return torch.einsum("bgsrid,bgrjd->bgsrij", by_group, k).flatten(1, 2)

    def mask(self, scores: Tensor) -> Tensor:
        """Applies the layout and the selection."""
        return scores if self._masked is None else torch.where(self._masked, MASKED, scores)

    def multiply_values(self, weights: Tensor, v: Tensor) -> Tensor:
        batch, heads, *rest = weights.shape
        by_group = weights.reshape(batch, self._groups, heads // self._groups, *rest)
        return self.by_query(torch.einsum("bgsrij,bgrjd->bgsrid", by_group, v).flatten(1, 2))

    def by_query(self, x: Tensor) -> Tensor:
        """`[batch, heads, rows, height, n]` as `[batch, heads, queries, n]`."""
        return x.flatten(2, 3).narrow(2, 0, self._query_count)

    def _find_queries(self) -> tuple[Tensor, int, SliceIndex]:
        """The block rows, how many queries they hold, and those queries' part of `q`."""
        spec, index, height = self._spec, self.plan.index, self.plan.block[0]
        last = spec.rows[-1] if spec.order is None else int(spec.order[spec.rows[-1]])
        count = (len(spec.rows) - 1) * height + min(height, self.sizes[2] - last * height)
        if spec.order is None:
            queries = range(spec.rows.start * height, spec.rows.start * height + count)
            return self._range(spec.rows), count, SliceIndex(spec.batch, spec.heads, queries)
        key = "order", index.samples > 1 and spec.batch, index.groups > index.samples and spec.heads
        order: Any = spec.order
        rows = blocks.table(index, key, lambda _: order, self._zero)
        rows = rows[spec.rows.start : spec.rows.stop]
        own = self._elements(rows, height)[:count]
        return rows, count, SliceIndex(spec.batch, spec.heads, rows=own)

    def _of_layout(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The keys of the stored blocks, which of them fill an empty row, and the masked scores."""
        spec, index = self._spec, self.plan.index
        lines = layout_lookup.lines(index, spec.batch, spec.heads, self._rows)
        columns, tiles = layout_lookup.stored_blocks(index, lines, spec.length, spec.is_padded)
        keys, is_filler, masked = self._elements(columns, index.block[1]), None, None
        if self.sizes[3] % index.block[1]:
            keys = keys.clamp(max=self.sizes[3] - 1)
        if spec.is_padded and index.derived(_row_lengths, _row_lengths).least == 0:
            is_filler = tiles[..., :1] == layout_lookup.ABSENT
        if spec.is_padded or len(index.tiles):
            found = blocks.masked_tiles(index, tiles).index_select(0, tiles.reshape(-1))
            masked = found.view(*tiles.shape, *index.block).transpose(3, 4).flatten(4)
        return keys, is_filler, masked

    def _skip_masked_keys(self) -> None:
        """A row of one query gathers an unmasked key in each masked one's place, for free."""
        if self._masked is not None:
            masked = self._masked.squeeze(3)
            unmasked = self._keys.gather(3, masked.byte().argmin(3, keepdim=True))
            self._keys = torch.where(masked, unmasked, self._keys)
            self.holds_masked_keys = self._is_filler is not None

    def _of_selection(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_of_layout`, for the selected blocks."""
        spec, index = self._spec, self.plan.index
        batch = spec.batch if indices.shape[0] > 1 else range(1)
        groups = self._kv_heads if self.plan.heads_share else spec.heads
        own = SliceIndex(batch, groups if indices.shape[1] > 1 else range(1), spec.rows)
        keys, is_selected = selected_keys(own.take(indices), self.plan.block[1], self.sizes[3])
        is_filler = ~is_selected
        if layout_lookup.keeps_all(index):
            return keys, is_filler, self._by_head(is_filler)
        (height, width), queries = index.block, self._coordinate(2)[0, 0]
        in_one_block = height % self.plan.block[0] == 0 or index.grid[0] == 1
        block_rows = (queries[:, :1] if in_one_block else queries) // height
        lines = layout_lookup.lines(index, spec.batch, spec.heads, block_rows)
        of_heads = self._by_head(keys)
        tiles = layout_lookup.tiles_at(index, lines, of_heads // width)
        slots = (of_heads % width).add(tiles, alpha=height * width) + queries % height * width
        masked = blocks.masked_tiles(index, keys).view(-1).index_select(0, slots.reshape(-1))
        return keys, is_filler, masked.view(slots.shape) | self._by_head(is_filler)

    def _find_kv(self) -> GatherIndex:
        plan, spec = self.plan, self._spec
        batch = self._along(0, spec.batch if plan.shapes["k"][0] > 1 else range(1))
        if plan.heads_share:
            heads = self._along(1, self._kv_heads)
        else:
            heads = self._along(1, spec.heads) // plan.gqa_size
        return GatherIndex(plan.shapes["k"][:3], (batch[..., 0], heads[..., 0], self._keys))

    def _score_index(self, shape: Sequence[int]) -> GatherIndex:
        indices = [self._coordinate(n) if size > 1 else self._zero for n, size in enumerate(shape)]
        return GatherIndex(shape, indices)

    def _coordinate(self, axis: int) -> Tensor:
        """Each score's batch element, head, query or key. Rows past the last query repeat it."""
        if axis == 3:
            return self._by_head(self._keys)
        if axis == 2:
            queries = self._elements(self._rows, self.plan.block[0]).clamp(max=self.sizes[2] - 1)
            return queries.view(1, 1, len(self._rows), -1, 1)
        return self._along(axis, self._spec.heads if axis else self._spec.batch)

    def _by_head(self, x: Tensor) -> Tensor:
        """From the shape of `_keys` to one that broadcasts to the scores."""
        if x.shape[1] not in (1, len(self._spec.heads)):
            x = repeat_groups(x, len(self._spec.heads))
        return x.unsqueeze(3)

    def _elements(self, block_numbers: Tensor, side: int) -> Tensor:
        """The queries, or the keys, of the blocks along the last dimension."""
        if side == 1:
            return block_numbers
        return self._range(range(side)).add(block_numbers.unsqueeze(-1), alpha=side).flatten(-2)

    def _along(self, axis: int, own: range) -> Tensor:
        if own == range(1):
            return self._zero
        return self._range(own).view([-1 if n == axis else 1 for n in range(5)])

    def _range(self, own: range) -> Tensor:
        return torch.arange(own.start, own.stop, device=self._zero.device)
