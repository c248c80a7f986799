"""The rules of docs/development.md, read from the source."""

import ast
import importlib
from pathlib import Path

import pytest

import popsparse_py as ps

ROOT = Path(ps.__file__).parent
# Lowest first. The root's public modules lie between these, and the test for cycles covers them.
LAYERS = [
    ("_utils", "_compat"),
    ("_layout",),
    ("_backends",),
    ("_ops",),
    ("nn", "interop", "io", "distributed"),
    ("_convert",),
    ("pruning", "hf", "ipu", "onnx"),
    ("_bench",),
    ("_cli",),
]


def name_of(path):
    parts = path.relative_to(ROOT.parent).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


PATHS = {name_of(path): path for path in ROOT.rglob("*.py")}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in PATHS.items()}


def part_of(module):
    return [*module.split("."), ""][1]


def running_nodes(node):
    """All but those under `if TYPE_CHECKING`. Imports inside functions count."""
    yield node
    is_typing = isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"
    for child in node.orelse if is_typing else ast.iter_child_nodes(node):
        yield from running_nodes(child)


def imports(module):
    """Each imported name in full, such as `popsparse_py.layout.Layout` or `numpy`."""
    package = module if PATHS[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in running_nodes(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = set(imports(module)) - {"popsparse_py._native"}
    return {x if x in PATHS else x.rpartition(".")[0] for x in names} & set(PATHS)


def test_there_is_no_import_cycle():
    left = {module: own_imports(module) for module in PATHS}
    assert "popsparse_py.layout" in left["popsparse_py.tensor"]
    while True:
        leaves = [module for module, needed in left.items() if not needed & left.keys()]
        if not leaves:
            break
        for module in leaves:
            del left[module]
    assert not left


@pytest.mark.parametrize("position", range(len(LAYERS)), ids=["+".join(x) for x in LAYERS])
def test_imports_run_one_way(position):
    above = {part for layer in LAYERS[position + 1 :] for part in layer}
    modules = [module for module in PATHS if part_of(module) in LAYERS[position]]
    assert modules
    assert not [(x, y) for x in modules for y in own_imports(x) if part_of(y) in above]


def test_layouts_need_no_torch():
    used = {x for module in PATHS if part_of(module) == "_layout" for x in imports(module)}
    assert "numpy" in used and not [x for x in used if x.partition(".")[0] == "torch"]


INTROSPECTING = {
    "popsparse_py._backends.ipu.executors",
    "popsparse_py._convert.weight_readers",
    "popsparse_py.hf._introspection",
    "popsparse_py.nn._tool_support",
}


def introspects(module):
    """Whether the module reads stack frames, source or bytecode."""
    readers = {"ast", "dis", "linecache", "traceback"}
    names = {"_getframe", "currentframe", "getsource", "getsourcelines", "tb_frame"}
    names |= {"f_back", "f_code", "f_globals", "f_locals", "co_code", "co_consts", "co_names"}
    used = {part for name in imports(module) for part in name.split(".")}
    attributes = {x.attr for x in ast.walk(TREES[module]) if isinstance(x, ast.Attribute)}
    calls_stack = "inspect.stack" in PATHS[module].read_text("utf-8")
    return bool(used & readers or (used | attributes) & names or calls_stack)


def test_frames_source_and_bytecode_are_read_in_four_modules_only():
    assert set(filter(introspects, PATHS)) == INTROSPECTING
