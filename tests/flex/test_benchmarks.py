"""The rows of `popsparse bench` for `interop`, at small sizes. The runner compares the results."""

import pytest

from popsparse_py._bench import interop, runner
from popsparse_py._compat import versions


def test_paged_decoding_agrees_with_both_peers():
    row = runner.run(interop.paged(16, sequences=2, keys=64), 1)
    assert len(row["peers"]) == 2 and row["difference"] < 1e-5


@pytest.mark.skipif(not versions.HAS_FLEX, reason="needs torch 2.6 or later")
@pytest.mark.parametrize("name", ["decay", "2-D bias", "GELU"])
def test_training_agrees_with_the_reference(name, monkeypatch):
    monkeypatch.setattr(interop, "_LENGTH", 300)
    assert runner.run(interop.FLEX[f"{name}, with backward"](), 1)["difference"] < 1e-4
