"""The rules of docs/architecture.md, read from the source."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch

import popsparse_py as ps
from popsparse_py import _native
from popsparse_py import patterns as P

ROOT = Path(ps.__file__).parent
OUTER = {"nn", "pruning", "hf", "interop", "io", "ipu", "distributed", "_convert", "_cli", "_demo"}


def name_of(path):
    parts = path.relative_to(ROOT.parent).with_suffix("").parts
    return ".".join(parts[:-1] if parts[-1] == "__init__" else parts)


PATHS = {name_of(path): path for path in ROOT.rglob("*.py")}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in PATHS.items()}


def part_of(module):
    return [*module.split("."), ""][1]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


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


def test_the_root_holds_public_modules_and_the_names_in_old_pickles():
    private = {path.stem for path in ROOT.glob("*.py") if is_private(path.stem)}
    assert private == {"_attention", "_band_part"}


@pytest.mark.parametrize(
    "part, allowed",
    [
        ("_common", set()),
        ("_torch", set()),
        ("_index", {"_common"}),
        ("_backends", {"_index", "_torch", "_common"}),
    ],
)
def test_the_inner_parts_know_nothing_of_those_around_them(part, allowed):
    used = {part_of(x) for module in PATHS if part_of(module) == part for x in own_imports(module)}
    assert used - {part} <= allowed


def test_the_index_needs_no_torch():
    used = {x for module in PATHS if part_of(module) == "_index" for x in imports(module)}
    assert "numpy" in used and not [x for x in used if x.partition(".")[0] == "torch"]


def test_the_outer_parts_use_the_public_api_and_one_door():
    def is_allowed(name, module):
        _, part, *rest = [*name.split("."), ""]
        if part == part_of(module) or part == "_internal":
            return True
        return (part in OUTER or not is_private(part)) and not any(map(is_private, rest))

    found = [
        (module, name)
        for module in PATHS
        for name in imports(module)
        if part_of(module) in OUTER and name.startswith("popsparse_py")
    ]
    assert found and not [x for x in found if not is_allowed(x[1], x[0])]


def foreign_private_attributes(module):
    """Those that the module reads or sets, but that no class of its own has."""
    attributes = [node for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute)]
    own = {x.attr for x in attributes if getattr(x.value, "id", "") in ("self", "cls")}
    own |= {x.name for x in ast.walk(TREES[module]) if isinstance(x, ast.FunctionDef)}
    classes = [node for node in ast.walk(TREES[module]) if isinstance(node, ast.ClassDef)]
    own |= {x.target.id for kind in classes for x in kind.body if isinstance(x, ast.AnnAssign)}
    of_named_tuples = {"_replace", "_asdict", "_fields"}
    return {x.attr for x in attributes if is_private(x.attr)} - own - of_named_tuples


def test_the_outer_parts_touch_no_private_attribute_of_another_module():
    found = {x: foreign_private_attributes(x) for x in PATHS if part_of(x) in OUTER}
    assert not {module: names for module, names in found.items() if names}


def test_private_torch_names_and_versions_are_in_one_package():
    of_layouts = {"_index", "_handle", "_token", "_check", "_in_graph", "_of_handle", "_of_token"}
    of_layouts |= {"_buffer", "_is_int8", "_checked_index"}  # with those of a layer's state
    of_tensors, of_poptorch = {"_values", "_layout", "_transposed"}, {"_training"}
    not_of_torch = (
        of_layouts | of_tensors | of_poptorch | {"_spec", "_functions", "_rule", "_getframe"}
    )
    for module in PATHS:
        if part_of(module) == "_torch":
            continue
        torch_imports = [x for x in imports(module) if x.partition(".")[0] == "torch"]
        assert not [x for x in torch_imports if any(map(is_private, x.split(".")))], module
        assert foreign_private_attributes(module) <= not_of_torch, module
        assert "TORCH_VERSION" not in PATHS[module].read_text("utf-8"), module


@pytest.mark.parametrize(
    "module, name",
    [
        ("_attention", "attention"),
        ("_band_part", "band_part"),
        ("_convert.report", "Report"),
        ("nn.linear", "BlockSparseLinear"),
        ("nn.attention", "BlockSparseAttention"),
        ("pruning.schedules", "GradualPruner"),
        ("pruning.schedules", "RigL"),
    ],
)
def test_the_names_in_the_first_release_s_pickles_can_be_imported(module, name):
    assert callable(getattr(importlib.import_module(f"popsparse_py.{module}"), name))


LAYOUT = ps.Layout.from_pattern(P.causal(), (8, 8), 4)
CALLS = {
    "attention": lambda x: ps.attention(x, x, x, P.causal()),
    "product": lambda x: ps.BlockSparseTensor(torch.ones(3, 4, 4), LAYOUT) @ x,
    "product from the right": lambda x: x @ ps.BlockSparseTensor(torch.ones(3, 4, 4), LAYOUT),
    "sampled": lambda x: ps.masked_matmul(x, x, LAYOUT),
    "softmax": lambda x: ps.BlockSparseTensor.from_dense(x, LAYOUT).softmax(),
    "layer": ps.nn.BlockSparseLinear(8, 8, LAYOUT),
    "a batch from the right": lambda x: x @ ps.BlockSparseTensor.from_dense(x, LAYOUT),
    "torch.matmul": lambda x: torch.matmul(ps.BlockSparseTensor.from_dense(x, LAYOUT), x),
    "torch.mm": lambda x: torch.mm(x[0, 0], ps.BlockSparseTensor.from_dense(x[0, 0], LAYOUT)),
    "torch.bmm": lambda x: torch.bmm(ps.BlockSparseTensor.from_dense(x[0], LAYOUT), x[0]),
    "linear": lambda x: torch.nn.functional.linear(
        x, ps.BlockSparseTensor.from_dense(x[0, 0], LAYOUT), x[0, 0, 0]
    ),
    "torch.softmax": lambda x: torch.softmax(ps.BlockSparseTensor.from_dense(x, LAYOUT), -1),
    "of columns": lambda x: torch.softmax(ps.BlockSparseTensor.from_dense(x, LAYOUT), -2),
}


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_eager_call_passes_at_most_six_frames(call, learns, monkeypatch):
    depths = []

    def counted(kernel):
        def run(*arguments):
            frame, depth = sys._getframe(), 0
            while frame is not None:
                frame, depth = frame.f_back, depth + frame.f_code.co_filename.startswith(str(ROOT))
            depths.append(depth)
            return kernel(*arguments)

        return run

    for name in ("attention", "matmul", "sampled", "softmax"):
        monkeypatch.setattr(_native.Kernels, name, counted(getattr(_native.Kernels, name)))
    call(torch.ones(1, 1, 8, 8, requires_grad=learns))
    assert len(depths) == 1 and 0 < depths[0] <= 6
