"""A saved model keeps its attention, or says that it cannot."""

import copy
import json
import pickle

import pytest
import torch

import popsparse_py as ps
from popsparse_py import patterns as P
from popsparse_py.hf import _saving
from popsparse_py.hf._attention import registry

from support.tiny_transformers import SINKS, assert_close, build, configure, transformers

AUTO = transformers.AutoModelForCausalLM
IDS = torch.arange(1, 41)[None]
SETTINGS = {
    "pattern": [SINKS, ~P.strided(3), P.global_tokens([0, 7]) | P.fixed(4), P.full()],
    "select": ps.TopK(16, (1, 4), 2, 1, "bound"),
    "dense_tail": 2,
}


@pytest.fixture(autouse=True)
def enabled():
    ps.hf.enable()


def forget_all():
    """As in a new process."""
    for name in [name for name in registry.REGISTERED if name.startswith("tested")]:
        del registry.REGISTERED[name]
        del transformers.AttentionInterface._global_mapping[name]


def test_the_settings_come_back_whatever_the_name_means_by_then(tmp_path):
    ours, _ = build("llama", **SETTINGS)
    expected = ours(IDS).logits
    ours.save_pretrained(tmp_path / "first")
    assert_close(AUTO.from_pretrained(tmp_path / "first")(IDS).logits, expected)
    forget_all()
    other, eager = build("llama", P.full())
    loaded = AUTO.from_pretrained(tmp_path / "first", attn_implementation=None)
    assert_close(loaded(IDS).logits, expected)
    assert_close(other(IDS).logits, eager(IDS).logits)
    ps.sparsify(loaded, 8, 1.0)
    loaded.save_pretrained(tmp_path / "second")
    forget_all()
    assert_close(ps.hf.from_pretrained(AUTO, tmp_path / "second")(IDS).logits, expected)


def test_the_stored_form(tmp_path):
    build("llama", SINKS, dense_tail=1)[0].config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["quantization_config"] == {"quant_method": "popsparse_py"}
    assert saved["attn_implementation"] == {
        "": "tested 38feb20b06bc (load it after popsparse_py.hf.enable(), or with "
        "popsparse_py.hf.from_pretrained)"
    }
    assert saved["popsparse_py"] == {
        "version": 1,
        "name": "tested",
        "pattern": [["|", ["sliding_window", 3], ["global_tokens", 2]]],
        "select": None,
        "dense_tail": 1,
    }


def test_the_attention_at_the_time_of_saving_counts(tmp_path):
    ours, eager = build("llama", SINKS)
    expected = ours(IDS).logits, eager(IDS).logits
    models = copy.deepcopy(eager), copy.deepcopy(ours)
    for model, name, logits in zip(models, ("tested", "sdpa"), expected):
        model.set_attn_implementation(name)
        model.save_pretrained(tmp_path)
        assert_close(ps.hf.from_pretrained(AUTO, tmp_path)(IDS).logits, logits)
    assert "popsparse" not in (tmp_path / "config.json").read_text()
    assert b"popsparse" not in pickle.dumps(models[1].config)


@pytest.mark.parametrize("pattern", [lambda n: SINKS, P.from_function(lambda i, j: i - j < 3)])
def test_a_function_must_be_named_again(tmp_path, pattern):
    ours, eager = build("llama", pattern)
    ours.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"holds a function.*pass attn_implementation"):
        ps.hf.from_pretrained(AUTO, tmp_path)
    for name, model in (("tested", ours), ("eager", eager)):
        loaded = ps.hf.from_pretrained(AUTO, tmp_path, attn_implementation=name)
        assert_close(loaded(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ('"version": 1', '"version": 2', "needs a later"),
        ('"dense_tail": 0', '"dense_tail": -1', "dense_tail"),
        ('"sliding_window",', '"from_function",', "from_function"),
    ],
)
def test_a_record_that_cannot_be_read_names_the_cure(tmp_path, old, new, reason):
    ours, eager = build("llama", SINKS)
    ours.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"{reason}.*call ps\.hf\.register"):
        ps.hf.from_pretrained(AUTO, tmp_path)
    loaded = ps.hf.from_pretrained(AUTO, tmp_path, attn_implementation="sdpa")
    assert_close(loaded(IDS).logits, eager(IDS).logits)


def test_each_tower_keeps_its_own(tmp_path):
    ps.hf.register("tested", SINKS)
    ps.hf.register("tested_vision", P.band(1, 1))
    vision = configure("clip_vision_model", image_size=4, patch_size=2)
    config = transformers.LlavaConfig(text_config=configure("llama"), vision_config=vision)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.set_attn_implementation({"text_config": "tested", "vision_config": "tested_vision"})
    image = torch.randn(1, 3, 4, 4)

    def outputs(model):
        return model(IDS).logits, model.model.vision_tower(image)[0]

    expected = outputs(model)
    model.save_pretrained(tmp_path)
    forget_all()
    assert_close(outputs(ps.hf.from_pretrained(type(model), tmp_path)), expected)
    given = {"vision_config": "eager"}
    text, tower = outputs(ps.hf.from_pretrained(type(model), tmp_path, attn_implementation=given))
    assert_close(text, expected[0])
    assert not torch.allclose(tower, expected[1], atol=1e-3)


def test_a_pickle_brings_its_settings(tmp_path):
    ours, eager = build("gpt2", **SETTINGS)
    expected, pickled = ours(IDS).logits, pickle.dumps(ours)
    forget_all()
    assert_close(pickle.loads(pickled)(IDS).logits, expected)
    dense = pickle.loads(pickle.dumps(eager))
    dense.set_attn_implementation("tested")
    dense(IDS)
    dense.save_pretrained(tmp_path)
    ps.hf.register("tested", P.full())
    assert_close(ps.hf.from_pretrained(AUTO, tmp_path)(IDS).logits, expected)
    with pytest.raises(ValueError, match="load the model before you register"):
        pickle.loads(pickled)


def test_a_model_built_before_the_first_registration_is_saved_with_it(monkeypatch):
    model = build("llama", SINKS)[1]
    del model.config.attn_implementation  # as if nothing had been registered yet
    monkeypatch.setattr(_saving, "_WATCHED", {"drafts"})
    ps.hf.register("tested", SINKS)
    model.set_attn_implementation("tested")
    assert model.config.to_dict()["popsparse_py"]["name"] == "tested"
