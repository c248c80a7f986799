"""Pickles of every release still open, and new ones name public functions by their public path.

`names.txt` lists each name of ours found in the releases' pickles of all public objects. The `.pt`
files were written by the first and the second release.
"""

import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import popsparse_py as ps

HERE = Path(__file__).parent
NAMES = [tuple(line.split()) for line in (HERE / "names.txt").read_text().splitlines()]
PACKAGES = ["distributed", "hf", "interop", "io", "ipu", "nn", "pruning"]


def pickle_of(module, name):
    return f"c{module}\n{name}\n.".encode()


def public_objects(module):
    found = (getattr(module, name) for name in module.__all__)
    return [x for x in found if inspect.isfunction(x) or inspect.isclass(x)]


@pytest.mark.parametrize("module, name", NAMES)
def test_each_stored_name_opens(module, name):
    if module.endswith(("_adapters", "_cache")) or name == "EvictingCache":
        pytest.importorskip("peft")
    found = pickle.loads(pickle_of(module, name))
    assert callable(found)
    assert name.startswith("_") or name == "Summarised" or found.__name__ == name


def test_old_modules_open_before_the_package_is_imported():
    attention = pickle_of("popsparse_py._ops.attention", "attention")
    prune = pickle_of("popsparse_py.pruning._live", "prune")
    code = (
        f"import pickle; found = pickle.loads({prune}), pickle.loads({attention})\n"
        "import popsparse_py as ps; assert found == (ps.pruning.prune, ps.attention)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=Path(ps.__file__).parents[1], check=True)


def test_no_stand_in_hides_a_module():
    root = Path(ps.__file__).parents[1]
    for module, _ in NAMES:
        path = root.joinpath(*module.split("."))
        if module in sys.modules and (
            path.with_suffix(".py").exists() or (path / "__init__.py").exists()
        ):
            assert hasattr(sys.modules[module], "__file__"), module


@pytest.mark.parametrize("package", ["", "csr", "patterns", *PACKAGES])
def test_new_pickles_name_no_private_module(package):
    if package == "hf":
        pytest.importorskip("transformers")
    for each in public_objects(importlib.import_module(f"popsparse_py.{package}".rstrip("."))):
        assert b"._" not in pickle.dumps(each, 0), each
        assert pickle.loads(pickle.dumps(each)) is each


@pytest.mark.parametrize(
    "release, schedule",
    [(1, "magnitude"), (1, "rigl"), (2, "magnitude"), (2, "rigl"), (2, "gradient")],
)
def test_a_pickled_training_run_resumes(release, schedule):
    saved = torch.load(HERE / f"release-{release}.pt", weights_only=False)
    model, optimizer, pruner, expected = saved["runs"][schedule]
    for _ in range(5):
        optimizer.zero_grad()
        model(saved["x"]).square().mean().backward()
        optimizer.step()
        pruner.step()
    torch.testing.assert_close(model(saved["x"]), expected)


def test_pickled_pooled_keys_serve_a_longer_cache():
    selector, q, k, pooled, expected = torch.load(HERE / "release-2.pt", weights_only=False)["topk"]
    assert pooled.length == 18
    pooled = selector.summarise(k, previous=pooled)
    found = selector.choose(q, k, ps.patterns.causal(), q_offset=26, summaries=pooled)
    assert torch.equal(found.indices, expected.indices)
