"""Attention in plain torch ops, in which each row of queries gathers the keys that it lists.

The lists are a selection's, or else the layout's block rows. A large call goes piece by piece.
"""

from __future__ import annotations

import functools
from typing import Any, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._backends.interface import AttentionOptions, AttentionOutput, acc_dtype
from .._backends.portable import blocks, layout_lookup
from .._compat import autocast
from .._layout.arithmetic import Pair
from .._layout.index import BlockIndex
from . import cutting, gathered, piecewise, scores
from .cutting import Cut, Lengths
from .piecewise import Box, Piece, Places

_LEARNABLE = ("scale_tensor", "relative_bias", "bias", "sinks")
_CONSTANT = ("distances", "key_mask", "q_segments", "k_segments", "block_indices", "seed")
_COPIES_OF_SCORES = 4  # about so many are alive at once


def attention(
    q: Tensor, k: Tensor, v: Tensor, index: BlockIndex, options: AttentionOptions
) -> AttentionOutput:
    """There must be a sample and a stored block."""
    operands = {"q": q, "k": k, "v": v, **_given(options, _LEARNABLE)}
    constants = _given(options, _CONSTANT)
    call = _Call(operands, list(constants), index, options)
    # Widening all of a cache would take longer than recomputing a few of its keys.
    if len(call.cuts) == 1 and not (
        call.skips_keys() and any(map(piecewise.is_widened_whole, (k, v)))
    ):
        (piece,) = call.pieces(*constants.values())
        out, *lse = piecewise.run_alone(piece, operands.values())
    else:
        results = [((*q.shape[:3], v.shape[3]), q.dtype), (q.shape[:3], acc_dtype(q.dtype))]
        job = piecewise.Job(call.pieces, len(operands), results[: 1 + options.returns_lse])
        out, *lse = piecewise.run(job, *operands.values(), *constants.values())
    return AttentionOutput(out.to(q.dtype).contiguous(), None, lse[0].contiguous() if lse else None)


def _given(options: AttentionOptions, names: Sequence[str]) -> dict[str, Tensor]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _lengths(index: BlockIndex) -> Lengths:
    each = np.diff(index.row_offsets).reshape(index.samples, -1, index.grid[0])
    return Lengths(each, int(each.min()), int(each.max()))


class _Call:
    """All but the tensors, which only autograd may keep for the backward pass."""

    def __init__(
        self,
        operands: dict[str, Tensor],
        constants: Sequence[str],
        index: BlockIndex,
        options: AttentionOptions,
    ) -> None:
        self.shapes = {name: tuple(map(int, x.shape)) for name, x in operands.items()}
        self.index, self._constants, self._device = index, constants, operands["q"].device
        blanks: Any = dict.fromkeys(_LEARNABLE + _CONSTANT)
        self._numbers = options._replace(**blanks)
        batch, heads, queries, _ = self.shapes["q"]
        key_batch, key_heads, keys, _ = self.shapes["k"]
        self.sizes, self.sharing = (batch, heads, queries, keys), heads // key_heads
        if options.block_indices is None:
            self.block, lengths = index.block, index.derived(_lengths, _lengths)
            samples, groups, _ = lengths.each.shape
        else:
            self.block = min(options.q_block_size, queries), min(options.kv_block_size, keys)
            samples, groups, rows, count = map(int, options.block_indices.shape)
            lengths = Lengths(np.full((1, 1, rows), count), count, count)
        # Whether one copy of a row's keys serves all samples, and all the heads of a key head.
        self.samples_share, self.heads_share = samples == key_batch == 1, groups <= key_heads
        self.cuts = cutting.cuts(lengths, range(batch), range(heads), self.sharing, self._cost)

    def skips_keys(self) -> bool:
        return sum(len(cut.rows) * cut.length for cut in self.cuts) * self.block[1] < self.sizes[3]

    def pieces(self, *constants: Tensor) -> Iterator[Piece]:
        given: Any = dict(zip(self._constants, constants))
        options = self._numbers._replace(**given)
        codes = None if options.seed is None else scores.dropout_codes(options.seed, self.sizes)
        for cut in self.cuts:
            rows = _Rows(self, cut, options, self._device)
            function = functools.partial(_attend, rows, options, codes, list(self.shapes))
            parts = [rows.part_of(name) for name in self.shapes]
            yield Piece(function, parts, [rows.part_of("q")] * (1 + options.returns_lse))

    def _cost(self, samples: range, heads: range) -> Pair:
        (height, width), depths = self.block, self.shapes["q"][3] + self.shapes["v"][3]
        queries = len(samples) * len(heads) * height
        copies = -(-len(heads) // self.sharing) if self.heads_share else len(heads)
        copies *= 1 if self.samples_share else len(samples)
        return queries * depths, width * (copies * depths + _COPIES_OF_SCORES * queries)


def _attend(
    rows: _Rows,
    options: AttentionOptions,
    codes: tuple[Tensor, Tensor] | None,
    names: Sequence[str],
    *parts: Tensor,
) -> list[Tensor]:
    """`out`, and `lse` if it is returned."""
    given: Any = dict(zip(names, parts))
    q, keys, values = given.pop("q"), given.pop("k"), given.pop("v")
    options = options._replace(**given) if given else options
    erased, is_spoilt = rows.unusable(keys, values, options.key_mask)
    if erased is not None:
        keys, values = (torch.where(erased[..., None], 0.0, x) for x in (keys, values))
    scale = options.scale if options.scale_tensor is None else options.scale_tensor
    with autocast.off(q):
        products = torch.einsum("bgsrid,bgrjd->bgsrij", rows.by_list(q * scale), keys)
    if is_spoilt is not None:
        products = products.masked_fill(is_spoilt[:, :, None, :, None], float("nan"))
    found = scores.from_products(products.flatten(1, 2), rows, options)
    found = found if rows.hidden is None else torch.where(rows.hidden, scores.MASKED, found)
    # The lowest finite peak spares an empty row the NaN of inf - inf.
    peaks = found.detach().amax(4, keepdim=True).clamp(min=torch.finfo(found.dtype).min)
    weights = (found - peaks).exp()
    sums = weights.sum(4, keepdim=True)
    is_empty = sums == 0
    sums = sums.masked_fill(is_empty, 1)
    weights = weights / sums  # here, so that a rounded product's errors cancel in the gradient
    if options.dropout_p:
        weights = scores.drop(weights, rows, options, codes)
    with autocast.off(q):
        out = torch.einsum("bgsrij,bgrjd->bgsrid", weights.reshape(products.shape), values)
    out = rows.by_query(out.flatten(1, 2))
    if options.sinks is None and not options.returns_lse:
        return [out]
    lse = rows.by_query((peaks + sums.log()).masked_fill(is_empty, scores.MASKED))
    return [x for x in scores.finish(out, lse, options, out.dtype) if x is not None]


class _Rows:
    """The `Slots` of one piece. Scores are `[samples, heads, rows, height, listed keys]`."""

    def __init__(
        self, call: _Call, cut: Cut, options: AttentionOptions, device: torch.device
    ) -> None:
        self._call, self._cut, self.sizes = call, cut, call.sizes
        self._key_heads = range(
            cut.heads.start // call.sharing, (cut.heads.stop - 1) // call.sharing + 1
        )
        self._groups = len(self._key_heads if call.heads_share else cut.heads)
        self._zero = torch.zeros((1,) * 5, dtype=torch.int64, device=device)
        self._rows, self._query_count, self._of_queries = self._find_queries()
        # The keys are `[samples or 1, groups or 1, rows, listed keys]`, as `_unlisted` can be.
        self._keys, self._unlisted, self.hidden = (
            self._stored()
            if options.block_indices is None
            else self._selected(options.block_indices)
        )
        self._of_keys = self._key_places()

    def part_of(self, name: str) -> Box | Places:
        shape = self._call.shapes[name]
        if name in ("q", "k", "v"):
            return self._of_queries if name == "q" else self._of_keys
        if name == "bias":
            return self._places(shape)
        return Box(self._cut.heads) if shape and shape[0] > 1 else Box()

    def at(self, x: Tensor) -> Tensor:
        """The bias is an operand, and so comes in five dimensions, taken already."""
        return x if x.dim() == 5 else self._places(x.shape).take(x)

    def relative(self, table: Tensor, options: AttentionOptions) -> Tensor:
        reach, starts = table.shape[1] // 2, int(options.distance) - self._coordinate(2)
        if options.distances is not None:
            starts = starts + self.at(options.distances[:, None, None, None])
        slots = (self._coordinate(3) + (starts + reach)).clamp(0, 2 * reach)
        heads = self._along(1, range(table.shape[0]))
        return Places(table.shape, (heads, slots)).take(table)

    def unusable(
        self, keys: Tensor, values: Tensor, key_mask: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None]:
        """The keys to erase, as they may hold NaN, and those that must spoil whoever sees them."""
        if key_mask is None:
            return self._unlisted, None
        samples = self._along(0, self._cut.samples)[..., 0]
        hidden = ~Places(key_mask.shape, (samples, self._keys)).take(key_mask)
        hidden = hidden if self._unlisted is None else hidden | self._unlisted
        if len(hidden) == len(keys):
            return hidden, None
        # The samples share one copy, in which a key that only some of them hide stays if it can.
        is_finite = keys.isfinite().all(-1) & values.isfinite().all(-1)
        erased = hidden.all(0, keepdim=True) | (hidden.any(0, keepdim=True) & ~is_finite)
        return erased, erased

    def by_list(self, q: Tensor) -> Tensor:
        """`[samples, heads, queries, n]` as `[samples, groups, heads of each, rows, height, n]`."""
        (samples, heads, _, n), height = q.shape, self._call.block[0]
        shape = samples, self._groups, heads // self._groups, len(self._cut.rows), height, n
        return blocks.split_rows(q, height).reshape(shape)

    def by_query(self, x: Tensor) -> Tensor:
        """`[samples, heads, rows, height, n]` as `[samples, heads, queries, n]`."""
        return x.flatten(2, 3).narrow(2, 0, self._query_count)

    def _find_queries(self) -> tuple[Tensor, int, Box]:
        """The rows, how many queries they hold, and those queries' part of `q`."""
        cut, index, height = self._cut, self._call.index, self._call.block[0]
        last = cut.rows[-1] if cut.order is None else int(cut.order[cut.rows[-1]])
        count = (len(cut.rows) - 1) * height + min(height, self.sizes[2] - last * height)
        if cut.order is None:
            queries = range(cut.rows.start * height, cut.rows.start * height + count)
            return self._range(cut.rows), count, Box(cut.samples, cut.heads, queries)
        key = "order", index.samples > 1 and cut.samples, index.groups > index.samples and cut.heads
        order: Any = cut.order
        rows = blocks.table(index, key, lambda _: order, self._zero)[cut.rows.start : cut.rows.stop]
        own = self._elements(rows, height)[:count]
        return rows, count, Box(cut.samples, cut.heads, rows=own)

    def _stored(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The layout's keys, which of them stand in for an empty row's, and the hidden scores."""
        cut, index = self._cut, self._call.index
        lines = layout_lookup.lines(index, cut.samples, cut.heads, self._rows)
        columns, tiles = layout_lookup.lists(index, lines, cut.length, cut.is_padded)
        keys, unlisted, hidden = self._elements(columns, index.block[1]), None, None
        if self.sizes[3] % index.block[1]:
            keys = keys.clamp(max=self.sizes[3] - 1)
        if cut.is_padded and index.derived(_lengths, _lengths).least == 0:
            unlisted = tiles[..., :1] == layout_lookup.ABSENT
        if cut.is_padded or len(index.tiles):
            found = layout_lookup.hidden_tiles(index, tiles).index_select(0, tiles.reshape(-1))
            hidden = found.view(*tiles.shape, *index.block).transpose(3, 4).flatten(4)
        return keys, unlisted, hidden

    def _selected(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `_stored`, for a selection's keys."""
        cut, index = self._cut, self._call.index
        samples = cut.samples if indices.shape[0] > 1 else range(1)
        groups = self._key_heads if self._call.heads_share else cut.heads
        own = Box(samples, groups if indices.shape[1] > 1 else range(1), cut.rows).take(indices)
        keys, is_listed = gathered.listed_keys(own, self._call.block[1], self.sizes[3])
        unlisted = ~is_listed
        if layout_lookup.keeps_all(index):
            return keys, unlisted, self._by_head(unlisted)
        (height, width), queries = index.block, self._coordinate(2)[0, 0]
        in_one_block = height % self._call.block[0] == 0 or index.grid[0] == 1
        block_rows = (queries[:, :1] if in_one_block else queries) // height
        lines = layout_lookup.lines(index, cut.samples, cut.heads, block_rows)
        of_heads = self._by_head(keys)
        tiles = layout_lookup.tiles_at(index, lines, of_heads // width)
        places = (of_heads % width).add(tiles, alpha=height * width) + queries % height * width
        masked = (
            layout_lookup.hidden_tiles(index, keys).view(-1).index_select(0, places.reshape(-1))
        )
        return keys, unlisted, masked.view(places.shape) | self._by_head(unlisted)

    def _key_places(self) -> Places:
        """Of `k` and `v`, which become `[samples or 1, groups, rows, listed keys, depth]`."""
        call, cut = self._call, self._cut
        samples = self._along(0, cut.samples if call.shapes["k"][0] > 1 else range(1))
        if call.heads_share:
            heads = self._along(1, self._key_heads)
        else:
            heads = self._along(1, cut.heads) // call.sharing
        return Places(call.shapes["k"][:3], (samples[..., 0], heads[..., 0], self._keys))

    def _places(self, shape: Sequence[int]) -> Places:
        indices = [self._coordinate(n) if size > 1 else self._zero for n, size in enumerate(shape)]
        return Places(shape, indices)

    def _coordinate(self, axis: int) -> Tensor:
        """Each score's sample, head, query or key. Rows past the last query repeat that."""
        if axis == 3:
            return self._by_head(self._keys)
        if axis == 2:
            queries = self._elements(self._rows, self._call.block[0]).clamp(max=self.sizes[2] - 1)
            return queries.view(1, 1, len(self._rows), -1, 1)
        return self._along(axis, self._cut.heads if axis else self._cut.samples)

    def _by_head(self, x: Tensor) -> Tensor:
        """From the shape of the keys to one that broadcasts with the scores."""
        if x.shape[1] not in (1, len(self._cut.heads)):
            x = gathered.repeat_groups(x, len(self._cut.heads))
        return x.unsqueeze(3)

    def _elements(self, numbers: Tensor, side: int) -> Tensor:
        """The queries, or the keys, of the blocks that the last dimension numbers."""
        if side == 1:
            return numbers
        return self._range(range(side)).add(numbers.unsqueeze(-1), alpha=side).flatten(-2)

    def _along(self, axis: int, own: range) -> Tensor:
        if own == range(1):
            return self._zero
        return self._range(own).view([-1 if n == axis else 1 for n in range(5)])

    def _range(self, own: range) -> Tensor:
        return torch.arange(own.start, own.stop, device=self._zero.device)
