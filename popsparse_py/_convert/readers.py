"""Finds the layers whose `.weight` some parent uses as a matrix, without calling the layer.

torch has a few such parents, and transformers dozens that change with each release, so they are
found from the source of `forward` and not from a list.
"""

from __future__ import annotations

import ast
import functools
import inspect
from fnmatch import fnmatchcase
from typing import Iterator

from torch import nn

_HARMLESS = ("dtype", "device", "is_cuda", "requires_grad")  # blocks have these as a matrix has


def weight_readers(model: nn.Module) -> dict[nn.Module, str]:
    """Each such layer, and the class of its reader."""
    return {
        layer: type(parent).__name__
        for parent in model.modules()
        for glob in _layers_read_by(type(parent))  # type: ignore[arg-type]
        for name, layer in parent.named_modules(remove_duplicate=False)
        if fnmatchcase(name, glob)
    }


@functools.lru_cache(maxsize=1024)
def _layers_read_by(kind: type) -> frozenset[str]:
    """Globs over the names of submodules, from `forward` and the methods that it reaches."""
    globs: set[str] = set()
    pending, seen = ["forward"], {"forward"}
    while pending:
        for method in _definitions(kind, pending.pop()):
            globs.update(_layers_read_in(method))
            names = {node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute)}
            pending += names - seen
            seen |= names
    return frozenset(globs)


def _definitions(kind: type, name: str) -> Iterator[ast.AST]:
    """Those of the base classes too, which `super()` may reach."""
    for base in kind.__mro__:
        member = vars(base).get(name) if base is not nn.Module else None
        function = member.fget if isinstance(member, property) else member
        if inspect.isfunction(function):
            try:
                source = inspect.getsource(function)
                yield ast.parse("if True:\n" + source if source[0].isspace() else source)
            except (OSError, SyntaxError):  # typed at a prompt, or generated
                continue


def _layers_read_in(method: ast.AST) -> Iterator[str]:
    for user in ast.walk(method):
        if not _only_inspects(user):
            for node in ast.iter_child_nodes(user):
                if isinstance(node, ast.Attribute) and node.attr == "weight":
                    yield from _globs_for(node.value)


def _only_inspects(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "isinstance"
    return isinstance(node, ast.Attribute) and node.attr in _HARMLESS


def _globs_for(node: ast.AST) -> list[str]:
    """`self.a[i].b` is `a.*.b`. A local variable may be any submodule, so `x.b` is `*.b`."""
    parts: list[str] = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        parts.insert(0, node.attr if isinstance(node, ast.Attribute) else "*")
        node = node.value
    if not parts:
        return []
    is_self = isinstance(node, ast.Name) and node.id == "self"
    return [".".join(parts if is_self else ["*", *parts])]
