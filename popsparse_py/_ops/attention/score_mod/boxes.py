"""Hides tensors from Dynamo, which shows `abs(x)`, `+x` and unpacking to no torch function mode.

A box turns them into calls that the recorder sees. It serves only where plain tensors have failed,
since Dynamo understands fewer uses of it.
"""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterator

import torch
from torch import Tensor

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_OTHERS = "eq ne lt le gt ge neg invert getitem"


class Box:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tensor.shape, tensor.ndim
        self.dtype, self.device = tensor.dtype, tensor.device

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(self.tensor, name)(*args, **kwargs)

    def __abs__(self) -> Any:
        return torch.abs(self.tensor)

    def __pos__(self) -> Box:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter([self.tensor[n] for n in range(self.shape[0])])

    def __bool__(self) -> bool:
        return bool(self.tensor)


def _define(name: str, like: str, order: int = 1) -> None:
    function = getattr(operator, f"__{like}__")
    setattr(Box, f"__{name}__", lambda *operands: function(*unboxed(operands)[::order]))


for _name in _ARITHMETIC.split():
    _define(_name, _name)
    _define(f"i{_name}", f"i{_name}")
    _define(f"r{_name}", _name, order=-1)
for _name in _OTHERS.split():
    _define(_name, _name)


def boxed(x: Any) -> Any:
    """Not a tensor with a gradient: in a box, it would lose an `autograd.Function`'s backward."""
    return Box(x) if isinstance(x, Tensor) and not x.requires_grad else x


def unboxed(x: Any) -> Any:
    if type(x) is tuple or type(x) is list:
        return type(x)([unboxed(item) for item in x])
    return x.tensor if isinstance(x, Box) else x
