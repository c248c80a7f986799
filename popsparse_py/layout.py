"""`Layout`: a mask lowered to blocks and tiles."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, Sequence

import numpy as np
import torch
from torch import Tensor

from ._compat import handles, tracing, versions
from ._compat.custom_op import custom_op
from ._compat.tracing import dynamo_disable
from ._layout import (
    builder,
    from_coo,
    from_mask,
    int8_form,
    limits,
    lowering,
    render,
    serialization,
)
from ._layout.arithmetic import Pair
from ._layout.index import BlockIndex, Geometry
from ._utils import checks
from ._utils.checks import Block
from .patterns import Pattern
from .sub_block_mask import SubBlockMask, _index_from_block_mask

__all__ = ["Layout"]

_NO_INDEX: Any = "no index"  # asks for a blank Layout: torch 2.4 cannot trace `object.__new__`


class Layout:
    """Which elements of one or more matrices are kept, exactly, stored by blocks.

    Build one with a `from_*` method. It is immutable, hashable and picklable. Layouts are equal
    when their shape, block, grouping and kept elements are, however they were built. Blocks are
    ordered by group, block row and block column, and none is wholly masked. `layout & pattern` is
    what the pattern keeps of each matrix.

    Input past one of these limits raises `ValueError`. The limit on tiles is checked in advance
    where estimates or hashes can tell, and otherwise as the tiles are evaluated.

    | What | At most |
    |---|---|
    | Rows, or columns, of a matrix | 2^31 - 1 |
    | Elements of a block | 2^24 |
    | Block rows, or block columns, of all groups | 2^27 |
    | Stored blocks; for a pattern, an estimate of those that its bounds do not rule out | 2^28 |
    | Distinct mask tiles of partial blocks, bit-packed | 2 GiB |
    | Value slots, or listed entries, of a matrix built from coordinates | 2^33 |
    | Offsets, in either direction | 2^60 |

    Args:
        index: Private. Use a `from_*` method instead of the constructor.

    Attributes:
        shape: The `(M, N)` of each matrix. It need not be a multiple of the block.
        block: The `(height, width)` of a block.
        groups: The number of matrices, such as one for each attention head.
        grouped: Whether dense tensors have a dimension for the groups. True for a layout built
            from a list or a 3-D mask, even with one group.
        num_blocks: The stored blocks of all groups.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.causal(), (12, 12), block=4)
        >>> layout.num_blocks
        6
        >>> print(layout.draw())
        ░··
        █░·
        ██░
    """

    shape: Pair
    block: Pair
    groups: int
    grouped: bool
    num_blocks: int
    _index: BlockIndex
    _rotation: int  # the index's, which Dynamo cannot reach
    _handle: Tensor  # represents the index in a torch.compile graph
    _check: Any = None  # on the copy that a layer multiplies by: raises once that is out of date
    # In an export, on the copy that a layer multiplies by: the layer's buffer, as it is traced.
    _buffer: Tensor | None = None
    _token: int  # represents it in an export; negative for the transpose

    def __init__(self, index: BlockIndex) -> None:
        if isinstance(index, BlockIndex):
            self._describe(index, handles.make(index))
        elif not (isinstance(index, str) and index == _NO_INDEX):
            raise TypeError("build a Layout with one of its from_* methods, such as from_pattern")

    def _describe(self, index: BlockIndex, handle: Tensor) -> None:
        vars(self).update(
            shape=index.shape,
            block=index.block,
            groups=index.groups,
            grouped=index.grouped,
            num_blocks=index.num_blocks,
            _rotation=index.rotation,
            _index=index,
            _handle=handle,
            _token=handles.token(index),
        )

    @staticmethod
    def _of_handle(handle: Tensor) -> Layout:
        layout = object.__new__(Layout)
        layout._describe(handles.resolve(handle), handle)
        return layout

    @staticmethod
    def _of_token(token: int) -> Layout:
        """Resolves the token of an index, or of a function that returns a layout."""
        target = handles.resolve(abs(token))
        layout = target() if callable(target) else Layout(target)
        return layout.T if token < 0 else layout

    @staticmethod
    def _in_graph(handle: Tensor | None, like: Layout | None = None, **members: Any) -> Layout:
        """For Dynamo: returns a layout whose index exists only once the graph has run."""
        layout = Layout(_NO_INDEX)
        if like is not None:
            for name in ("shape", "block", "groups", "grouped", "num_blocks", "_rotation"):
                object.__setattr__(layout, name, getattr(like, name))
        object.__setattr__(layout, "_handle", handle)
        for name, value in members.items():
            object.__setattr__(layout, name, value)
        return layout

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Looks up the index of a layout from `_in_graph` that a compiled function returned."""
            if name not in ("_index", "_token"):
                raise AttributeError(f"'Layout' object has no attribute {name!r}")
            self._describe(handles.resolve(self._handle), self._handle)
            return vars(self)[name]

    @classmethod
    @dynamo_disable
    def from_pattern(
        cls,
        pattern: Pattern | Sequence[Pattern],
        shape: Sequence[int],
        block: Block,
        *,
        row_offset: int = 0,
        col_offset: int = 0,
    ) -> Layout:
        """Lowers a pattern to blocks, in time and memory proportional to the stored blocks.

        Args:
            pattern: A pattern, or a list with one for each group.
            shape: `(M, N)`.
            block: The block size: an int, or `(height, width)`.
            row_offset: The position of the first row.
            col_offset: The position of the first column.

        Returns:
            The layout.
        """
        grouped = isinstance(pattern, (list, tuple))
        patterns: Any = pattern if grouped else [pattern]
        for item in patterns:
            if not isinstance(item, Pattern):
                raise TypeError(f"pattern must be a Pattern or a list of them, got {item!r}")
        shape, block = checks.pair("shape", shape, 0), checks.block(block)
        offset = lowering.Offset(
            checks.integer("row_offset", row_offset, -limits.MAX_POSITION, limits.MAX_POSITION),
            checks.integer("col_offset", col_offset, -limits.MAX_POSITION, limits.MAX_POSITION),
        )
        geometry = Geometry(shape, block, len(patterns), grouped)
        return cls(lowering.lower([item._spec for item in patterns], geometry, [offset]))

    @classmethod
    @dynamo_disable
    def from_dense_mask(cls, mask: Any, block: Block) -> Layout:
        """Builds a layout from a mask with one value for each element.

        Args:
            mask: A tensor or array `[M, N]` or `[G, M, N]`. True or 1 keeps, False or 0 masks, and
                any other value raises. What `expand` repeats is read once.
            block: The block size: an int, or `(height, width)`.

        Returns:
            The layout.
        """
        array = checks.numeric_array("mask", mask, [2, 3])
        stack = array if array.ndim == 3 else array[None]
        shape = stack.shape[1], stack.shape[2]
        geometry = Geometry(shape, checks.block(block), len(stack), array.ndim == 3)
        from_mask.check_size(stack, geometry)
        return cls(from_mask.to_index(checks.booleans("mask", stack), geometry))

    @classmethod
    @dynamo_disable
    def from_block_mask(
        cls,
        sparsity: Any,
        block: Block,
        sub_block_mask: SubBlockMask = SubBlockMask.NONE,
        shape: Sequence[int] | None = None,
    ) -> Layout:
        """Builds a layout from PopLibs' form: a mask with one value for each block.

        Args:
            sparsity: 0 or 1 for each block: `[R, C]` or `[G, R, C]`.
            block: The block size: an int, or `(height, width)`.
            sub_block_mask: A triangle to mask within the stored blocks.
            shape: `(M, N)`, if the last row and column of blocks reach past the matrix.

        Returns:
            The layout.

        Raises:
            ValueError: If a stored block lies wholly within the masked triangle.
        """
        stored = checks.numeric_array("sparsity", sparsity, [2, 3])
        stack, block = stored if stored.ndim == 3 else stored[None], checks.block(block)
        groups, rows, cols = stack.shape
        whole = rows * block[0], cols * block[1]
        shape = whole if shape is None else checks.pair("shape", shape, 0)
        geometry = Geometry(shape, block, groups, stored.ndim == 3)
        if geometry.grid != (rows, cols):
            raise ValueError(
                f"shape {shape} has {geometry.grid} blocks of {block}, "
                f"but sparsity has {(rows, cols)}"
            )
        return cls(_index_from_block_mask(stack, geometry, sub_block_mask))

    @classmethod
    @dynamo_disable
    def from_indices(cls, rows: Any, cols: Any, shape: Sequence[int], block: Block = 1) -> Layout:
        """Builds a layout from element coordinates, in any order. Repeats are merged.

        Args:
            rows: The row of each kept element: integers `[entries]`.
            cols: The column of each.
            shape: `(M, N)`.
            block: The block size: an int, or `(height, width)`.

        Returns:
            The layout.
        """
        return cls(from_coo.to_index(*_checked_coordinates(rows, cols, shape, block)))

    @classmethod
    @dynamo_disable
    def from_tensor(cls, tensor: Tensor) -> Layout:
        """Reads a serialized layout.

        Args:
            tensor: The result of `to_tensor`.

        Returns:
            The layout.

        Raises:
            ValueError: If it is corrupt, or has a newer format version.
        """
        checks.readable("tensor", tensor)
        if tensor.dtype != torch.int32 or tensor.dim() != 1:
            raise ValueError(
                "a saved layout must be a one-dimensional int32 tensor, "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}"
            )
        return cls(serialization.decode(tensor.cpu().numpy()))

    @dynamo_disable
    def to_tensor(self) -> Tensor:
        """Returns the layout serialized as one int32 tensor, with a format version."""
        return torch.from_numpy(serialization.encode(self._index))

    @property
    @dynamo_disable
    def density(self) -> float:
        """The share of all elements that is kept."""
        elements = self.groups * self.shape[0] * self.shape[1]
        return int(self._index.kept_counts().sum()) / max(elements, 1)

    @property
    def T(self) -> Layout:
        """The layout of the transposed matrices."""
        if not (tracing.is_compiling() and versions.HAS_OPERATORS):
            return self._transposed()
        sizes = {"shape": self.shape[::-1], "block": self.block[::-1]}
        if tracing.is_exporting():
            return Layout._in_graph(None, self, _token=-self._token, **sizes)
        return Layout._in_graph(_transposed_operator(self._handle), self, **sizes)

    @dynamo_disable
    def _transposed(self) -> Layout:
        return self._index.derived("T", lambda index: Layout(builder.transposed(index)))

    @dynamo_disable
    def block_indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each stored block's group, block row and block column: int64 `[num_blocks]`."""
        group, row, col = map(torch.from_numpy, self._index.coordinates())
        return group, row, col

    @dynamo_disable
    def to_block_mask(self) -> Tensor:
        """Returns which blocks are stored: bool `[G, R, C]` if grouped, else `[R, C]`."""
        stored = np.zeros((self.groups, *self._index.grid), bool)
        stored[self._index.coordinates()] = True
        return torch.from_numpy(stored if self.grouped else stored[0])

    @dynamo_disable
    def to_dense_mask(self) -> Tensor:
        """Returns which elements are kept: bool `[G, M, N]` if grouped, else `[M, N]`."""
        (rows, cols), (height, width) = self._index.grid, self.block
        kept = np.zeros((self.groups, rows, height, cols, width), bool)
        group, row, col = self._index.coordinates()
        kept[group, row, :, col] = self._index.kept()
        padded = kept.reshape(self.groups, rows * height, cols * width)
        mask = np.ascontiguousarray(padded[:, : self.shape[0], : self.shape[1]])
        return torch.from_numpy(mask if self.grouped else mask[0])

    def draw(self, size: int = 32) -> str:
        """Draws the layout as text.

        Args:
            size: The most characters on a side. One character may cover several blocks.

        Returns:
            Lines of `█` for full, `░` for partial and `·` for empty.
        """
        return render.draw(self._index, checks.integer("size", size, 1, 4096))

    def plot(self, ax: Any = None, size: int = 512) -> Any:
        """Draws a panel for each group with matplotlib, which the `plot` extra installs.

        Full blocks are blue, empty ones white, and partial ones orange, darker as they keep more.

        Args:
            ax: The axes to draw on, or a sequence with one for each group. By default a new figure
                is made, for up to 64 groups.
            size: The most cells on a side. A cell that covers several blocks is white only if all
                of them are empty.

        Returns:
            The matplotlib figure.
        """
        size = checks.integer("size", size, 1, render.CELLS_ACROSS_FIGURE)
        return render.plot(self._index, ax, size)

    def _repr_svg_(self) -> str:
        return render.svg(self._index)

    @dynamo_disable
    def __and__(self, pattern: Pattern) -> Layout:
        """What `pattern` keeps of each matrix, whose element `(0, 0)` is at position 0."""
        if not isinstance(pattern, Pattern):
            return NotImplemented
        return Layout(lowering.intersect(self._index, pattern._spec))

    __rand__ = __and__

    @dynamo_disable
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
        encode = int8_form.encode if self._rotation > 1 else serialization.encode
        return encode(self._index).astype("<i4", copy=False).tobytes()

    def __setstate__(self, state: bytes) -> None:
        Layout.__init__(self, int8_form.decode(np.frombuffer(state, "<i4")))

    def __deepcopy__(self, memo: object) -> Layout:
        return self


def _checked_coordinates(
    rows: Any, cols: Any, shape: Sequence[int], block: Block
) -> tuple[np.ndarray, np.ndarray, Geometry]:
    geometry = Geometry(checks.pair("shape", shape, 0), checks.block(block))
    geometry.check()
    rows = checks.indices("rows", rows, geometry.shape[0])
    cols = checks.indices("cols", cols, geometry.shape[1])
    if len(rows) != len(cols):
        raise ValueError(f"rows and cols must have one length, got {len(rows)} and {len(cols)}")
    return rows, cols, geometry


@custom_op(lambda layout: torch.empty_like(layout))
def _transposed_operator(layout: Tensor) -> Tensor:
    return handles.make(Layout._of_handle(layout).T._index)


def _check_layout(value: object) -> None:
    if not isinstance(value, Layout):
        raise TypeError(f"layout must be a Layout, got {type(value).__name__}")
