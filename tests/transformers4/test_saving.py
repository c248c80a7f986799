"""`save_pretrained` and `ps.ipu.from_pretrained`."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers4.models import KINDS, assert_agree, batch, tiny, transformers

import popsparse_py as ps
from popsparse_py import patterns as P

LOCAL = P.band(2, 1) | P.global_tokens(1)
SAVED = Path(__file__).with_name("saved")  # by transformers 5, with `ps.hf.register`
ACTIVATIONS = {"Bert": "hidden_act", "Roberta": "hidden_act", "GPT2": "activation_function"}
HEADS = {"Bert": "ForMaskedLM", "Roberta": "ForMaskedLM", "GPT2": "LMHeadModel"}


def sparse(kind, head="Model", pattern=LOCAL):
    model = ps.ipu.set_attention(tiny(kind, head), pattern)
    ps.sparsify(model, (8, 4), 0.5)
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("safe", [False, True], ids=["bin", "safetensors"])
def test_a_folder_opens_whole(kind, safe, tmp_path):
    model = sparse(kind, HEADS[kind], lambda index: [LOCAL, P.band(index, 3)])
    model.save_pretrained(tmp_path, safe_serialization=safe)
    loaded = ps.ipu.from_pretrained(type(model), tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert_agree(loaded, model, batch(), 0)
    body = ps.ipu.from_pretrained(transformers.AutoModel, tmp_path)
    assert_agree(body, model.base_model, batch(), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_body_gets_a_new_head_and_another_pattern(kind, tmp_path):
    model = sparse(kind)
    model.save_pretrained(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    loaded = ps.ipu.from_pretrained(auto, tmp_path, pattern=P.band(1, 1), num_labels=3)
    assert loaded(**batch()).logits.shape == (2, 3)
    assert_agree(loaded.base_model, ps.ipu.set_attention(model, P.band(1, 1)), batch(), 0)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_folder_from_transformers_5(name, tmp_path):
    saved = load_file(SAVED / f"{name}-outputs.safetensors")
    model = ps.ipu.from_pretrained(transformers.AutoModel, SAVED / name)
    expected, real = saved.pop("output"), saved["attention_mask"].bool()
    torch.testing.assert_close(model(**saved)[0][real], expected[real], atol=1e-4, rtol=1e-4)

    shutil.copytree(SAVED / name, tmp_path / name)
    config = json.loads((SAVED / name / "config.json").read_text())
    record = config.pop("popsparse_py")
    config["attn_implementation"]["popsparse_py"] = record  # as earlier releases have it
    (tmp_path / name / "config.json").write_text(json.dumps(config))
    earlier = ps.ipu.from_pretrained(transformers.AutoModel, tmp_path / name)
    assert_agree(earlier, model, saved, 0)
    record["dense_tail"] = 4
    (tmp_path / name / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="pass a pattern"):
        ps.ipu.from_pretrained(transformers.AutoModel, tmp_path / name)


@pytest.mark.parametrize("kind", KINDS)
def test_other_loaders_never_drop_a_pattern(kind, tmp_path):
    dense = tiny(kind, HEADS[kind], **{ACTIVATIONS[kind]: "relu"})
    model = type(dense)(dense.config).eval()
    ps.ipu.set_attention(model.base_model, LOCAL)
    copy.deepcopy(model).save_pretrained(tmp_path)
    with pytest.raises(KeyError, match=r"ipu\.from_pretrained"):
        type(model).from_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    for options in ({}, {"config": config}, {"config": model.config}):
        assert_agree(ps.ipu.from_pretrained(type(model), tmp_path, **options), model, batch(), 0)

    for each in (dense, ps.ipu.set_attention(model, P.full())):
        each.save_pretrained(tmp_path)
        assert_agree(type(model).from_pretrained(tmp_path), each, batch())


def test_a_saved_function_must_be_given_again(tmp_path):
    pattern = P.from_function(lambda i, j: (i + j) % 2 == 0)
    model = sparse("Bert", pattern=pattern)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="held a function"):
        ps.ipu.from_pretrained(type(model), tmp_path)
    assert_agree(ps.ipu.from_pretrained(type(model), tmp_path, pattern=pattern), model, batch(), 0)


def test_a_state_dict_never_changes_the_pattern():
    original = tiny("Bert")
    model = ps.ipu.set_attention(copy.deepcopy(original), LOCAL)
    model.load_state_dict(original.state_dict())
    with pytest.raises(RuntimeError, match="set_attention with the saved pattern"):
        model.load_state_dict(ps.ipu.set_attention(original, P.band(1, 1)).state_dict())


@pytest.mark.parametrize("text", [b"", b"\xff", b"{}", b'[["no such pattern"]]', b"[]", b"3"])
def test_a_damaged_pattern_is_named(text, tmp_path):
    model = sparse("Bert")
    key = "encoder.layer.0.attention.self.popsparse_pattern"
    state = {**model.state_dict(), key: torch.tensor(list(text), dtype=torch.uint8)}
    model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=f"cannot load {key}"):
        ps.ipu.from_pretrained(type(model), tmp_path)


@pytest.mark.parametrize("options", [{}, {"embeddings": True, "include": "*word_embeddings"}])
def test_a_missing_folder_and_int8_are_refused(tmp_path, options):
    with pytest.raises(FileNotFoundError, match="safetensors"):
        ps.ipu.from_pretrained(transformers.AutoModel, tmp_path)
    model = sparse("Bert")
    ps.quantize(model, **options)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="int8"):
        ps.ipu.from_pretrained(type(model), tmp_path)
