"""Records what a function does to 0-d tensors, as a `Program`. Dynamo can trace all of this."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...._backends.portable.program import (
    CAPTURED,
    CONSTANT,
    LOOKUP,
    NUMBER,
    VALUE,
    Argument,
    Program,
    is_divisor,
    name_of,
    updates_in_place,
)
from ...._utils.checks import INTEGER_DTYPES
from .boxes import boxed, unboxed

_CONVERSIONS = "__bool__", "__int__", "__index__", "__float__", "__array__", "item", "tolist"
_READ_VALUES = (*_CONVERSIONS, "numpy", "__contains__", "is_nonzero", "equal", "allclose")


def _position(tensor: Tensor, tensors: list[Tensor]) -> int:
    """The last place of this very tensor, which an in-place step lists again, or -1.

    A dictionary by `id` would make Dynamo compile again for each new tensor.
    """
    for n in range(len(tensors) - 1, -1, -1):
        if tensors[n] is tensor:
            return n
    return -1


def _is_integer(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.dim() == 0 and x.dtype in INTEGER_DTYPES
    return isinstance(x, int) and not isinstance(x, bool)


def _takes_all(x: Any) -> bool:
    if isinstance(x, slice):
        return x.start is None and x.stop is None and x.step is None
    return x is Ellipsis


class Recorder(TorchFunctionMode):
    """What does not depend on the inputs simply runs, and its result counts as captured."""

    def __init__(self, name: str, device: torch.device) -> None:
        super().__init__()
        self.name, self.device, self.had_grad = name, device, torch.is_grad_enabled()
        self._values: list[Tensor] = []
        self._captured: list[Tensor] = []
        self._numbers: list[Any] = []
        self._form: list[Any] = []

    def run(self, function: Callable[..., Any], inputs: list[Tensor]) -> Program:
        self._values += inputs
        given = [self._wrap(x) for x in inputs]
        with self:
            result = function(*given)
        result = unboxed(result)
        if isinstance(result, (bool, int, float)):
            result = torch.tensor(result, device=self.device)
        if not isinstance(result, Tensor) or result.dim() != 0:
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"{self.name} must return a 0-d tensor, got {found}")
        return Program((*self._form, self._argument(result)), self._numbers, self._captured)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        is_traced = self._is_traced([args, list(kwargs.values())])
        if name == "__setitem__" or updates_in_place(func) or kwargs.get("inplace"):
            is_scalar = self._is_traced(args[0]) and args[0].dim() == 0
            if not is_scalar and (is_traced or _position(args[0], self._captured) >= 0):
                raise ValueError(f"{self.name} must not change a tensor in place, but calls {name}")
        if not is_traced:
            return func(*args, **kwargs)
        if name in _READ_VALUES:
            raise ValueError(
                f"{self.name} must not turn its arguments into Python values, but calls {name}: "
                "it runs on many scores at once. Use torch.where for if, & and | for and and or, "
                "and torch's functions for those of math"
            )
        if name == "__getitem__":
            return self._index(*args)
        return self._call(func, args, kwargs)

    def _wrap(self, x: Tensor) -> Any:
        return x

    def _is_traced(self, x: Any) -> bool:
        if isinstance(x, slice):
            return self._is_traced(unboxed([x.start, x.stop, x.step]))
        if isinstance(x, (tuple, list)):
            return any(self._is_traced(item) for item in x)
        return isinstance(x, Tensor) and _position(x, self._values) >= 0

    def _argument(self, x: Any) -> Argument:
        if isinstance(x, Tensor):
            place = _position(x, self._values)
            if place >= 0:
                return VALUE, place
            if _position(x, self._captured) < 0:
                self._captured.append(x)
            return CAPTURED, _position(x, self._captured)
        if isinstance(x, (int, float)) and not isinstance(x, bool):
            self._numbers.append(x)
            return NUMBER, len(self._numbers) - 1
        if isinstance(x, slice):
            return "slice", self._arguments([x.start, x.stop, x.step])
        if isinstance(x, (tuple, list)):
            return "list" if isinstance(x, list) else "tuple", self._arguments(x)
        return CONSTANT, x

    def _arguments(self, items: Any) -> tuple[Argument, ...]:
        return tuple([self._argument(x) for x in items])

    def _on_device(self, x: Any) -> Any:
        """PopTorch moves only parameters and buffers by itself."""
        return x.to(self.device) if isinstance(x, Tensor) and x.device != self.device else x

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        args = [self._on_device(x) for x in args]
        # Only the result's shape and dtype matter, and the example's divisor may be zero.
        examples = [
            torch.ones_like(x)
            if is_divisor(function, n) and self._is_traced(x) and not x.is_floating_point()
            else x
            for n, x in enumerate(args)
        ]
        results = function(*examples, **kwargs)
        if isinstance(results, Tensor):
            self._add(function, args, kwargs, -1, results)
        elif isinstance(results, (tuple, list)):
            for n, result in enumerate(results):
                if isinstance(result, Tensor):
                    self._add(function, args, kwargs, n, result)
        return results

    def _add(self, function: Any, args: Any, kwargs: Any, output: int, result: Tensor) -> None:
        named = tuple([(name, self._argument(x)) for name, x in kwargs.items()])
        size = self._argument(result.numel())[1] if result.dim() else -1
        is_detached = self.had_grad and not torch.is_grad_enabled()
        given = self._arguments(args)
        self._form.append((function, given, named, output, size, result.dtype, is_detached))
        self._values.append(result)

    def _index(self, source: Tensor, index: Any) -> Tensor:
        """As in torch, the integers select first, and the rest of the index applies to that."""
        items = index if isinstance(index, tuple) else (index,)
        if self._is_traced([x for x in items if isinstance(x, slice)]):
            raise ValueError(
                f"{self.name} must not slice by its arguments: it runs on many scores at once. "
                "Write x[i + torch.arange(n)] for x[i : i + n]"
            )
        taking = [x for x in items if x is not None]
        dims, shift = [], 0
        for n, item in enumerate(taking):
            if item is Ellipsis:
                shift = source.dim() - len(taking)
            elif _is_integer(item):
                dims.append(n + shift)
        picks = [x for x in items if _is_integer(x)]
        if picks:
            if dims != list(range(len(dims))):
                args = source, dims, list(range(len(dims)))
                is_traced = self._is_traced(source)
                source = self._call(torch.movedim, args, {}) if is_traced else torch.movedim(*args)
            source = self._look_up(source, picks)
        rest = tuple([x for x in items if not _is_integer(x)])
        if all(_takes_all(x) for x in rest):
            return source
        return self._call(Tensor.__getitem__, (source, rest), {})

    def _look_up(self, source: Tensor, picks: list[Any]) -> Tensor:
        if len(picks) > source.dim():
            raise IndexError(
                f"{self.name} gives {len(picks)} indices to a tensor of shape {tuple(source.shape)}"
            )
        args = [self._on_device(x) for x in (source, *picks)]
        traced = [x for x in args if self._is_traced(x)]
        if not traced:
            return source[tuple(picks)]
        # Only the result's shape and dtype matter, and the example's position may be out of range.
        first = [0 if isinstance(x, Tensor) else x for x in picks]
        entry = args[0][tuple(first + [0] * (source.dim() - len(picks)))]
        result = entry + traced[0].new_zeros((), dtype=source.dtype)
        if source.dim() > len(picks):
            result = result.expand(source.shape[len(picks) :])
        self._add(LOOKUP, args, {}, -1, result)
        return result


class BoxingRecorder(Recorder):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: unboxed(x) for name, x in (kwargs or {}).items()}
        result = super().__torch_function__(func, types, unboxed(tuple(args)), named)
        return boxed(result) if self._is_traced(result) else result

    def _wrap(self, x: Tensor) -> Any:
        return boxed(x)
