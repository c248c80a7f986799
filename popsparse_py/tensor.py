"""`BlockSparseTensor`: values on a layout, and the operations on them."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ._compat import dynamo
from ._compat.tracing import dynamo_disable, is_compiling
from ._layout import from_coo as coordinates
from ._ops import broadcast, dense_conversion, torch_function, weight_memory
from ._ops.softmax import softmax
from ._utils import checks
from .layout import Layout, _check_layout, _checked_coordinates
from .patterns import Pattern

__all__ = ["BlockSparseTensor", "masked_matmul"]

_WORKABLE = {*checks.FLOAT_DTYPES, *checks.INTEGER_DTYPES, torch.bool, torch.complex128}


class BlockSparseTensor:
    """A batch of matrices that are zero outside a layout.

    | Operation | Meaning |
    |---|---|
    | `sparse @ dense`, `dense @ sparse` | SpMM. Leading dimensions broadcast. |
    | `+`, `-` | With a tensor on an equal layout. `-sparse` negates. |
    | `*`, `/` | With a scalar. |
    | `torch.matmul`, `mm`, `bmm`, `transpose`, `softmax`, `F.linear` | As for a dense tensor. |

    Other torch functions raise `TypeError`. With a grouped layout, dimension -3 of a dense operand
    is the group, and the leading dimensions of `values` align with those before it. A tensor that
    is built on a layer's `weight` raises once pruning or loading gives that another layout.

    Args:
        values: `[..., num_blocks, height, width]`, of any dtype. It is not copied. Slots outside
            the mask are ignored on input, even if they hold NaN, and are zero in computed results.
        layout: The kept elements.

    Examples:
        >>> layout = ps.Layout.from_block_mask([[1, 0], [0, 1]], block=2)
        >>> sparse = ps.BlockSparseTensor(torch.ones(2, 2, 2), layout)
        >>> sparse @ torch.arange(4.0)
        tensor([1., 1., 5., 5.])
    """

    __array_ufunc__ = None  # so that `numpy_scalar * sparse` reaches __rmul__
    # If `values` is a layer's weight, its record and the layout in that, since pruning changes it.
    _weight: Any = None

    def __init__(self, values: Tensor, layout: Layout) -> None:
        checks.tensor("values", values)
        _check_layout(layout)
        broadcast.check_values(values, layout)
        # A transpose only sets the flag: the products read the values where they lie.
        self._values, self._layout, self._transposed = values, layout, False
        if not is_compiling() and weight_memory.find(values) is not None:
            self._check_weight()

    @classmethod
    def from_dense(cls, dense: Tensor, layout: Layout) -> BlockSparseTensor:
        """Gathers the elements of a dense tensor that a layout keeps.

        Args:
            dense: `[..., M, N]`, or `[..., G, M, N]` for a grouped layout.
            layout: The elements to keep.

        Returns:
            A sparse tensor, through which gradients reach `dense`.
        """
        checks.tensor("dense", dense)
        _check_layout(layout)
        if dense.shape[-2:] != layout.shape:
            raise ValueError(
                f"dense must end in the layout's shape {layout.shape}, got {tuple(dense.shape)}"
            )
        batch = broadcast.batch_shape("dense", dense, layout)
        groups = dense.shape[-3] if layout.grouped and dense.dim() > 2 else 1
        stacked = dense.reshape(math.prod(batch), groups, *layout.shape)
        values = dense_conversion.from_dense(_workable(stacked), layout).to(dense.dtype)
        return cls(values.reshape(*batch, *values.shape[1:]), layout)

    @classmethod
    @dynamo_disable
    def from_coo(
        cls, rows: Any, cols: Any, values: Any, shape: Sequence[int], block: checks.Block = 1
    ) -> BlockSparseTensor:
        """Builds a tensor from element coordinates. The values of repeated coordinates are summed.

        The sum has the dtype of `values`, as in `torch.sparse_coo_tensor`, so integers may wrap.

        Args:
            rows: The row of each entry.
            cols: The column of each entry.
            values: `[..., entries]`.
            shape: The matrix's `(M, N)`.
            block: The size of a block, or its `(height, width)`.

        Returns:
            A sparse tensor whose layout keeps exactly these elements.

        Examples:
            >>> ps.BlockSparseTensor.from_coo([0, 1, 1], [1, 0, 0], [5, 1, 2], (2, 2)).to_dense()
            tensor([[0, 5],
                    [3, 0]])
        """
        rows, cols, geometry = _checked_coordinates(rows, cols, shape, block)
        try:
            values = torch.as_tensor(values)
        except (RuntimeError, TypeError, ValueError) as error:
            raise TypeError(f"values must be a tensor or an array of numbers: {error}") from None
        checks.tensor("values", values)
        if values.shape[-1:] != (len(rows),):
            raise ValueError(
                f"values must end in the {len(rows)} coordinates, got shape {tuple(values.shape)}"
            )
        index, slots = coordinates.to_index_and_slots(rows, cols, geometry)
        count = index.num_blocks * geometry.block_elements
        batch = values.shape[:-1]
        stored = dense_conversion.sum_into_slots(_workable(values), slots, count).to(values.dtype)
        return cls(stored.view(*batch, index.num_blocks, *index.block), Layout(index))

    @property
    def layout(self) -> Layout:
        """The kept elements."""
        return self._layout.T if self._transposed else self._layout

    @property
    def values(self) -> Tensor:
        """`[..., num_blocks, height, width]`. For a transpose, this is a reordered copy."""
        values = self._checked_values()
        if not self._transposed:
            return values
        return dense_conversion.in_column_order(values, self._layout).transpose(-1, -2)

    @property
    def shape(self) -> torch.Size:
        """The shape of `to_dense()`."""
        layout = self._layout
        groups = (layout.groups,) if layout.grouped else ()
        matrix = layout.shape[::-1] if self._transposed else layout.shape
        return torch.Size((*self._values.shape[:-3], *groups, *matrix))

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the values."""
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        """The device of the values."""
        return self._values.device

    @property
    def requires_grad(self) -> bool:
        """Whether the values require grad."""
        return self._values.requires_grad

    @property
    def grad(self) -> BlockSparseTensor | None:
        """The gradient that the values have accumulated, on the same layout."""
        grad = self._checked_values().grad
        return None if grad is None else self._with(grad)

    @property
    def mT(self) -> BlockSparseTensor:
        """The transposed matrices. No value moves until `values` is read."""
        result = self._with(self._values)
        result._transposed = not self._transposed
        return result

    def to(self, *args: Any, **kwargs: Any) -> BlockSparseTensor:
        """As `torch.Tensor.to`, on the values."""
        return self._with(self._values.to(*args, **kwargs))

    def requires_grad_(self, requires_grad: bool = True) -> BlockSparseTensor:
        """As `torch.Tensor.requires_grad_`, on the values."""
        self._values.requires_grad_(requires_grad)
        return self

    def detach(self) -> BlockSparseTensor:
        """As `torch.Tensor.detach`, on the values."""
        return self._with(self._values.detach())

    def to_dense(self) -> Tensor:
        """Returns the matrices as a dense tensor of `shape`, zero outside the layout."""
        values = _workable(_stacked(self._checked_values()))
        dense = dense_conversion.to_dense(values, self._layout).to(self.dtype)
        return (dense.transpose(2, 3) if self._transposed else dense).reshape(self.shape)

    def softmax(self) -> BlockSparseTensor:
        """Softmax over the kept elements of each row. `-inf` is masked; an empty row is zero."""
        checks.floating("values", self._values)
        values, layout = self.values, self.layout
        result = softmax(_stacked(values), layout)
        return BlockSparseTensor(result.reshape(values.shape), layout)

    def __matmul__(self, dense: Tensor) -> Tensor:
        if self._weight is not None:
            self._check_weight()
        return broadcast.spmm(
            self._values, dense, self._layout, self._transposed, dense_first=False
        )

    def __rmatmul__(self, dense: Tensor) -> Tensor:
        if self._weight is not None:
            self._check_weight()
        return broadcast.spmm(self._values, dense, self._layout, self._transposed, dense_first=True)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.matmul and not kwargs and not is_compiling():  # `dense @ sparse`, quickly
            dense, self = args
            if self._weight is not None:
                self._check_weight()
            return broadcast.spmm(self._values, dense, self._layout, self._transposed, True)
        for operand in (*args, *kwargs.values()) if kwargs else args:
            if isinstance(operand, cls) and operand._weight is not None:
                operand._check_weight()
        return torch_function.call(func, args, kwargs or {})

    def __add__(self, other: BlockSparseTensor) -> BlockSparseTensor:
        if not isinstance(other, BlockSparseTensor):
            return NotImplemented
        layout, left, right = self.layout, self.values, other.values
        if left.shape[-3:] != right.shape[-3:]:
            dense_conversion.require_equal(layout, other.layout)
        checks.same_device("the right operand", right, "the left one", left)
        broadcast.leading_shape("the operands", left.shape[:-3], right.shape[:-3])
        total = dense_conversion.elementwise(torch.add, left, right)
        return BlockSparseTensor(dense_conversion.clear(total, layout, other.layout), layout)

    def __sub__(self, other: BlockSparseTensor) -> BlockSparseTensor:
        return self + -other if isinstance(other, BlockSparseTensor) else NotImplemented

    def __mul__(self, scalar: Any) -> BlockSparseTensor:
        return self._scaled(torch.mul, scalar)

    __rmul__ = __mul__

    def __neg__(self) -> BlockSparseTensor:
        return self * -1

    def __truediv__(self, scalar: Any) -> BlockSparseTensor:
        return self._scaled(torch.div, scalar)

    def __repr__(self) -> str:
        return (
            f"BlockSparseTensor(shape={tuple(self.shape)}, dtype={self.dtype}, "
            f"device={self.device}, layout={self.layout})"
        )

    def _checked_values(self) -> Tensor:
        broadcast.check_values(self._values, self._layout)
        if self._weight is not None:
            self._check_weight()
        return self._values

    def _check_weight(self) -> None:
        """Raises if the values are a layer's weight, and that layer has another layout."""
        if is_compiling():  # Dynamo guards on these attributes, and breaks the graph if they change
            memory, layout = self._weight
            if memory.successor is None and memory.layout is layout:
                return
        broadcast.check_values(self._values, self._layout)
        memory = weight_memory.check(self._values, self._layout)
        self._weight = None if memory is None else (memory, memory.layout)

    def __getstate__(self) -> dict[str, Any]:
        if self._weight is not None:
            self._check_weight()
        return {name: value for name, value in vars(self).items() if name != "_weight"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if weight_memory.find(self._values) is not None:  # as in a shallow copy
            self._check_weight()

    def _with(self, values: Tensor) -> BlockSparseTensor:
        if is_compiling():  # torch 2.4 cannot trace `object.__new__`
            result = BlockSparseTensor(values, self._layout)
        else:
            result = object.__new__(BlockSparseTensor)
        result._values, result._layout, result._transposed = values, self._layout, self._transposed
        if self._weight is not None:  # `values` may be the weight again, or a copy
            self._check_weight()
            result._weight = self._weight
        return result

    def _scaled(self, operation: Callable[..., Tensor], scalar: Any) -> BlockSparseTensor:
        if isinstance(scalar, Tensor) and scalar.dim() > 0:
            raise TypeError(
                f"a sparse tensor can only be scaled by a scalar, got shape {tuple(scalar.shape)}"
            )
        if not isinstance(scalar, (int, float, complex, np.number, Tensor)):
            return NotImplemented
        values, layout = self._checked_values(), self._layout
        if isinstance(scalar, Tensor):  # keep the ignored slots out of its gradient
            values = dense_conversion.clear(values, layout)
        factor = scalar.item() if isinstance(scalar, np.number) else scalar
        scaled = dense_conversion.elementwise(operation, values, factor)
        return self._with(dense_conversion.clear(scaled, layout))


dynamo.call_operator_methods(BlockSparseTensor, Pattern)


def _stacked(values: Tensor) -> Tensor:
    return values.reshape(math.prod(values.shape[:-3]), *values.shape[-3:])


def _workable(values: Tensor) -> Tensor:
    """torch can store float8, uint16 and their like, but cannot mask or add them."""
    if values.dtype in _WORKABLE:
        return values
    if values.is_complex():
        return values.to(torch.complex64)
    return values.float() if values.is_floating_point() else values.long()


def masked_matmul(a: Tensor, b: Tensor, layout: Layout) -> BlockSparseTensor:
    """Computes `a @ b` at the kept elements only (SDDMM).

    Args:
        a: `[..., M, K]`. Leading dimensions broadcast with those of `b`.
        b: `[..., K, N]`.
        layout: The elements to compute. If it is grouped, dimension -3 of `a` and `b` is the group.

    Returns:
        The product, as a sparse tensor on `layout`.

    Examples:
        >>> layout = ps.Layout.from_pattern(P.causal(), (2, 2), block=2)
        >>> ps.masked_matmul(torch.ones(2, 3), torch.ones(3, 2), layout).to_dense()
        tensor([[3., 0.],
                [3., 3.]])
    """
    _check_layout(layout)
    return BlockSparseTensor(broadcast.sddmm(a, b, layout), layout)
