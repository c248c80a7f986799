"""Makes the compiler call our classes' operator methods.

As of torch 2.13 it gives up on `~x`, and on `x @ tensor` or `x * tensor`, for any class of Python's
making. `__torch_function__` is no way out, as it then hears of `x @ tensor` as `tensor @ x`. So one
private method of the compiler is wrapped, for our objects only. Where that method is missing,
nothing is wrapped, and these operators break the graph.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import operator
import sys
from typing import Any

from .. import _compat

_COMPILER = "torch._dynamo"
# The method of the left operand, then that of the right one.
_METHODS: dict[Any, tuple[str, ...]] = {
    operator.invert: ("__invert__",),
    **dict.fromkeys([operator.matmul, operator.imatmul], ("__matmul__", "__rmatmul__")),
    **dict.fromkeys([operator.mul, operator.imul], ("__mul__", "__rmul__")),
    **dict.fromkeys([operator.truediv, operator.itruediv], ("__truediv__",)),
}


def enable_for(*classes: type) -> None:
    """Now, or when the compiler is imported: that takes seconds, and most programs never do."""
    if not _compat.HAS_CUSTOM_OPS:
        return
    if _COMPILER in sys.modules:
        _wrap(classes)
    else:
        sys.meta_path.insert(0, _OnImport(classes))


class _OnImport:
    def __init__(self, classes: tuple[type, ...]) -> None:
        self._classes = classes

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _COMPILER and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module: Any) -> None:
            execute(module)
            _wrap(self._classes)

        spec.loader.exec_module = execute_and_wrap
        return spec


def _wrap(classes: tuple[type, ...]) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        from torch._dynamo.variables import BuiltinVariable, LazyVariableTracker, TensorVariable

        original = BuiltinVariable.call_function

        def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            if self.fn in _METHODS:
                operands = [x.realize() if type(x) is LazyVariableTracker else x for x in args]
                for method, (own, *others) in zip(_METHODS[self.fn], (operands, operands[::-1])):
                    is_ours = isinstance(vars(own).get("value"), classes)
                    if is_ours and all(isinstance(x, TensorVariable) for x in others):
                        return own.call_method(tx, method, others, {})
            return original(self, tx, args, kwargs)

        BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
