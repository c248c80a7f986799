"""`Layout`: a mask lowered to blocks and tiles."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NoReturn, Sequence

import numpy as np
import torch

from . import _builder, _checks, _drawing, _format, _limits, _lowering
from ._checks import Block, Pair
from ._compile import handles
from ._compile.switch import traced_as, untraced
from ._index import BlockIndex, Geometry
from .patterns import Pattern
from .sub_block_mask import SubBlockMask, _index_from_block_mask

__all__ = ["Layout"]


class Layout:
    """Which elements of one or more matrices are kept, exactly, stored by blocks.

    Immutable and picklable. Layouts are equal when their shape, block, grouping and kept elements
    are. Blocks are ordered by group, block row and block column, and none is wholly masked.
    """

    shape: Pair
    block: Pair
    groups: int
    grouped: bool
    num_blocks: int
    _handle: torch.Tensor  # stands for the index in compiled graphs

    def __init__(self, index: BlockIndex) -> None:
        if not isinstance(index, BlockIndex):
            raise TypeError("build a Layout with one of its from_* methods, such as from_pattern")
        vars(self).update(index.geometry._asdict(), num_blocks=index.num_blocks)
        vars(self).update(_index=index, _handle=handles.make(index))

    @cached_property
    def _index(self) -> BlockIndex:
        """Looked up only by a layout that a compiled function returned."""
        return handles.resolve(self._handle)

    @classmethod
    @untraced
    def from_pattern(
        cls,
        pattern: Pattern | Sequence[Pattern],
        shape: Sequence[int],
        block: Block,
        *,
        row_offset: int = 0,
        col_offset: int = 0,
    ) -> Layout:
        """Lower a pattern; a list gives one group each. Row `r` is position `r + row_offset`."""
        grouped = isinstance(pattern, (list, tuple))
        patterns: Any = pattern if grouped else [pattern]
        for item in patterns:
            if not isinstance(item, Pattern):
                raise TypeError(f"pattern must be a Pattern or a list of them, got {item!r}")
        shape, block = _checks.pair("shape", shape, 0), _checks.block(block)
        offset = (
            _checks.integer("row_offset", row_offset, -_limits.MAX_POSITION, _limits.MAX_POSITION),
            _checks.integer("col_offset", col_offset, -_limits.MAX_POSITION, _limits.MAX_POSITION),
        )
        return cls(
            _lowering.lower(patterns, Geometry(shape, block, len(patterns), grouped), offset)
        )

    @classmethod
    @untraced
    def from_dense_mask(cls, mask: Any, block: Block) -> Layout:
        """From a mask `[M, N]` or `[G, M, N]`, in which True or 1 keeps."""
        kept = _checks.mask_array("mask", mask, [2, 3])
        stack = kept if kept.ndim == 3 else kept[None]
        shape = stack.shape[1], stack.shape[2]
        geometry = Geometry(shape, _checks.block(block), len(stack), kept.ndim == 3)
        return cls(_builder.from_dense_mask(stack, geometry))

    @classmethod
    @untraced
    def from_block_mask(
        cls, sparsity: Any, block: Block, sub_block_mask: SubBlockMask = SubBlockMask.NONE
    ) -> Layout:
        """From PopLibs' form: 0 or 1 per block, `[R, C]` or `[G, R, C]`, and a triangle."""
        stored = _checks.mask_array("sparsity", sparsity, [2, 3])
        grouped = stored.ndim == 3
        stack = stored if grouped else stored[None]
        return cls(_index_from_block_mask(stack, _checks.block(block), sub_block_mask, grouped))

    @classmethod
    @untraced
    def from_indices(cls, rows: Any, cols: Any, shape: Sequence[int], block: Block = 1) -> Layout:
        """From element coordinates in any order; repeats are merged."""
        return cls(_index_from_coordinates(rows, cols, shape, block)[0])

    @classmethod
    @untraced
    def from_tensor(cls, tensor: torch.Tensor) -> Layout:
        """Read what `to_tensor` wrote. A corrupt or newer layout raises `ValueError`."""
        _checks.readable("tensor", tensor)
        if tensor.dtype != torch.int32 or tensor.dim() != 1:
            raise ValueError(
                "a saved layout must be a one-dimensional int32 tensor, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        return cls(_format.decode(np.ascontiguousarray(tensor.cpu().numpy())))

    @untraced
    def to_tensor(self) -> torch.Tensor:
        """The whole layout as one int32 tensor, with a format version, for storing."""
        return torch.from_numpy(_format.encode(self._index))

    @property
    @untraced
    def density(self) -> float:
        """Kept elements over all elements."""
        elements = self.groups * self.shape[0] * self.shape[1]
        return int(self._index.kept_counts().sum()) / max(elements, 1)

    @property
    @traced_as("transposed")
    def T(self) -> Layout:
        """The layout of the transposed matrices."""
        return self._index.derived("T", lambda index: Layout(_builder.transposed(index)))

    @untraced
    def block_indices(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The group, block row and block column of each stored block, as int64."""
        group, row, col = map(torch.from_numpy, self._index.coordinates())
        return group, row, col

    @untraced
    def to_block_mask(self) -> torch.Tensor:
        """Bool, one per block: `[G, R, C]` if grouped, else `[R, C]`."""
        stored = np.zeros((self.groups, *self._index.grid), bool)
        stored[self._index.coordinates()] = True
        return torch.from_numpy(stored if self.grouped else stored[0])

    @untraced
    def to_dense_mask(self) -> torch.Tensor:
        """Bool, one per element: `[G, M, N]` if grouped, else `[M, N]`."""
        (rows, cols), (height, width) = self._index.grid, self.block
        kept = np.zeros((self.groups, rows, height, cols, width), bool)
        group, row, col = self._index.coordinates()
        kept[group, row, :, col] = self._index.kept()
        padded = kept.reshape(self.groups, rows * height, cols * width)
        mask = np.ascontiguousarray(padded[:, : self.shape[0], : self.shape[1]])
        return torch.from_numpy(mask if self.grouped else mask[0])

    def draw(self, size: int = 32) -> str:
        """A text picture, at most `size` characters a side: `█` full, `░` partial, `·` empty."""
        return _drawing.draw(self._index, _checks.integer("size", size, 1, 4096))

    def plot(self, ax: Any = None, size: int = 512) -> Any:
        """Draw on matplotlib axes, at most `size` pixels a side. Needs the `plot` extra."""
        from . import _plotting

        return _plotting.plot(self._index, ax, size)

    def _repr_svg_(self) -> str:
        from . import _plotting

        return _plotting.svg(self._index)

    @untraced
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return self is other or self._index.digest == other._index.digest

    def __hash__(self) -> int:
        return hash(self._index.digest)

    def __repr__(self) -> str:
        groups = f"groups={self.groups}, " if self.grouped else ""
        return (
            f"Layout(shape={self.shape}, block={self.block}, {groups}"
            f"num_blocks={self.num_blocks}, tiles={len(self._index.tiles)}, "
            f"density={self.density:.3g})"
        )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a Layout is immutable, so {name} cannot be set")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"a Layout is immutable, so {name} cannot be deleted")

    def __getstate__(self) -> bytes:
        return _format.encode(self._index).astype("<i4", copy=False).tobytes()

    def __setstate__(self, state: bytes) -> None:
        Layout.__init__(self, _format.decode(np.frombuffer(state, "<i4")))

    def __deepcopy__(self, memo: object) -> Layout:
        return self


def _index_from_coordinates(
    rows: Any, cols: Any, shape: Sequence[int], block: Block
) -> tuple[BlockIndex, np.ndarray]:
    geometry = Geometry(_checks.pair("shape", shape, 0), _checks.block(block))
    geometry.check()
    rows = _checks.index_array("rows", rows, geometry.shape[0])
    cols = _checks.index_array("cols", cols, geometry.shape[1])
    if len(rows) != len(cols):
        raise ValueError(f"rows and cols must have one length, got {len(rows)} and {len(cols)}")
    return _builder.from_elements(rows, cols, geometry)


@traced_as("common")
def _common(left: Layout, right: Layout) -> Layout:
    """The layout of a sum."""
    if left is not right and left != right:
        raise ValueError(
            f"sparse tensors must keep the same elements to be added, got {left} and {right}"
        )
    return left


def _check_layout(value: object) -> None:
    if not isinstance(value, Layout):
        raise TypeError(f"layout must be a Layout, got {type(value).__name__}")
