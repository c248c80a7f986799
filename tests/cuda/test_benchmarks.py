"""The GPU benchmark's contests, shrunk. Holding one fails if the contenders' results differ."""

from functools import partial

import pytest
import torch

from popsparse_py._cli import timing
from popsparse_py._cli.suites import cuda as suite


@pytest.fixture
def hold(triton_target, monkeypatch):
    monkeypatch.setattr(suite, "DEVICE", triton_target.device)
    monkeypatch.setattr(suite, "_WINDOW", 8)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it takes minutes

    def run(contest):
        with triton_target.active():
            return set(timing.hold(contest, 1, triton_target.device).peer_seconds)

    return run


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("backward", [False, True])
def test_attention(hold, monkeypatch, backward):
    if backward and suite.DEVICE == "cpu":  # where FlexAttention has no backward pass
        kept = torch.ones(32, 32, dtype=torch.bool).tril().triu(-7)
        monkeypatch.setattr(suite, "_flex", lambda _: [partial(suite.sdpa, attn_mask=kept)])
    assert hold(suite._attention(16, backward, (1, 1, 32))) == {"FlexAttention", "causal SDPA"}


def test_product(hold, monkeypatch):
    if suite.DEVICE == "cpu":  # where torch's BSR has no bfloat16
        monkeypatch.setattr(suite, "_randn", torch.randn)
    assert hold(suite._product(128, 16)) == {"dense", "torch BSR"}
