"""Finds the keys of each chunk of gather-based attention, on the device of the tensors.

In a trace for PopTorch or an export, which gathers only for a selection, the batch may be dynamic,
and there is no `searchsorted`, `einsum` or integer division.
"""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._compat import tracing
from ..._layout.arithmetic import Pair
from ..._layout.index import BlockIndex
from ..interface import AttentionOptions
from . import blocks, chunking, layout_lookup, non_finite
from .chunking import ChunkSpec, RowLengths
from .recompute import GatherIndex, SliceIndex
from .score_mods import MASKED

_COPIES_OF_SCORES = 4  # about so many are alive at once


def _row_lengths(index: BlockIndex) -> RowLengths:
    each = np.diff(index.row_offsets).reshape(index.samples, -1, index.grid[0])
    return RowLengths(each, int(each.min()), int(each.max()))


class GatherPlan:
    """The sizes of a call, and its chunks. It holds no tensor."""

    def __init__(
        self,
        operands: dict[str, Tensor],
        index: BlockIndex,
        options: Any,
        is_traced: bool,
        score_cost: int,  # how many times as much a score counts towards the size of a chunk
    ) -> None:
        self._per_score = _COPIES_OF_SCORES * score_cost
        self.shapes = {name: (*x.shape[:1], *map(int, x.shape[1:])) for name, x in operands.items()}
        self.index, self.device, self.is_traced = index, operands["q"].device, is_traced
        batch, heads, queries, _ = self.shapes["q"]
        kv_batch, kv_heads, keys, _ = self.shapes["k"]
        self.sizes, self.gqa_size = (batch, heads, queries, keys), heads // kv_heads
        if options.block_indices is None:
            self.block, lengths = index.block, index.derived(_row_lengths, _row_lengths)
            mask_batch, groups, _ = lengths.each.shape
        else:
            self.block = min(options.q_block_size, queries), min(options.kv_block_size, keys)
            mask_batch = options.block_indices.shape[0]
            groups, rows, count = map(int, options.block_indices.shape[1:])
            lengths = RowLengths(np.full((1, 1, rows), count), count, count)
        # Whether one copy of a row's keys serves the whole batch, and a whole GQA group.
        self.batch_shares = tracing.is_one(mask_batch) and tracing.is_one(kv_batch)
        self.heads_share = groups <= kv_heads
        own = range(1 if isinstance(batch, torch.SymInt) else batch), range(heads)
        if is_traced:  # where the layout is a constant with an element for each key
            per_row, per_block = self._cost(*own)
            per_row += count * per_block + index.groups * self.block[0] * keys
            self.chunks = chunking.plan_for_trace(rows, heads, count, per_row)
        else:
            self.chunks = chunking.plan(lengths, *own, self.gqa_size, self._cost)

    def skips_keys(self) -> bool:
        return sum(len(x.rows) * x.length for x in self.chunks) * self.block[1] < self.sizes[3]

    def _cost(self, batch: range, heads: range) -> Pair:
        (height, width), dims = self.block, self.shapes["q"][3] + self.shapes["v"][3]
        queries = len(batch) * len(heads) * height
        copies = -(-len(heads) // self.gqa_size) if self.heads_share else len(heads)
        copies *= 1 if self.batch_shares else len(batch)
        return queries * dims, width * (copies * dims + self._per_score * queries)


class ChunkGather:
    """The `ScoreIndexer` of one chunk. Scores are `[batch, heads, rows, height, gathered keys]`.

    The gathered keys and values are `[batch or 1, groups, rows, gathered keys, head_dim]`.
    """

    def __init__(self, plan: GatherPlan, spec: ChunkSpec, options: AttentionOptions) -> None:
        self.plan, self._spec, self.sizes = plan, spec, plan.sizes
        self._kv_heads = range(
            spec.heads.start // plan.gqa_size, (spec.heads.stop - 1) // plan.gqa_size + 1
        )
        self._groups = self._kv_heads if plan.heads_share else spec.heads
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
        return SliceIndex(self._spec.heads) if name in ("relative_bias", "sinks") else SliceIndex()

    def at(self, x: Tensor) -> Tensor:
        """The bias is an operand, so it has been gathered already, into five dimensions."""
        return x if x.dim() == 5 else self._score_index(x.shape).take(x)

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        reach, (_, _, queries, keys) = table.shape[1] // 2, self.sizes
        # Farther changes nothing, and an IPU has only 32 bits.
        distance = min(max(int(options.distance), -reach - keys), reach + queries)
        starts = distance + reach - self._coordinate(2)
        if options.distances is not None:
            starts = starts + self.at(options.distances[:, None, None, None])
        slots = blocks.clamp(self._coordinate(3) + starts, 0, 2 * reach)
        heads = self._along(1, range(table.shape[0]))
        return GatherIndex(table.shape, (heads, slots)).take(table)

    def masked(self, like: Tensor) -> Tensor | None:
        return self._masked

    def kept_positions(self, queries: Tensor, keys: Tensor) -> Sequence[Tensor]:
        return queries, keys

    def unused_keys(self, key_mask: Tensor | None) -> Tensor | None:
        """Bool: gathered keys that only fill a row, or that `key_mask` masks for all who share."""
        if key_mask is None:
            return self._is_filler
        batch = self._along(0, self._spec.batch)[..., 0]
        unused = ~GatherIndex(key_mask.shape, (batch, self._keys)).take(key_mask)
        unused = unused if self._is_filler is None else unused | self._is_filler
        is_shared = not self.plan.is_traced and self.plan.batch_shares
        return unused.all(0, keepdim=True) if is_shared and len(unused) > 1 else unused

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        """`[batch, heads, rows, height, n]` times gathered `[batch or 1, groups, rows, n, m]`."""
        (batch, heads, rows, height, n), groups = x.shape, len(self._groups)
        x = x.reshape(batch, groups, heads // groups, rows, height, n)
        if not self.plan.is_traced:  # unlike `@`, this does not copy a `y` that the batch shares
            return torch.einsum("bgsrin,bgrnm->bgsrim", x, y).flatten(1, 2)
        products = x.transpose(2, 3).flatten(3, 4) @ y
        return products.unflatten(3, (-1, height)).transpose(2, 3).flatten(1, 2)

    def mask(self, scores: Tensor) -> Tensor:
        """Applies the layout and the selection."""
        if self._masked is None:
            return scores
        return torch.where(self._masked, scores.new_full((), MASKED), scores)

    def by_row(self, x: Tensor) -> Tensor:
        """The reverse of `by_query`. It pads the last block row."""
        rows = len(self._spec.rows), self.plan.block[0]
        return blocks.split_rows(x, rows[1]).reshape(*x.shape[:2], *rows, x.shape[3])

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
        own = SliceIndex(spec.batch, self._groups, spec.rows)
        keys, is_filler = _selected_keys(own.take(indices), self.plan.block[1], self.sizes[3])
        if layout_lookup.keeps_all(index):
            return keys, is_filler, self._by_head(is_filler)
        if self.plan.is_traced:
            start = spec.rows.start * self.plan.block[0]
            kept = layout_lookup.kept(index, slice(start, start + self._query_count), keys)
            at = [self._along(axis, range(kept.shape[axis])) for axis in (0, 1)]
            at += self._coordinate(2) - start, self._by_head(keys)
            masked = ~GatherIndex(kept.shape, at).take(kept)
            return keys, is_filler, masked | self._by_head(is_filler)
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
        shape, heads = self.plan.shapes["k"], self._along(1, self._kv_heads)[..., 0]
        batch = self._zero if tracing.is_one(shape[0]) else self._coordinate(0)
        heads = heads if self.plan.heads_share else self._by_head(heads)[..., 0]
        return GatherIndex(shape[:3], (batch[..., 0], heads, self._keys))

    def _score_index(self, shape: Sequence[int]) -> GatherIndex:
        at = [self._zero if tracing.is_one(x) else self._coordinate(n) for n, x in enumerate(shape)]
        return GatherIndex(shape, at)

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
            x = x.unsqueeze(2).expand(-1, -1, len(self._spec.heads) // x.shape[1], -1, -1)
            x = x.flatten(1, 2)
        return x.unsqueeze(3)

    def _elements(self, block_numbers: Tensor, side: int) -> Tensor:
        """The queries, or the keys, of the blocks along the last dimension."""
        if side == 1:
            return block_numbers
        return self._range(range(side)).add(block_numbers.unsqueeze(-1), alpha=side).flatten(-2)

    def _along(self, axis: int, own: range | None) -> Tensor:
        if own == range(1):
            return self._zero
        return self._range(own).view([-1 if n == axis else 1 for n in range(5)])

    def _range(self, own: range | None) -> Tensor:
        """None is the whole batch."""
        start, stop = (0, self.sizes[0]) if own is None else (own.start, own.stop)
        return blocks.arange(start, stop, self._zero)


def _selected_keys(indices: Tensor, width: int, keys: int) -> tuple[Tensor, Tensor]:
    """`[B or 1, G, rows, K * width]` each: the keys, and which only fill their row and are 0."""
    indices = indices if tracing.running_on_ipu() else indices.long()
    indices = indices.masked_fill((indices < 0) | (indices >= -(-keys // width)), -1)
    if tracing.running_on_ipu():  # where comparing all pairs is simpler than a sort
        earlier = blocks.constant(np.tri(indices.shape[3], k=-1, dtype=bool), indices)
        is_repeat = ((indices[..., None] == indices[..., None, :]) & earlier).float().sum(-1) > 0
    else:
        indices = indices.sort(-1).values
        is_repeat = indices == torch.cat([indices[..., :1] - 1, indices[..., :-1]], -1)
    starts = indices.masked_fill(is_repeat, -1)[..., None] * width
    positions = (starts + blocks.arange(0, width, indices)).flatten(3)
    is_filler = (positions < 0) | (positions >= keys)
    return positions.masked_fill(is_filler, 0), is_filler
