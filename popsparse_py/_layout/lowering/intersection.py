"""What a pattern keeps of an index. Only the stored blocks are looked at."""

from __future__ import annotations

import numpy as np

from .. import arithmetic, bitmask
from ..builder import IndexBuilder
from ..index import BlockIndex
from .predicates import Boxes
from .registry import Region, rule_for
from .spec import Spec

_ELEMENTS_AT_ONCE = 2**22


def intersect(index: BlockIndex, spec: Spec) -> BlockIndex:
    (height, width), shape = index.block, index.shape
    rule = rule_for(spec, [Region(range(shape[0]), range(shape[1]))])
    groups, rows, cols = index.coordinates()
    bottoms = np.minimum((rows + 1) * height, shape[0]) - 1
    rights = np.minimum((cols + 1) * width, shape[1]) - 1
    boxes = Boxes(rows * height, bottoms, cols * width, rights)
    some, every = rule.judge(boxes)
    builder = IndexBuilder(index.geometry)
    builder.add_pooled(groups[every], rows[every], cols[every], index.tile_ids[every], index.tiles)
    pool = np.concatenate([index.tiles, bitmask.full(index.block)])  # where the id -1 finds it
    undecided = np.flatnonzero(some & ~every)
    step = max(1, _ELEMENTS_AT_ONCE // index.geometry.block_elements)
    for part in arithmetic.slices(len(undecided), step):
        at = undecided[part]
        tiles = rule.tiles(boxes.take(at), index.block) & pool[index.tile_ids[at]]
        builder.add_tiles(groups[at], rows[at], cols[at], tiles)
    return builder.finish()
