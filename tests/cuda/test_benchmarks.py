"""The GPU benchmarks at small sizes. Running one fails if the results differ."""

from functools import partial

import pytest
import torch

import popsparse_py as ps
from popsparse_py._bench import cuda as suite
from popsparse_py._bench import runner


@pytest.fixture
def hold(triton_target, monkeypatch):
    monkeypatch.setattr(suite, "DEVICE", triton_target.device)
    monkeypatch.setattr(suite, "_WINDOW", 8)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it takes minutes

    def run(benchmark):
        with triton_target.active():
            return set(runner.run(benchmark, 1, triton_target.device)["peers"])

    return run


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["window", "causal", "packed documents"])
def test_attention(hold, monkeypatch, name, backward):
    def masked(keeps, length, *_):
        places = torch.arange(length)
        return [partial(suite.sdpa, attn_mask=keeps(places[:, None], places))]

    if backward and suite.DEVICE == "cpu":  # where FlexAttention has no backward pass
        monkeypatch.setattr(suite, "flex", masked)
    assert hold(suite._attention(name, 16, backward, (1, 1, 32))) == {
        "FlexAttention",
        "causal SDPA",
    }


@pytest.mark.parametrize(
    ("rule", "heads", "length"),
    [(ps.TopK(32, (16, 16), 1, 0), (1, 1), 48), (ps.TopK(4, (1, 2), 1, 0, shared=True), (2, 1), 6)],
)
def test_top_k(hold, rule, heads, length):
    assert hold(suite._top_k(rule, heads, length, 16)) == {"causal SDPA"}


def test_decoding(hold):
    assert hold(suite._decoding(40, (4, 2), 16)) == {"SDPA"}


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
def test_product(hold, monkeypatch):
    if suite.DEVICE == "cpu":  # where torch's BSR has no bfloat16
        monkeypatch.setattr(suite, "_randn", torch.randn)
    assert hold(suite._product(128, 16)) == {"dense", "torch BSR"}
