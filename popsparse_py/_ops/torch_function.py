"""torch's own functions, such as `torch.matmul`, on a `BlockSparseTensor`."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._compat import dynamo, tracing
from .._utils import checks
from . import broadcast


class Plan(NamedTuple):
    """The result is `finish(function(*arguments))`.

    `__torch_function__` makes the call itself, so that the way to a kernel is no longer than `@`'s.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    finish: Callable[[Any], Any]


def plan(function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Plan:
    """What `__torch_function__` has to do.

    torch's operators turn a TypeError into NotImplemented, so `tensor * sparse` reaches `__rmul__`.
    """
    # Without our hook, the compiler reports `sparse @ tensor` with its operands swapped.
    may_be_swapped = tracing.is_compiling() and not dynamo.calls_operator_methods()
    if function is Tensor.matmul and may_be_swapped:
        return Plan(_same, (NotImplemented,), _same)
    handler = _HANDLERS.get(function)
    if handler is None:
        raise TypeError(
            f"{getattr(function, '__name__', function)} does not take a BlockSparseTensor, as "
            "matmul, mm, bmm, linear, softmax and transpose do: use its values or to_dense()"
        )
    if keywords.get("out") is not None:
        raise TypeError(f"{function.__name__} takes no out with a BlockSparseTensor")
    return handler(*arguments, **{name: x for name, x in keywords.items() if name != "out"})


def _same(result: Any) -> Any:
    return result


def _matmul(input: Any, other: Any) -> Plan:
    dense_first = isinstance(input, Tensor)
    sparse, dense = (other, input) if dense_first else (input, other)
    arguments = sparse._values, dense, sparse._layout, sparse._transposed, dense_first
    return Plan(broadcast.spmm, arguments, _same)


def _product_of_rank(name: str, rank: int) -> Callable[..., Plan]:
    def product(input: Any, mat2: Any) -> Plan:
        if input.ndim != rank or mat2.ndim != rank or input.shape[:-2] != mat2.shape[:-2]:
            raise ValueError(
                f"{name} takes operands of {rank} dimensions and does not broadcast, "
                f"got shapes {tuple(input.shape)} and {tuple(mat2.shape)}"
            )
        return _matmul(input, mat2)

    return product


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Plan:
    if weight.ndim not in (1, 2):
        raise ValueError(f"weight must be one matrix, got shape {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias)
    product = _matmul(input, weight.mT if weight.ndim == 2 else weight)
    if bias is None:
        return product
    # The dtypes differ under autocast.
    return Plan(product.function, product.arguments, lambda out: out + bias.to(out.dtype))


def _matrix_axis(name: str, sparse: Any, dim: Any) -> int:
    """-2 for the rows, or -1 for the columns."""
    axis = checks.integer(name, dim, -sparse.ndim, sparse.ndim - 1) % sparse.ndim - sparse.ndim
    if axis < -2:
        raise ValueError(f"{name} must be one of a sparse tensor's last two dimensions, got {dim}")
    return axis


def _softmax(
    input: Any, dim: Any = None, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> Plan:
    sparse = input if dtype is None else input.to(dtype)
    if _matrix_axis("dim", input, dim) == -1:
        return Plan(sparse.softmax, (), _same)
    return Plan(sparse.mT.softmax, (), lambda out: out.mT)


def _transpose(input: Any, dim0: Any, dim1: Any) -> Plan:
    same = _matrix_axis("dim0", input, dim0) == _matrix_axis("dim1", input, dim1)
    return Plan(_same, (input if same else input.mT,), _same)


_mm, _bmm = _product_of_rank("mm", 2), _product_of_rank("bmm", 3)
_HANDLERS: dict[Any, Callable[..., Plan]] = {
    **dict.fromkeys([torch.matmul, torch.linalg.matmul, Tensor.matmul], _matmul),
    **dict.fromkeys([torch.mm, Tensor.mm], _mm),
    **dict.fromkeys([torch.bmm, Tensor.bmm], _bmm),
    torch.softmax: _softmax,
    torch.special.softmax: _softmax,
    functional.softmax: _softmax,
    functional.linear: _linear,
    torch.transpose: _transpose,
}
