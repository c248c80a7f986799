"""Finds the layers whose `.weight` a parent uses as a matrix, without calling the layer.

This reads source code, to keep the promise in the reference of `sparsify` and `quantize` that a
layer is skipped if "a parent reads its `.weight`". torch has a few such parents, and transformers
has dozens that change with each release, so a list would not do.
"""

from __future__ import annotations

import ast
import functools
import inspect
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterable, Iterator, Literal

from torch import nn

_Function = Callable[..., Any]
_DtypeReads = Literal["none", "unguarded", "all"]

_METADATA = ("dtype", "device", "is_cuda", "requires_grad")  # the same for blocks as for a matrix
_INTEGER_TESTS = ("int8", "is_floating_point")  # a function with these handles an int8 weight


def weight_readers(model: nn.Module, reads: _DtypeReads = "none") -> dict[nn.Module, str]:
    """Maps each layer whose weight a parent reads to the name of that parent's class.

    Args:
        reads: Which reads of `weight.dtype`, to cast an input, count as well. An "unguarded" one
            is in a function with no test for integers.
    """
    globs = _layers_read_by({type(module) for module in model.modules()}, reads)
    return {
        layer: type(parent).__name__
        for parent in model.modules()
        for glob in globs[type(parent)]
        for name, layer in parent.named_modules(remove_duplicate=False)
        if fnmatchcase(name, glob)
    }


def _layers_read_by(kinds: set[type], reads: _DtypeReads) -> dict[type, set[str]]:
    """For each class, globs for the submodules read by any method that a `forward` may reach."""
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
    """Each definition of a method, including those that `super()` may reach."""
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


def _layers_read_in(method: _Function, kind: type, reads: _DtypeReads) -> Iterator[ast.AST]:
    """The expressions whose weight is read, by `method` or by a helper that they are passed to."""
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


def _weight_owners(function: _Function, reads: _DtypeReads) -> Iterator[ast.AST]:
    """Each `x` for which `function` uses `x.weight`."""
    nodes = _nodes(function)
    is_guarded = any(_is_attribute(node, _INTEGER_TESTS) for node in nodes)
    dtype_counts = reads == "all" or (reads == "unguarded" and not is_guarded)
    for user in nodes:
        if not _reads_only_metadata(user) or (dtype_counts and _is_attribute(user, ("dtype",))):
            for node in ast.iter_child_nodes(user):
                if isinstance(node, ast.Attribute) and node.attr == "weight":
                    yield node.value


def _reads_only_metadata(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "isinstance"
    return _is_attribute(node, _METADATA)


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
