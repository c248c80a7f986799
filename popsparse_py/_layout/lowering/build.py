"""Builds the index of a pattern, or of a pattern within a layout.

`IndexBuilder` enforces the size limits exactly, but only after minutes and gigabytes of work. So
large requests are first checked from estimates and from hashes of their tiles.
"""

from __future__ import annotations

import collections
from itertools import cycle
from typing import Iterable, Sequence

import numpy as np

from .. import arithmetic, bitmask, limits
from ..builder import IndexBuilder
from ..index import BlockIndex, Geometry
from . import random_choice
from .quadtree import Offset, Search, Squares
from .spec import Spec

_SUSPICIOUS_POOL_BYTES = 2**24  # ordinary patterns have a few tiles, and skip the hashing
_LARGE_TILE_BYTES = 2**17  # such tiles are so slow to evaluate that a sample is hashed first
_SAMPLED_ROWS = 32
_LEAST_HASHED = 2**12  # elements; a smaller tile costs about as much to hash as to evaluate


def lower(specs: Sequence[Spec], geometry: Geometry, offsets: Sequence[Offset]) -> BlockIndex:
    """Returns an index with one group for each spec at each offset.

    `offsets` has an entry for each batch element. The first element's groups come first, and
    `geometry.groups` counts those of the whole batch.
    """
    builder, tile_bytes = IndexBuilder(geometry), bitmask.byte_count(geometry.block)
    most_tiles = limits.MAX_TILE_BYTES // tile_bytes
    may_exceed_tiles = geometry.grid_blocks > most_tiles
    if may_exceed_tiles:
        _check_random_tiles(specs, geometry, offsets[0])
    if geometry.grid_blocks > limits.MAX_BLOCKS:
        _check_block_estimate(specs, geometry, offsets)
    searches = [Search(spec, geometry, offsets) for spec in specs]
    if may_exceed_tiles and tile_bytes >= _LARGE_TILE_BYTES:
        samples = [(x, x.sample(2 * most_tiles).blocks) for x in searches]
        if sum(len(blocks.rows) for _, blocks in samples) > most_tiles:
            _check_distinct_tiles(samples, geometry)
    for number, search in enumerate(searches):
        for _ in search.fill(builder, number, len(specs)):
            if may_exceed_tiles and builder.pool_bytes > _SUSPICIOUS_POOL_BYTES:
                undecided = ((x, blocks) for x in searches for _, blocks in x.walk())
                _check_distinct_tiles(undecided, geometry)
                may_exceed_tiles = False
    index = builder.finish()
    index.samples = len(offsets)
    return index


def intersect(index: BlockIndex, spec: Spec) -> BlockIndex:
    """Returns what a pattern keeps of an index, looking only at the stored blocks."""
    search = Search(spec, index.geometry, [Offset(0, 0)])
    groups, rows, cols = index.coordinates()
    blocks = Squares(0, rows, cols, 1)
    boxes = search.boxes(blocks)
    some, every = search.predicate.judge(boxes)
    undecided = np.flatnonzero(some & ~every)
    if len(undecided) * bitmask.byte_count(index.block) > limits.MAX_TILE_BYTES:
        were_full = undecided[index.tile_ids[undecided] == bitmask.FULL]
        np.random.RandomState(0).shuffle(were_full)
        _check_distinct_tiles([(search, blocks.take(were_full))], index.geometry)
    builder = IndexBuilder(index.geometry)
    builder.add_pooled(groups[every], rows[every], cols[every], index.tile_ids[every], index.tiles)
    pool = np.concatenate([index.tiles, bitmask.full(index.block)])  # last, for the id -1
    for part in arithmetic.slices(len(undecided), search.tiles_at_once):
        at = undecided[part]
        tiles = search.predicate.tiles(boxes.take(at), index.block) & pool[index.tile_ids[at]]
        builder.add_tiles(groups[at], rows[at], cols[at], tiles)
    return builder.finish()


def _check_block_estimate(
    specs: Sequence[Spec], geometry: Geometry, offsets: Sequence[Offset]
) -> None:
    names = [repr(spec) for spec in specs]  # a user's function need not be hashable
    distinct, copies = dict(zip(names, specs)), collections.Counter(names)
    for estimate in (_blocks_by_sampled_rows, _sampled_blocks):
        blocks = 0
        for name, spec in distinct.items():
            blocks += copies[name] * estimate(spec, geometry, offsets)
            limits.check_blocks(blocks)


def _sampled_blocks(spec: Spec, geometry: Geometry, offsets: Sequence[Offset]) -> int:
    sample = Search(spec, geometry, offsets).sample()
    return sample.full + sample.undecided


def _blocks_by_sampled_rows(spec: Spec, geometry: Geometry, offsets: Sequence[Offset]) -> int:
    """Estimates a random pattern from a few block rows, since drawing all can take a minute."""
    lines, height = geometry.grid[0] - 1, geometry.block[0]
    if not spec.random_parts() or lines < 32 * _SAMPLED_ROWS:
        return 0
    one_line, counts = geometry._replace(shape=(height, geometry.shape[1])), []
    # Twice, so that a rare long row, such as a global token's, does not stand for many.
    for jitter in np.random.RandomState(0).rand(2, _SAMPLED_ROWS):
        tops = ((np.arange(_SAMPLED_ROWS) + jitter) * lines // _SAMPLED_ROWS).tolist()
        rows = [Offset(i + int(top) * height, j) for top, (i, j) in zip(tops, cycle(offsets))]
        counts.append(_sampled_blocks(spec, one_line, rows))
    return min(counts) * lines * len(offsets) // _SAMPLED_ROWS


def _decided_by_draw(spec: Spec, part: Spec) -> tuple[Spec, Spec]:
    """Where `spec` keeps just what its random `part` draws, and where it keeps just the rest."""
    length, size, *others, _, seed = part.arguments
    undrawn = part._replace(arguments=(length, size, *others, 0, seed))
    square = Spec("documents", ((min(length, limits.MAX_POSITION),),))
    none, every = spec.replaced(part, undrawn), spec.replaced(part, undrawn.join("|", square))
    return every.join("&", none.invert()), none.join("&", every.invert())


def _check_random_tiles(specs: Sequence[Spec], geometry: Geometry, offset: Offset) -> None:
    """Refuses random parts that are expected to give too many tiles, before drawing them."""
    tile_bytes = bitmask.byte_count(geometry.block)
    rows, cols = (n // size * size or n for n, size in zip(geometry.shape, geometry.block))
    whole = geometry._replace(shape=(rows, cols))
    blocks: dict[random_choice.CellsOfBlock, int] = collections.Counter()
    owners = {part: spec for spec in specs for part in spec.random_parts()}
    for part, spec in owners.items():
        cells = random_choice.CellsOfBlock.of(part, geometry)
        if cells.expected_distinct(geometry.grid_blocks) * tile_bytes <= limits.MAX_TILE_BYTES:
            continue
        for region in _decided_by_draw(spec, part):
            search = Search(region, whole, [offset])
            sample = search.sample()
            share, count = 1.0, sample.full
            if sample.undecided > 2 * sample.full:  # the rest of the pattern masks some cells
                shares = search.kept_shares(sample.blocks.take(slice(64)))
                share, count = float(np.median(shares)), sample.undecided // 2
            visible = cells._replace(total=int(cells.total * share))
            blocks[visible] += count
            expected = 0.95 * visible.expected_distinct(blocks[visible])  # close calls are counted
            limits.check_tile_bytes(int(expected) * tile_bytes)


def _check_distinct_tiles(undecided: Iterable[tuple[Search, Squares]], geometry: Geometry) -> None:
    """Tiles whose hashes differ are distinct, so the hashes give a lower bound for the pool."""
    (rows, cols), (height, width) = geometry.shape, geometry.block
    if geometry.block_elements < _LEAST_HASHED:
        return
    contents: set[int] = set()
    outlines: set[int] = set()
    for search, blocks in undecided:
        whole = blocks.take((blocks.rows < rows // height) & (blocks.cols < cols // width))
        if search.spec.is_diagonal():
            top, _, left, _ = search.boxes(whole)
            whole = whole.take(np.unique(top - left, return_index=True)[1])
        for chunk in whole.chunks(max(1, 2**20 // max(height, width))):
            hashes = search.hash_contents(chunk)
            seen = contents if hashes else outlines
            seen.update(hashes or search.hash_outlines(chunk))
            # Two hashes may be those of the empty and the full tile, which are not stored.
            limits.check_tile_bytes((len(seen) - 2) * bitmask.byte_count(geometry.block))
