"""The example in each public docstring runs, with `torch`, `ps` and `P` imported."""

import doctest
import importlib.util
import inspect

import pytest
import torch

import popsparse_py as ps

OPTIONAL = ("transformers", "peft", "scipy", "matplotlib", "onnxscript")


def public(module=ps, prefix="ps"):
    for name in module.__all__:
        try:
            value = getattr(module, name)
        except ImportError:  # it needs an extra that Python 3.8 cannot install
            continue
        if inspect.ismodule(value):
            yield from public(value, f"{prefix}.{name}")
        elif inspect.isclass(value) or inspect.isfunction(value):
            yield f"{prefix}.{name}", value


PUBLIC = dict(public())


def docstrings(value):
    members = [x for x in vars(value) if not x.startswith("_")] if inspect.isclass(value) else []
    found = [value, *(getattr(value, name) for name in members)]
    return [inspect.getdoc(x) or "" for x in found if callable(x) or isinstance(x, property)]


@pytest.mark.parametrize("name", PUBLIC)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in docstrings(PUBLIC[name]):
        test = doctest.DocTestParser().get_doctest(
            text, {"torch": torch, "ps": ps, "P": ps.patterns}, name, None, 0
        )
        code = "".join(example.source for example in test.examples)
        for package in OPTIONAL:
            if package in code and importlib.util.find_spec(package) is None:
                pytest.skip(f"needs {package}")
        if "torch.export" in code and not hasattr(torch, "export"):
            pytest.skip("needs torch.export")
        if "flex" in code and not hasattr(torch.nn, "attention"):
            pytest.skip("needs FlexAttention")
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0
