"""Seeded random problems."""

import random

import torch

import popsparse_py as ps

from . import dense

# Just below, at and above the vector widths, register tiles and panels of every instruction set.
EDGES = sorted(
    {n + step for n in (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128) for step in (-1, 0, 1)}
)


class Problem(random.Random):
    def __new__(cls, target, seed):
        return super().__new__(cls, seed)

    def __init__(self, target, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.target = target
        self.dtype = self.choice([target.dtypes[0], *target.dtypes])

    def size(self, largest=None):
        largest = min(largest or self.target.largest, self.target.largest)
        return self.choice(
            [self.randint(1, largest), self.choice([n for n in EDGES if n <= largest])]
        )

    def mask(self, shape, block):
        height, width = (block, block) if isinstance(block, int) else block
        *groups, rows, cols = shape
        stored = torch.rand(*groups, -(-rows // height), -(-cols // width)) < self.choice(
            [0.2, 0.6, 1]
        )
        mask = stored.repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :cols]
        kind = self.choice(["blocks", "speckled", "triangle"])
        if kind == "speckled":
            return mask & (torch.rand(shape) < 0.6)
        return mask.tril(self.randint(-2, cols)) if kind == "triangle" else mask

    def layout(self, shape=None, groups=()):
        block = self.choice(self.target.blocks)
        shape = shape or (self.size(), self.size())
        return ps.Layout.from_dense_mask(self.mask((*groups, *shape), block), block)

    def tensor(self, *shape):
        """Normal numbers, with one of several arrangements in memory."""
        kind = self.choice(["contiguous", "contiguous", "permuted", "transposed", "stepped"])
        order = list(range(len(shape)))
        if kind == "stepped":
            return torch.randn(*shape, 3).to(self.dtype)[..., 1]
        if kind == "permuted":
            self.shuffle(order)
        elif kind == "transposed":
            order[-2:] = order[-2:][::-1]
        stored = torch.randn([shape[axis] for axis in order]).to(self.dtype)
        return stored.permute([order.index(axis) for axis in range(len(shape))])

    def values(self, layout, *batch):
        """With NaN in every slot outside the mask."""
        values = self.tensor(*batch, layout.num_blocks, *layout.block)
        return values.masked_fill_(~dense.kept_slots(layout), float("nan"))


def for_random_problems(target, check):
    """Not through Hypothesis, whose draws depend on the constants of the modules now imported."""
    for seed in range(target.examples):
        print("seed", seed)  # which pytest shows on a failure
        check(Problem(target, seed))
