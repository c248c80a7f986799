"""Uses of Dynamo's internals, including the package's one patch of torch.

Dynamo cannot trace `~x`, `x @ tensor`, `x * tensor` or `x / tensor` on a Python class, and older
versions also fail on `-x`, `x & y` and `x | y`. `__torch_function__` does not help: Dynamo then
reports `x @ tensor` as `tensor @ x`, which for square operands is silently wrong. So
`BuiltinVariable.call_function` is wrapped, for our classes only. If that method is missing, these
operators break the graph.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import operator
import sys
from typing import Any, Callable

import torch

from .tracing import dynamo_disable, is_compiling
from .versions import HAS_OPERATORS

_DYNAMO = "torch._dynamo"
# The method of the left operand, then that of the right one.
_METHODS: dict[Any, tuple[str, ...]] = {
    operator.invert: ("__invert__",),
    operator.neg: ("__neg__",),
    **dict.fromkeys([operator.and_, operator.iand], ("__and__",)),
    **dict.fromkeys([operator.or_, operator.ior], ("__or__",)),
    **dict.fromkeys([operator.matmul, operator.imatmul], ("__matmul__", "__rmatmul__")),
    **dict.fromkeys([operator.mul, operator.imul], ("__mul__", "__rmul__")),
    **dict.fromkeys([operator.truediv, operator.itruediv], ("__truediv__",)),
}

_waiting: list[Callable[[], Any]] = []
_wrapped_for: list[type] = []


def call_operator_methods(*classes: type) -> None:
    """Makes Dynamo call the operator methods of these classes, such as `__matmul__`."""
    _with_dynamo(lambda: _wrap(classes))


def allow_in_graph(function: Callable[..., Any]) -> None:
    """`torch.compiler.allow_in_graph`, without importing Dynamo."""
    _with_dynamo(lambda: torch.compiler.allow_in_graph(function))


def calls_operator_methods() -> bool:
    return len(_wrapped_for) > 0


def _with_dynamo(action: Callable[[], Any]) -> None:
    """Runs `action` once Dynamo is imported, which takes seconds and most programs never do."""
    if not HAS_OPERATORS:
        return
    if _DYNAMO in sys.modules:
        action()
        return
    if not _waiting:
        sys.meta_path.insert(0, _OnImport())
    _waiting.append(action)


class _OnImport:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        spec: Any = name == _DYNAMO and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            for action in _waiting:
                action()

        spec.loader.exec_module = execute_and_act
        return spec


def _wrap(classes: tuple[type, ...]) -> None:
    with contextlib.suppress(ImportError, AttributeError):
        from torch._dynamo.variables import BuiltinVariable, LazyVariableTracker, TensorVariable

        original = BuiltinVariable.call_function

        def is_ours(variable: Any) -> bool:
            return isinstance(vars(variable).get("value"), classes)

        def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            if self.fn in _METHODS:
                operands = [x.realize() if type(x) is LazyVariableTracker else x for x in args]
                for method, (own, *others) in zip(_METHODS[self.fn], (operands, operands[::-1])):
                    if is_ours(own) and all(
                        isinstance(x, TensorVariable) or is_ours(x) for x in others
                    ):
                        return own.call_method(tx, method, others, {})
            return original(self, tx, args, kwargs)

        BuiltinVariable.call_function = call_function  # type: ignore[method-assign]
        _wrapped_for.extend(classes)


def captured(function: Any, name: str) -> Any:
    """Returns a closure's variable, which Dynamo hides for a function made in traced code.

    If Dynamo's internals have moved, this breaks the graph and is still right.
    """
    place, cells = function.__code__.co_freevars.index(name), []  # type: ignore[var-annotated]
    if is_compiling():
        torch._dynamo.comptime.comptime(_fill_cells)
    return cells[place] if cells else _read_cell(function, place)


@dynamo_disable
def _read_cell(function: Any, place: int) -> Any:
    return function.__closure__[place].cell_contents


def _fill_cells(context: Any) -> None:
    """Runs inside Dynamo, on its records of the locals of `captured`."""
    with contextlib.suppress(AttributeError):
        tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        function, cells = tracer.symbolic_locals["function"], tracer.symbolic_locals["cells"]
        cells.items.extend(
            [tracer.output.side_effects.load_cell(x) for x in function.closure.items]
        )
