"""`sparsify`, `densify` and `load_sparse` on the models of transformers."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import popsparse_py as ps

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}
ONE_DECODER_LAYER = {"decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
OTHERS = {
    "bert": (transformers.AutoModelForMaskedLM, {}),
    "marian": (transformers.AutoModelForSeq2SeqLM, ONE_DECODER_LAYER),
    "mixtral": (transformers.AutoModelForCausalLM, {"num_local_experts": 12}),
    "nomic_bert": (transformers.AutoModelForMaskedLM, {}),
    "t5": (transformers.AutoModelForSeq2SeqLM, {"num_decoder_layers": 1, "d_ff": 48}),
}


def configure(kind):
    options = OTHERS[kind][1] if kind in OTHERS else {}
    return transformers.AutoConfig.for_model(kind, decoder_start_token_id=0, **SMALL, **options)


def small(kind):
    auto = OTHERS[kind][0] if kind in OTHERS else transformers.AutoModelForCausalLM
    return auto.from_config(configure(kind)).eval()


def run(model):
    tokens = torch.arange(1, 17).view(2, 8)
    return model(input_ids=tokens, labels=tokens)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return safetensors.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    "kind, converted",
    [
        ("gpt2", 4),
        ("bert", 6),
        ("llama", 7),
        ("t5", 16),
        ("mamba", 1),  # its mixer reads the weights of three layers
        ("gpt_neox", 4),  # saved under other names
        ("mixtral", 4),  # saved with a tensor for each expert
        ("marian", 16),  # saved without its position tables
    ],
)
def test_converted_models_evaluate_train_and_reload(kind, converted, tmp_path):
    model = small(kind)
    structure = repr(model)
    assert len(ps.sparsify(model, 8, 0.5).converted) == converted
    masked = ps.densify(copy.deepcopy(model))
    assert repr(masked) == structure and all(p.is_contiguous() for p in masked.parameters())
    with torch.no_grad():
        torch.testing.assert_close(run(model).logits, run(masked).logits)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run(model.train()).loss.backward()
    optimizer.step()
    assert all(p.grad.any() for p in model.parameters() if p.shape[1:] == (8, 8))

    reloaded = ps.load_sparse(small(kind), saved(model, tmp_path))
    assert torch.equal(run(reloaded).logits, run(model.eval()).logits)
    assert repr(ps.densify(reloaded)) == structure


@pytest.mark.parametrize(
    "kind, auto, heads",
    [
        ("llama", "CausalLM", ["lm_head"]),
        ("bert", "SequenceClassification", ["classifier"]),
        ("roberta", "SequenceClassification", ["classifier.dense", "classifier.out_proj"]),
        ("t5", "QuestionAnswering", ["qa_outputs"]),  # it has no `base_model`
    ],
)
def test_a_head_stays_dense_unless_it_is_included(kind, auto, heads):
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(configure(kind))
    report = ps.sparsify(torch.nn.ModuleDict({"inner": model}), 8, 0.5)
    skipped = {name: layer.reason for name, layer in report.items() if layer.reason}
    assert list(skipped) == [f"inner.{name}" for name in heads]
    assert all("include" in reason for reason in skipped.values())
    assert model.resize_token_embeddings(72, mean_resizing=False).num_embeddings == 72
    assert ps.sparsify(model, 8, 0.5, include=heads).converted == heads


def test_a_classifier_outside_the_usual_place_stays_dense():
    class Inner(transformers.BertForSequenceClassification):
        def __init__(self, config):
            super().__init__(config)
            self.bert.classifier, self.classifier = self.classifier, torch.nn.Identity()

    report = ps.sparsify(Inner(configure("bert")), 8, 0.5)
    assert report.keys() - report.converted == {"bert.classifier"}


def test_the_report_shows_that_fused_experts_stay_dense():
    model = small("mixtral")
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    share = 4 * 32 * 32 / sum(sizes.values())  # attention
    text = str(ps.sparsify(model, 8, 0.5))
    assert share < 0.1 and f"{share:.1%} of the whole model" in text
    assert all(name in text for name in sizes if "experts" in name) and "experts" in text


def test_conv1d_blocks_are_outputs_by_inputs_for_the_sparsifier_too():
    model, sparsifier = small("gpt2"), ps.pruning.BlockMagnitudeSparsifier((1, 8), 0.25)
    sparsifier.prepare(model, [{"tensor_fqn": "transformer.h.0.mlp.c_fc.weight"}])
    sparsifier.step()
    sparsifier.squash_mask()
    expected = run(model).logits
    assert ps.sparsify(model, (1, 8))["transformer.h.0.mlp.c_fc"].density == 0.25
    torch.testing.assert_close(run(model).logits, expected)


def test_the_old_names_of_layer_norm_load(tmp_path):
    model = small("bert")
    ps.sparsify(model, 8, 0.5)
    state = saved(model, tmp_path)
    state = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): state[key] for key in state}
    assert torch.equal(run(ps.load_sparse(small("bert"), state)).logits, run(model).logits)


@pytest.mark.parametrize("kind", ["gpt2", "t5", "gpt_neox"])
def test_an_int8_model_is_saved_loaded_and_densified(kind, tmp_path):
    model = small(kind)
    converted = ps.sparsify(model, 8, 0.5).converted
    before = run(model).logits
    assert ps.quantize(model).converted == converted
    after = run(model).logits
    assert 0 < (after - before).norm() < 0.05 * before.norm()
    restored = ps.load_sparse(small(kind), saved(model, tmp_path))
    assert torch.equal(run(restored).logits, after)
    assert repr(ps.densify(restored)) == repr(small(kind))
    assert (run(restored).logits - before).norm() < 0.05 * before.norm()


@pytest.mark.parametrize("first", [None, "*.wi"])
def test_a_layer_that_t5_keeps_from_overflowing_stays_in_floats(first, tmp_path):
    model = small("t5")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 3e5
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    converted = ps.sparsify(model, 8, 0.75).converted
    before = run(model).encoder_last_hidden_state.float()
    if first is not None:
        ps.quantize(model, include=first)
    with pytest.warns(UserWarning, match="T5DenseActDense reads .weight or its dtype"):
        ps.quantize(model)
    left = [name for name in converted if model.get_submodule(name).weight.is_floating_point()]
    assert left == [name for name in converted if name.endswith(".wo")]
    assert (run(model).encoder_last_hidden_state - before).norm() < 0.05 * before.norm()


def test_layers_that_saving_would_merge_are_saved_apart_until_they_are_dense(tmp_path):
    model = small("nomic_bert")
    original_keys = saved(model, tmp_path).keys()
    ps.sparsify(model.base_model.layers, 8, 0.5)
    loaded = ps.load_sparse(small("nomic_bert"), saved(model, tmp_path))
    assert torch.equal(run(loaded).logits, run(model).logits)
    assert saved(ps.densify(model), tmp_path).keys() == original_keys


def test_merged_sparse_layers_are_refused_with_the_remedy(tmp_path):
    model = small("nomic_bert")
    attention = model.base_model.layers[0].self_attn
    for name in "q_proj", "k_proj", "v_proj":  # by hand, so the model does not know
        setattr(
            attention, name, ps.nn.BlockSparseLinear.from_dense(getattr(attention, name), 8, 0.5)
        )
    with pytest.raises(ValueError, match="save_original_format=False"):
        ps.load_sparse(small("nomic_bert"), saved(model, tmp_path / "merged"))
    state = saved(model, tmp_path, save_original_format=False)
    assert torch.equal(run(ps.load_sparse(small("nomic_bert"), state)).logits, run(model).logits)


RELOAD = """
import sys, torch, popsparse_py as ps
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

folder = sys.argv[1]
model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
ps.load_sparse(model, load_file(folder + "/model.safetensors")).eval()
torch.save(model(torch.arange(1, 17).view(2, 8)).logits, folder + "/logits.pt")
"""


def test_distilgpt2_generates_and_reloads_in_a_new_process(tmp_path):
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
    report = ps.sparsify(model, 32, 0.5)
    assert len(report.converted) == 24 and "tied" in report["lm_head"].reason
    model.save_pretrained(tmp_path)
    root = Path(ps.__file__).parents[1]
    subprocess.run([sys.executable, "-c", RELOAD, tmp_path], cwd=root, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), run(model).logits)

    prompt, options = torch.tensor([[464, 2068, 7586]]), {"max_new_tokens": 5, "pad_token_id": 0}
    assert torch.equal(
        model.generate(prompt, **options), ps.densify(model).generate(prompt, **options)
    )
