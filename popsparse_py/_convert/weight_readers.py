"""Finds the layers whose `.weight` some parent uses as a matrix, without calling the layer.

torch has a few such parents, and transformers dozens that change with each release, so they are
found from the source of `forward` and not from a list.
"""

from __future__ import annotations

import ast
import enum
import functools
import inspect
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterable, Iterator

from torch import nn

_Function = Callable[..., Any]

_HARMLESS = ("dtype", "device", "is_cuda", "requires_grad")  # the same for blocks as for a matrix
_EXPECTS_INTEGERS = ("int8", "is_floating_point")  # in a function that reads the dtype, as T5's


class DtypeReads(enum.Enum):
    """Which reads of the weight's dtype count too. Parents cast their inputs to it."""

    NONE = enum.auto()
    UNGUARDED = enum.auto()  # by a test for integers
    ALL = enum.auto()


def weight_readers(model: nn.Module, reads: DtypeReads = DtypeReads.NONE) -> dict[nn.Module, str]:
    """Each such layer, and the class of its reader."""
    globs = _layers_read_by({type(module) for module in model.modules()}, reads)
    return {
        layer: type(parent).__name__
        for parent in model.modules()
        for glob in globs[type(parent)]
        for name, layer in parent.named_modules(remove_duplicate=False)
        if fnmatchcase(name, glob)
    }


def _layers_read_by(kinds: set[type], reads: DtypeReads) -> dict[type, set[str]]:
    """Globs over the names of submodules, from every method that some `forward` may reach."""
    globs: dict[type, set[str]] = {kind: set() for kind in kinds}
    pending, seen = ["forward"], {"forward"}
    while pending:
        name = pending.pop()
        for kind in kinds:
            for method in _methods(kind, name):
                for layer in _layers_read_in(method, kind, reads):
                    globs[kind].update(_globs_for(layer))
                reached = {node.attr for node in _nodes(method) if isinstance(node, ast.Attribute)}
                pending += reached - seen
                seen |= reached
    return globs


def _methods(kind: type, name: str) -> Iterator[_Function]:
    """Those of the base classes too, which `super()` may reach."""
    for base in kind.__mro__:
        if name in vars(base) and base is not nn.Module:
            member = getattr(base, name, None)
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function):
                yield function


@functools.lru_cache(maxsize=1024)
def _nodes(function: _Function) -> list[ast.AST]:
    try:
        source = inspect.getsource(function)
        return list(ast.walk(ast.parse("if True:\n" + source if source[0].isspace() else source)))
    except (OSError, SyntaxError, TypeError):  # typed at a prompt, generated or built in
        return []


def _layers_read_in(method: _Function, kind: type, reads: DtypeReads) -> Iterator[ast.AST]:
    """Expressions whose weight is read, here or by a helper to which they are passed."""
    yield from _weight_owners(method, reads)
    for call in _nodes(method):
        if isinstance(call, ast.Call):
            helpers = _callees(call, method, kind)
            owners = (x for helper in helpers for x in _weight_owners(helper, reads))
            if any(isinstance(owner, ast.Name) and not _is_self(owner) for owner in owners):
                yield from (*call.args, *(keyword.value for keyword in call.keywords))


def _callees(call: ast.Call, caller: _Function, kind: type) -> Iterable[_Function]:
    if isinstance(call.func, ast.Attribute):
        return _methods(kind, call.func.attr)
    namespace = getattr(inspect.unwrap(caller), "__globals__", {})
    function = namespace.get(call.func.id) if isinstance(call.func, ast.Name) else None
    return [function] if inspect.isfunction(function) else []


def _weight_owners(function: _Function, reads: DtypeReads) -> Iterator[ast.AST]:
    nodes = _nodes(function)
    minds_dtype = reads is DtypeReads.ALL or (
        reads is DtypeReads.UNGUARDED
        and not any(_is_attribute(node, _EXPECTS_INTEGERS) for node in nodes)
    )
    for user in nodes:
        if not _only_inspects(user) or (minds_dtype and _is_attribute(user, ("dtype",))):
            for node in ast.iter_child_nodes(user):
                if isinstance(node, ast.Attribute) and node.attr == "weight":
                    yield node.value


def _only_inspects(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "isinstance"
    return _is_attribute(node, _HARMLESS)


def _is_attribute(node: ast.AST, names: tuple[str, ...]) -> bool:
    return isinstance(node, ast.Attribute) and node.attr in names


def _is_self(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def _globs_for(node: ast.AST) -> list[str]:
    """`self.a[i].b` is `a.*.b`. A local variable may be any submodule, so `x.b` is `*.b`."""
    parts: list[str] = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        parts.insert(0, node.attr if isinstance(node, ast.Attribute) else "*")
        node = node.value
    if _is_self(node):
        return [".".join(parts)] if parts else []
    # `x[i]` may as well be a tensor as a layer, and would match every layer.
    return [".".join(["*", *parts])] if set(parts) - {"*"} else []
