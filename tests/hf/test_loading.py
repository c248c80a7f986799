"""`ps.hf.from_pretrained`."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import popsparse_py as ps
from popsparse_py import patterns as P

from support import tiny_transformers as tiny
from support.tiny_transformers import transformers

safetensors = pytest.importorskip("safetensors.torch")

CAUSAL = transformers.AutoModelForCausalLM
CLASSIFIER = transformers.AutoModelForSequenceClassification
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM
TOKENS = torch.arange(1, 17).view(2, 8)
UP = "model.layers.0.mlp.up_proj"


def sparse(kind="llama", auto=CAUSAL, int8=False, **settings):
    model = auto.from_config(tiny.configure(kind, **{"num_hidden_layers": 1, **settings})).eval()
    ps.sparsify(model, (8, 4), 0.5, "*")
    if int8:
        ps.quantize(model)
    return model


def assert_same(loaded, model):
    assert repr(loaded) == repr(model) and not any(x.training for x in loaded.modules())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    trains = [{name: p.requires_grad for name, p in x.named_parameters()} for x in (loaded, model)]
    assert trains[0] == trains[1]  # and so the same ties


@pytest.fixture(scope="module")
def llama():
    return sparse()


@pytest.fixture
def folder(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "kind, auto, int8, settings",
    [
        ("gpt2", CAUSAL, False, {}),  # Conv1D, and a tied head
        ("gpt2", CAUSAL, True, {}),
        ("gpt_neox", CAUSAL, True, {}),  # saved under other names
        ("mixtral", CAUSAL, False, {**tiny.GROUPED, "num_local_experts": 2}),  # expert by expert
    ],
)
def test_what_was_saved_is_loaded_and_saved_again(kind, auto, settings, int8, tmp_path):
    model = sparse(kind, auto, int8, **settings)
    model.generation_config.update(max_new_tokens=3, repetition_penalty=1.5)
    model.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 1
    loaded = ps.hf.from_pretrained(auto, tmp_path / "shards")
    assert_same(loaded, model)
    assert loaded.generation_config.repetition_penalty == 1.5
    assert torch.equal(loaded.generate(TOKENS), model.generate(TOKENS))

    loaded.float().save_pretrained(tmp_path / "again")
    assert_same(ps.hf.from_pretrained(type(model), tmp_path / "again"), model)
    assert repr(ps.densify(loaded)) == repr(auto.from_config(model.config))


def test_sparse_layers_that_the_class_ties_stay_tied(tmp_path):
    class Tied(transformers.LlamaForCausalLM):
        _tied_weights_keys = {f"{UP}.weight": "model.layers.0.mlp.gate_proj.weight"}  # noqa: RUF012

    model = Tied(tiny.configure("llama", tie_word_embeddings=True)).eval()
    mlp, dense = model.model.layers[0].mlp, model.get_submodule(UP)
    mlp.up_proj, mlp.gate_proj = (ps.nn.BlockSparseLinear.from_dense(dense, 4, 0.5) for _ in "ab")
    mlp.up_proj.weight = mlp.gate_proj.weight
    model.save_pretrained(tmp_path)
    assert_same(ps.hf.from_pretrained(Tied, tmp_path), model)


def test_a_key_mapping_finds_sparse_layers(llama, tmp_path):
    state = {key.replace(".mlp.", ".ffn."): x for key, x in llama.state_dict().items()}
    llama.save_pretrained(tmp_path, state_dict=state)
    assert_same(ps.hf.from_pretrained(CAUSAL, tmp_path, key_mapping={"ffn": "mlp"}), llama)


def test_convolutions_are_loaded(tmp_path):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    model, images = transformers.ResNetModel(config).eval(), torch.randn(1, 3, 16, 16)
    ps.sparsify(model, 4, 0.75, convolutions=True)
    assert ps.quantize(model, include="*.stages.1.*").converted
    model.save_pretrained(tmp_path)
    loaded = ps.hf.from_pretrained(transformers.AutoModel, tmp_path)
    assert_same(loaded, model)
    assert torch.equal(loaded(images)[0], model(images)[0])


class Largest(TorchDispatchMode):
    """The most elements in any tensor with memory that an op has returned."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        # Bytes are the file's mapping.
        if isinstance(out, torch.Tensor) and not out.is_meta and out.dtype is not torch.uint8:
            self.size = max(self.size, out.numel())
        return out


@pytest.mark.parametrize("int8", [False, True])
def test_no_dense_weight_is_allocated(int8, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a mode sees one thread
    sparse(int8=int8, intermediate_size=256).save_pretrained(tmp_path)
    with Largest() as largest:
        ps.hf.from_pretrained(CAUSAL, tmp_path)
    assert largest.size == 256 * 32 // 2


def test_the_class_s_own_keywords_are_passed_on(tmp_path):
    model = sparse("gpt_neox")
    ps.quantize(model, include="*.mlp.*")
    model.save_pretrained(tmp_path / "inner", variant="small")
    ps.hf.register("loaded", P.sliding_window(2))
    loaded, info = ps.hf.from_pretrained(
        CAUSAL,
        str(tmp_path),
        subfolder="inner",
        variant="small",
        dtype=torch.bfloat16,
        attn_implementation="loaded",
        use_cache=False,
        output_loading_info=True,
    )
    assert not any(info.values()) and not loaded.config.use_cache
    assert_same(loaded, model.bfloat16())
    assert not torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
    loaded.set_attn_implementation("sdpa")
    torch.testing.assert_close(loaded(TOKENS).logits, model(TOKENS).logits, atol=0.05, rtol=0)


def test_a_layer_that_the_class_keeps_in_float32_keeps_its_integers(tmp_path):
    model = sparse("t5", SEQ2SEQ, True, d_ff=30)  # a ragged edge's tile is no float32
    model.save_pretrained(tmp_path)
    loaded = ps.hf.from_pretrained(SEQ2SEQ, tmp_path, dtype=torch.float16)
    ours, saved = (x.encoder.block[0].layer[1].DenseReluDense.wo for x in (loaded, model))
    torch.testing.assert_close(ours.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert loaded(TOKENS, decoder_input_ids=TOKENS).logits.dtype is torch.float16


def test_a_dense_folder_loads_as_usual(tmp_path):
    CAUSAL.from_config(tiny.configure("llama")).save_pretrained(tmp_path)
    assert_same(ps.hf.from_pretrained(CAUSAL, tmp_path), CAUSAL.from_pretrained(tmp_path))
    _, info = ps.hf.from_pretrained(CLASSIFIER, tmp_path, output_loading_info=True)
    assert set(info["missing_keys"]) == {"score.weight"}


@pytest.mark.parametrize(
    "auto, options, message",
    [
        (CAUSAL, {"num_hidden_layers": 2}, r"missing.*model\.layers\.1\."),
        (CAUSAL, {"num_hidden_layers": 0}, r"unexpected.*model\.layers\.0\."),
        (CAUSAL, {"intermediate_size": 40, "strict": False}, r"layers\.0\.mlp\.\w+\.layout"),
        (CAUSAL, {"mlp_bias": True, "strict": False}, r"mlp\.gate_proj\.bias is missing"),
        (CLASSIFIER, {}, r"unexpected.*lm_head.*strict=False"),
        (transformers.GPT2LMHeadModel, {}, r"GPT2LMHeadModel.*model\.layers\.0\."),
        (CAUSAL, {"quantization_config": {"quant_method": "other"}}, "for dense models"),
        (CAUSAL, {"device_map": {"model": "cpu", "lm_head": "disk"}}, "on one device"),
    ],
)
def test_what_does_not_match_is_named(folder, auto, options, message):
    with pytest.raises(ValueError, match=message):
        ps.hf.from_pretrained(auto, folder, **options)


@pytest.mark.parametrize(
    "key, change",
    [
        (f"{UP}.weight", None),
        (f"{UP}.weight", lambda x: x[1:]),
        (f"{UP}.weight", lambda x: x.to(torch.int8)),
        (f"{UP}.layout", None),
        (f"{UP}.layout", lambda x: x[:-1]),
        (f"{UP}.layout", lambda x: x.half()),
        ("model.norm.weight", None),
        ("model.norm.weight", lambda x: x[:1]),
    ],
)
def test_a_damaged_tensor_is_named(folder, key, change):
    file = folder / "model.safetensors"
    state = safetensors.load(file.read_bytes())
    tensor = state.pop(key)
    safetensors.save_file({**state, key: change(tensor)} if change else state, file)
    with pytest.raises(ValueError, match=key.rpartition(".")[0]):
        ps.hf.from_pretrained(CAUSAL, folder)


def test_without_strict_a_model_takes_another_head(llama, folder, tmp_path):
    base = ps.hf.from_pretrained(transformers.AutoModel, folder, strict=False)
    assert_same(base, llama.model)
    base.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match=r"missing.*score\.weight"):
        ps.hf.from_pretrained(CLASSIFIER, tmp_path / "base")
    classifier = ps.hf.from_pretrained(CLASSIFIER, tmp_path / "base", strict=False)
    assert_same(classifier.model, llama.model)


def test_layers_that_saving_would_fuse_and_permute_are_saved_and_loaded(tmp_path):
    if "kimi_k25" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a transformers with Kimi K2.5")
    sizes = {**tiny.SIZES, "num_hidden_layers": 1}
    config = transformers.Kimi_K25Config(
        text_config={**sizes, "model_type": "llama"},
        vision_config={**sizes, "patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        projection_hidden_size=32,
    )
    auto = transformers.AutoModelForImageTextToText
    auto.from_config(config).save_pretrained(tmp_path / "dense")
    model = auto.from_pretrained(tmp_path / "dense")
    assert ps.sparsify(model, (8, 4), 0.5, "*vision_tower*").converted
    model.save_pretrained(tmp_path / "sparse")
    loaded = ps.hf.from_pretrained(auto, tmp_path / "sparse")
    assert_same(loaded, model)
    ps.quantize(loaded)
    loaded.save_pretrained(tmp_path / "int8")
    assert_same(ps.hf.from_pretrained(auto, tmp_path / "int8"), loaded)


def test_densify_leaves_no_mark_in_any_config(tmp_path):
    sparse("t5", SEQ2SEQ).save_pretrained(tmp_path)
    model = ps.densify(ps.hf.from_pretrained(SEQ2SEQ, tmp_path))
    for part in model, model.encoder, model.decoder:
        assert "popsparse" not in part.config.to_json_string()
    model.encoder.save_pretrained(tmp_path / "encoder")
    assert_same(type(model.encoder).from_pretrained(tmp_path / "encoder"), model.encoder)


@pytest.mark.parametrize("kept", [(), ["quantization_config"]])
def test_a_folder_with_the_config_of_an_earlier_release_loads_and_is_saved_anew(
    kept, llama, folder
):
    config = json.loads((folder / "config.json").read_text())
    dropped = {"quantization_config", "transformers_weights", "popsparse_layers"}.difference(kept)
    old = {key: value for key, value in config.items() if key not in dropped}
    (folder / "config.json").write_text(json.dumps(old))
    loaded = ps.hf.from_pretrained(CAUSAL, folder)
    assert_same(loaded, llama)
    loaded.save_pretrained(folder / "anew")
    assert json.loads((folder / "anew/config.json").read_text()).keys() == config.keys()


def test_a_folder_of_the_first_release_gives_its_outputs():
    """It has float and int8 layers, a sparse head, and keys that `save_pretrained` renamed."""
    saved = Path(__file__).parent / "saved"
    model = ps.hf.from_pretrained(CAUSAL, saved / "gpt_neox")
    assert type(model.get_output_embeddings()) is ps.nn.BlockSparseLinear
    assert type(model.gpt_neox.layers[0].mlp.dense_h_to_4h) is ps.nn.QuantizedBlockSparseLinear
    recorded = safetensors.load_file(saved / "gpt_neox-outputs.safetensors")
    tiny.assert_close(model(recorded["input_ids"]).logits, recorded["logits"])


def test_merged_linear_layers_are_refused_with_the_remedy(tmp_path):
    if "nomic_bert" not in transformers.CONFIG_MAPPING:
        pytest.skip("needs a transformers with Nomic BERT")
    model = transformers.AutoModel.from_config(tiny.configure("nomic_bert")).eval()
    attention = model.layers[0].self_attn
    for name in "q_proj", "k_proj", "v_proj":  # by hand, so the model does not know
        setattr(
            attention, name, ps.nn.BlockSparseLinear.from_dense(getattr(attention, name), 4, 0.5)
        )
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="save_original_format=False"):
        ps.hf.from_pretrained(transformers.AutoModel, tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_same(ps.hf.from_pretrained(transformers.AutoModel, tmp_path), model)


def test_only_a_model_s_class_is_taken(llama, folder):
    for wrong in llama, "LlamaModel", transformers.AutoConfig:
        with pytest.raises(TypeError, match="model_class must"):
            ps.hf.from_pretrained(wrong, folder)
