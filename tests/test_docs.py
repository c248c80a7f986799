"""Every ```python block of the README and the manual runs, each page's in order."""

import re
from pathlib import Path

import pytest

from popsparse_py._compat import versions

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "".join(examples(page))
    if "transformers" in code:
        pytest.importorskip("transformers")
    if "torch.export" in code and not versions.HAS_EXPORT:
        pytest.skip("needs torch 2.7 or later")
    if "create_block_mask" in code and not versions.HAS_FLEX:
        pytest.skip("needs torch 2.6 or later")
    if ".onnx" in code:
        pytest.importorskip("onnxscript")
        if not versions.HAS_ONNX_OPS:
            pytest.skip("needs torch 2.9 or later")
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose):
        assert (page.parent / link).exists(), link
