"""Boxes, whose every use reaches a torch function mode.

With plain tensors, Dynamo shows a mode neither `abs(x)` nor unpacking, and torch 2.0 shows it no
indexing. Boxes serve only there, since fewer functions accept one.
"""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ...._compat import tracing

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_OTHERS = "eq ne lt le gt ge neg invert"


class Box:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tensor.shape, tensor.ndim
        self.dtype, self.device = tensor.dtype, tensor.device

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return NotImplemented  # the recorder comes first; this makes torch accept the argument

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(self.tensor, name)(*args, **kwargs)

    def __abs__(self) -> Any:
        return torch.abs(self.tensor)

    def __pos__(self) -> Box:
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter([self[n] for n in range(self.shape[0])])

    def __getitem__(self, index: Any) -> Any:
        if tracing.is_compiling():
            return self.tensor[unboxed(index)]
        function: Any = Tensor.__getitem__
        return handle_torch_function(function, (self,), self, index)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)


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
    """For Dynamo not a tensor with a gradient, or it would miss an `autograd.Function` of that."""
    if not isinstance(x, Tensor) or (x.requires_grad and tracing.is_compiling()):
        return x
    return Box(x)


def unboxed(x: Any) -> Any:
    if type(x) is tuple or type(x) is list:
        return type(x)([unboxed(item) for item in x])
    return x.tensor if isinstance(x, Box) else x
