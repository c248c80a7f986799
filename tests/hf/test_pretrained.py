"""On distilgpt2, which these tests download."""

import copy
import pathlib
import re
import runpy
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


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples/hf_long_context.py"))


@torch.no_grad()
def test_the_example_answers_from_a_cropped_cache_as_from_the_whole_prompt(model, example):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ps.hf.register("pretrained_tail", P.sliding_window(8), dense_tail=70)
    model = copy.deepcopy(model)
    model.set_attn_implementation("pretrained_tail")
    prompts = example["plant_codes"](tokenizer, list(range(1000, 1200)), seed=0)
    assert {len(ids) for ids in prompts.values()} == {193}
    answers = {}
    for ids in list(prompts.values())[:3]:
        answers[tokenizer.decode(example["generate"](model, ids, 7)[0])] = ids
    assert example["find_codes"](model, tokenizer, answers, 70)[0] == set(answers)


def test_the_example_prints_its_table(model, example, monkeypatch, capsys, tmp_path):
    """It exits with an error unless `full()` equals sdpa, and both caches give the same tokens."""
    text = tmp_path / "notes.txt"
    numbers = " ".join(str(n * 37 % 211) for n in range(200))
    text.write_text(f"{numbers} {numbers}", "utf-8-sig")  # it repeats just beyond the window
    options = [f"--model={MODEL}", f"--text={text}", "--tokens=260", "--keys=192", "--rounds=0"]
    options += ["--dense-tail=8", f"--threads={torch.get_num_threads()}"]
    monkeypatch.setattr(sys, "argv", ["example", *options])
    example["main"]()
    printed = capsys.readouterr().out
    cells = re.search(r"260 tokens of notes.txt +(\S+) +(\S+) \S+ +(\S+) \S+ +(\S+)", printed)
    dense, full, window, chosen = map(float, cells.groups())
    assert full == pytest.approx(dense, abs=0.02)
    assert window > 1.1 * dense and chosen != dense
    assert "75.3% of the ordinary" in printed  # 191 and 4 of 259 keys


def test_the_example_of_optimize_prints_its_rows(model, monkeypatch, capsys):
    options = ["--tokens=128", "--rounds=1", f"--threads={torch.get_num_threads()}"]
    options += ["--parts", "speed", "quality", "encoder"]
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["example", f"--model={MODEL}", *options])
    runpy.run_path(str(ROOT / "examples/hf_optimize.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("first token in") == printed.count("Perplexity") == 3
    assert 0 < float(re.search(r"int8 alone +(\S+)", printed)[1]) < 0.02
    errors = re.findall(r"optimize +\S+ s, error (\S+)%", printed)
    assert len(errors) == 2 and all(0 < float(error) < 25 for error in errors)
