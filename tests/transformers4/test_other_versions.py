import sys
import types

import pytest
import torch

import popsparse_py as ps


@pytest.mark.parametrize(
    "found, words",
    [(None, "needs transformers 4.29"), (types.SimpleNamespace(__version__="5.4.0"), "use ps.hf")],
)
def test_the_right_version_is_named(found, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", found)
    with pytest.raises(ImportError, match=words):
        ps.ipu.set_attention(torch.nn.Linear(2, 2), ps.patterns.full())
    with pytest.raises(ImportError, match=words):
        ps.ipu.from_pretrained(object, "folder")
