"""Each public docstring is complete, and its examples run with `torch`, `ps` and `P` imported."""

import doctest
import enum
import importlib.util
import inspect
from pathlib import Path

import pytest
import torch

import popsparse_py as ps
from popsparse_py.pruning._ranks import end_group

OPTIONAL = ("transformers", "peft", "scipy", "matplotlib", "onnxscript", "onnxruntime")


def public(module=ps, prefix="ps"):
    for name in module.__all__:
        try:
            value = getattr(module, name)
        except ImportError:  # it needs an extra that Python 3.8 cannot install
            continue
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}.{name}")
        else:
            yield f"{prefix}.{name}", value


PUBLIC = dict(public())


def docstrings(value):
    members = [x for x in vars(value) if not x.startswith("_")] if inspect.isclass(value) else []
    found = [value, *(getattr(value, name) for name in members)]
    return [inspect.getdoc(x) or "" for x in found if callable(x) or isinstance(x, property)]


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_is_complete(name):
    value = PUBLIC[name]
    if value.__name__ == "_cache_without_transformers":
        pytest.skip("needs transformers")
    sections = {"Examples:"}
    if inspect.isclass(value) and issubclass(value, (tuple, enum.Enum)):
        sections.add("Attributes:")
    else:
        signature = inspect.signature(value)
        if signature.parameters:
            sections.add("Args:")
        if not inspect.isclass(value) and signature.return_annotation not in (None, "None"):
            sections.add("Returns:")
    assert sections <= {line.strip() for line in (value.__doc__ or "").splitlines()}


def test_the_reference_lists_every_public_module():
    lines = (Path(__file__).parents[1] / "docs" / "reference.md").read_text().splitlines()
    modules = {"popsparse_py" + name.rpartition(".")[0][len("ps") :] for name in PUBLIC}
    assert {line[len("::: ") :] for line in lines if line.startswith("::: ")} == modules


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_run(name, tmp_path, monkeypatch, request):
    request.addfinalizer(end_group)
    monkeypatch.chdir(tmp_path)
    for text in docstrings(PUBLIC[name]):
        test = doctest.DocTestParser().get_doctest(
            text, {"torch": torch, "ps": ps, "P": ps.patterns}, name, None, 0
        )
        code = "".join(example.source for example in test.examples)
        for package in OPTIONAL:
            if package in code and importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
        if "import poptorch" in code:
            pytest.skip("needs the Poplar SDK")
        if "torch.export" in code and not hasattr(torch, "export"):
            pytest.skip("needs torch.export")
        if "flex" in code and not hasattr(torch.nn, "attention"):
            pytest.skip("needs FlexAttention")
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
