"""On distilgpt2, which these tests download."""

import os
import pathlib
import subprocess
import sys

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P

transformers = pytest.importorskip("transformers")

MODEL = "distilbert/distilgpt2"
ROOT = pathlib.Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model():
    ps.hf.register("pretrained", P.sliding_window(256) | P.global_tokens(4))
    try:
        transformers.AutoTokenizer.from_pretrained(MODEL)
        load = transformers.AutoModelForCausalLM.from_pretrained
        return load(MODEL, attn_implementation="pretrained")
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")


@torch.no_grad()
def test_a_long_padded_sample_equals_its_own_run(model):
    ids = torch.randint(50000, (1, 310))
    kept = torch.arange(310)[None] >= 10
    positions = (kept.cumsum(1) - 1).clamp(min=0)
    padded = model(ids, attention_mask=kept, position_ids=positions, logits_to_keep=20)
    torch.testing.assert_close(padded.logits, model(ids[:, 10:], logits_to_keep=20).logits)


def test_the_example_finds_the_results_equal(model):
    """It exits with an error unless `full()` equals eager, and a window the dense run under it."""
    command = [sys.executable, "examples/hf_long_context.py", "--tokens=300", "--rounds=1"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    printed = subprocess.check_output(
        [*command, "--threads=1"], cwd=ROOT, env=environment, text=True
    )
    for part in ("greedy tokens", "under the same mask", "perplexity", "one more token"):
        assert part in printed
