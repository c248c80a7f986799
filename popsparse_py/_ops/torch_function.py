"""torch's own functions, such as `torch.matmul`, on a `BlockSparseTensor`."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._compat import dynamo, tracing
from .._utils import checks
from . import broadcast


def call(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """The body of `__torch_function__`.

    torch's operators turn a TypeError into NotImplemented, so `tensor * sparse` reaches `__rmul__`.
    """
    # Without our hook, Dynamo reports `sparse @ tensor` with its operands swapped.
    if function is Tensor.matmul and tracing.is_compiling() and not dynamo.calls_operator_methods():
        return NotImplemented
    handler = _HANDLERS.get(function)
    if handler is None:
        raise TypeError(
            f"{getattr(function, '__name__', function)} does not take a BlockSparseTensor, as "
            "matmul, mm, bmm, linear, softmax and transpose do: use its values or to_dense()"
        )
    if keywords.get("out") is not None:
        raise TypeError(f"{function.__name__} takes no out with a BlockSparseTensor")
    return handler(*arguments, **{name: x for name, x in keywords.items() if name != "out"})


def _matmul(input: Any, other: Any) -> Tensor:
    dense_first = isinstance(input, Tensor)
    sparse, dense = (other, input) if dense_first else (input, other)
    return broadcast.spmm(sparse._values, dense, sparse._layout, sparse._transposed, dense_first)


def _product_of_rank(name: str, rank: int) -> Callable[..., Tensor]:
    def product(input: Any, mat2: Any) -> Tensor:
        if input.ndim != rank or mat2.ndim != rank or input.shape[:-2] != mat2.shape[:-2]:
            raise ValueError(
                f"{name} takes operands of {rank} dimensions and does not broadcast, "
                f"got shapes {tuple(input.shape)} and {tuple(mat2.shape)}"
            )
        return _matmul(input, mat2)

    return product


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    if weight.ndim not in (1, 2):
        raise ValueError(f"weight must be one matrix, got shape {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias)
    out = _matmul(input, weight.mT if weight.ndim == 2 else weight)
    return out if bias is None else out + bias.to(out.dtype)  # the dtypes differ under autocast


def _matrix_axis(name: str, sparse: Any, dim: Any) -> int:
    """Returns -2 if `dim` names the rows, or -1 if it names the columns."""
    axis = checks.integer(name, dim, -sparse.ndim, sparse.ndim - 1) % sparse.ndim - sparse.ndim
    if axis < -2:
        raise ValueError(f"{name} must be one of a sparse tensor's last two dimensions, got {dim}")
    return axis


def _softmax(
    input: Any, dim: Any = None, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> Any:
    sparse = input if dtype is None else input.to(dtype)
    return sparse.softmax() if _matrix_axis("dim", input, dim) == -1 else sparse.mT.softmax().mT


def _transpose(input: Any, dim0: Any, dim1: Any) -> Any:
    same = _matrix_axis("dim0", input, dim0) == _matrix_axis("dim1", input, dim1)
    return input if same else input.mT


_HANDLERS: dict[Any, Any] = {
    **dict.fromkeys([torch.matmul, torch.linalg.matmul, Tensor.matmul], _matmul),
    **dict.fromkeys([torch.mm, Tensor.mm], _product_of_rank("mm", 2)),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _product_of_rank("bmm", 3)),
    **dict.fromkeys([torch.softmax, torch.special.softmax, functional.softmax], _softmax),
    functional.linear: _linear,
    torch.transpose: _transpose,
}
