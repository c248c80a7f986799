"""`ps.hf.enable`: the loaders of transformers and peft, and what they do without it."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import popsparse_py as ps

from support import tiny_transformers as tiny
from support.tiny_transformers import transformers

BASE = transformers.AutoModel
CAUSAL = transformers.AutoModelForCausalLM
CLASSIFIER = transformers.AutoModelForSequenceClassification
TOKENS = torch.arange(1, 17).view(2, 8)
TEXTS = ["a b c d e f g a b", "g f e"]
PATTERN = ps.patterns.band(1, 1) | ps.patterns.global_tokens(1)


@pytest.fixture(autouse=True)
def enabled():
    ps.hf.enable()


def dense(kind="bert", auto=BASE, **settings):
    return auto.from_config(tiny.configure(kind, **{"num_hidden_layers": 1, **settings})).eval()


def pruned(kind="bert", auto=BASE, int8=False, **settings):
    """It has an attention of ours too."""
    ps.hf.register("tested", PATTERN)
    model = dense(kind, auto, **settings)
    model.set_attn_implementation("tested")
    ps.sparsify(model, (8, 4), 0.5)
    if int8:
        ps.quantize(model, embeddings=True)
    return model


def save(model, folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefg"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def is_marked(model, folder):
    model.save_pretrained(folder)
    return "popsparse" in (folder / "config.json").read_text()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"ignore_mismatched_sizes": True, "attn_implementation": None, "device_map": "cpu"}],
)
def test_an_auto_class_loads_layers_and_attention_and_saves_them_again(int8, options, tmp_path):
    model = pruned(int8=int8)
    model.save_pretrained(tmp_path / "first")
    loaded, info = BASE.from_pretrained(tmp_path / "first", output_loading_info=True, **options)
    assert not any(info.values()) and repr(loaded) == repr(model)
    loaded.float().save_pretrained(tmp_path / "second")
    for each in loaded, BASE.from_pretrained(tmp_path / "second"):
        assert torch.equal(each(TOKENS)[0], model(TOKENS)[0])
    loaded.set_attn_implementation("sdpa")
    assert not torch.allclose(loaded(TOKENS)[0], model(TOKENS)[0], atol=0.01)


def test_a_pipeline_loads_a_folder(tmp_path):
    model = pruned(auto=CLASSIFIER, int8=True)
    expected = model(**save(model, tmp_path)(TEXTS[0], return_tensors="pt")).logits.softmax(-1)
    (found,) = transformers.pipeline("text-classification", str(tmp_path))(TEXTS[0])
    assert found["score"] == pytest.approx(expected.max().item())


def test_sentence_transformers_load_and_save(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    pairs = [TEXTS, TEXTS[::-1]]
    for kind, auto, run in [
        (library.SentenceTransformer, BASE, lambda x: x.encode(TEXTS)),
        (library.CrossEncoder, CLASSIFIER, lambda x: x.predict(pairs)),
    ]:
        folder = tmp_path / kind.__name__
        save(dense(auto=auto, num_labels=1), folder / "dense")
        model = kind(str(folder / "dense"))
        ps.sparsify(model, (8, 4), 0.5)
        ps.quantize(model, embeddings=True)
        ps.hf.register("tested", PATTERN)
        model.transformers_model.set_attn_implementation("tested")
        model.save(str(folder / "sparse"), create_model_card=False)
        assert (run(kind(str(folder / "sparse"))) == run(model)).all()
        assert (run(kind(str(folder / "dense"))) != run(model)).any()


NEW_PROCESS = """
import json, sys, torch
from transformers import AutoModel

def outcome(folder, **options):
    try:
        return AutoModel.from_pretrained(folder, **options)(torch.arange(1, 9)[None])[0].tolist()
    except ValueError as error:
        return str(error)

sparse, table, attention, densified = sys.argv[1:]
careless = {"ignore_mismatched_sizes": True, "attn_implementation": "eager"}
before = [outcome(sparse), outcome(sparse, **careless), outcome(table, **careless)]
before += [outcome(attention), outcome(densified), outcome(attention, **careless)]
assert "popsparse_py" not in sys.modules
import popsparse_py as ps
ps.hf.enable()
after = [outcome(folder, attn_implementation=None) for folder in sys.argv[1:]]
print(json.dumps([before, after]))
"""


def test_a_new_process_names_the_package_until_it_is_enabled(tmp_path):
    models = [pruned(), dense(), ps.densify(pruned()), ps.densify(pruned(int8=True))]
    ps.quantize(models[1], embeddings=True)
    models[3].set_attn_implementation("sdpa")
    folders = [tmp_path / str(i) for i in range(4)]
    for model, folder in zip(models, folders):
        model.save_pretrained(folder)
    command, root = [sys.executable, "-c", NEW_PROCESS, *folders], Path(ps.__file__).parents[1]
    before, after = json.loads(subprocess.check_output(command, cwd=root))
    assert all("popsparse_py.hf.enable()" in error for error in before[:4])
    assert before[4] == after[3] and torch.tensor(before[5]).shape == (1, 8, 32)
    for model, found in zip(models, after):
        tiny.assert_close(torch.tensor(found), model(TOKENS[:1])[0])


@pytest.mark.parametrize(
    "options, message",
    [
        ({"intermediate_size": 40}, r"intermediate\.dense\.layout"),
        ({"key_mapping": {r"\.query\.": ".key."}}, "key_mapping"),
        ({"key_mapping": {r"\.query\.weight": ".key.weight"}}, "key_mapping"),
        ({"quantization_config": None}, "popsparse_py|NoneType"),
        ({"vocab_size": 60}, "word_embeddings"),
    ],
)
def test_no_keyword_makes_a_converted_layer_random(options, message, tmp_path):
    pruned(int8="key_mapping" not in options).save_pretrained(tmp_path)
    with pytest.raises((ValueError, AttributeError), match=message):
        BASE.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)


@pytest.mark.parametrize("converted", ["sparse", "int8", "table"])
@pytest.mark.parametrize("auto", [BASE, CLASSIFIER])
def test_a_folder_that_does_not_name_the_package_is_not_left_random(converted, auto, tmp_path):
    model = dense()
    config = copy.deepcopy(model.config)
    if converted == "sparse":
        ps.sparsify(model, (8, 4), 0.5)
    else:
        ps.quantize(model, dense=converted == "int8", embeddings=converted == "table")
    model.save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)  # as earlier releases left it
    for options in {}, {"ignore_mismatched_sizes": True, "dtype": torch.bfloat16}:
        with pytest.raises(ValueError, match=r"weight was saved .*popsparse_py.hf.from_pretrained"):
            auto.from_pretrained(tmp_path, **options)
    ps.hf.from_pretrained(auto, tmp_path, strict=False).save_pretrained(tmp_path / "again")
    loaded = auto.from_pretrained(tmp_path / "again").base_model
    assert torch.equal(loaded(TOKENS)[0], model(TOKENS)[0])


def test_a_layout_of_the_model_s_own_loads_as_before(tmp_path):
    class Own(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.extra = torch.nn.Conv1d(2, 2, 3)
            self.extra.register_buffer("layout", torch.arange(3))

    model = Own(dense().config)
    model.save_pretrained(tmp_path)
    loaded = Own.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_dense_model_keeps_nothing_that_needs_the_package(tmp_path):
    dense().save_pretrained(tmp_path)
    conversions = BASE.from_pretrained(tmp_path)._weight_conversions
    assert b"popsparse_py.hf" not in pickle.dumps(conversions)


def test_layers_that_only_a_key_mapping_finds_are_not_left_random(tmp_path):
    model = pruned()
    state = {key.replace(".query.", ".q."): x for key, x in model.state_dict().items()}
    model.save_pretrained(tmp_path, state_dict=state)
    options = {"key_mapping": {r"\.q\.": ".query."}, "ignore_mismatched_sizes": True}
    with pytest.raises(ValueError, match=r"give it to ps\.hf\.from_pretrained"):
        BASE.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize("key", ["pooler.dense.layout", "embeddings.word_embeddings.absmax"])
def test_a_layer_that_lacks_a_tensor_is_not_left_random(key, tmp_path):
    model = pruned(int8=True)
    state = {name: x for name, x in model.state_dict().items() if name != key}
    model.save_pretrained(tmp_path, state_dict=state)
    with pytest.raises(ValueError, match=f"{key} is missing"):
        BASE.from_pretrained(tmp_path, ignore_mismatched_sizes=True)


def test_a_state_dict_is_refused_with_the_remedy():
    model = pruned()
    with pytest.raises(ValueError, match=r"ps\.load_sparse"):
        type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())


def test_a_sparse_model_takes_a_new_head_in_another_dtype(tmp_path):
    model = pruned(int8=True)
    model.save_pretrained(tmp_path)
    loaded = CLASSIFIER.from_pretrained(tmp_path, num_labels=3, dtype=torch.bfloat16)
    assert loaded.dtype is torch.bfloat16 and loaded(TOKENS).logits.shape == (2, 3)
    torch.testing.assert_close(loaded.bert.state_dict(), model.bfloat16().state_dict())


def test_the_mark_follows_the_layers_of_each_model(tmp_path):
    config = tiny.configure("bert")
    model, twin = (CLASSIFIER.from_config(config).eval() for _ in range(2))
    ps.sparsify(model.bert.encoder.layer[1], 4, 0.5)
    assert model.config is model.bert.config and not is_marked(twin, tmp_path)
    for each in model, model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert is_marked(each, tmp_path)
        assert "transformers_weights" in (tmp_path / "config.json").read_text()
    assert torch.equal(CLASSIFIER.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    rebuilt = ps.densify(CLASSIFIER.from_config(model.config))
    assert not is_marked(rebuilt, tmp_path) and is_marked(model, tmp_path)
    ps.densify(model.bert)
    assert not is_marked(model, tmp_path)


def test_a_marked_model_compiles():
    model = pruned(int8=True).requires_grad_(False)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    tiny.assert_close(compiled(TOKENS)[0], model(TOKENS)[0])


def test_an_optimized_model_is_loaded_with_its_budget(tmp_path):
    model, ids = ps.hf.optimize(dense("llama", CAUSAL), keys=112), torch.randint(50, (1, 300))
    model.save_pretrained(tmp_path)
    loaded = CAUSAL.from_pretrained(tmp_path)
    assert loaded.config._attn_implementation == model.config._attn_implementation
    assert loaded.dtype is model.dtype
    assert torch.equal(ps.hf.optimize(loaded, keys=112)(ids).logits, model(ids).logits)


def test_trainer_trains_a_loaded_model_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    # Not BERT, whose norms transformers 5.4 renames in a checkpoint and then fails to resume.
    pruned("llama", CLASSIFIER).save_pretrained(tmp_path / "start")
    data = [{"input_ids": row, "labels": i % 2} for i, row in enumerate(TOKENS.view(4, 4))]

    def train(checkpoint=None):
        model = CLASSIFIER.from_pretrained(tmp_path / "start")
        options = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = transformers.TrainingArguments(
            str(tmp_path), learning_rate=0.01, use_cpu=True, disable_tqdm=True, **options
        )
        transformers.Trainer(model, arguments, train_dataset=data).train(checkpoint)
        return model.eval()

    whole, resumed = train(), train(str(tmp_path / "checkpoint-2"))
    start, last = (CLASSIFIER.from_pretrained(tmp_path / x) for x in ("start", "checkpoint-4"))
    assert not torch.equal(*(x.model.layers[0].mlp.up_proj.weight for x in (whole, start)))
    for each in resumed, last:
        tiny.assert_close(each(TOKENS).logits, whole(TOKENS).logits)


@pytest.mark.parametrize("int8", [False, True])
def test_peft_adapts_saves_and_loads_with_its_own_functions(int8, tmp_path):
    peft = pytest.importorskip("peft")
    pruned("llama", CAUSAL, int8).save_pretrained(tmp_path / "base")

    def base():
        return CAUSAL.from_pretrained(tmp_path / "base")

    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(base(), config)
    expected = model(TOKENS).logits
    expected.sum().backward()
    assert sum(x.grad is not None for x in model.parameters()) == 14
    folder = str(tmp_path / "adapter")
    model.save_pretrained(folder)
    for loaded in [
        peft.PeftModel.from_pretrained(base(), folder),
        peft.PeftModel.from_pretrained(base(), folder, low_cpu_mem_usage=True),
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        CAUSAL.from_pretrained(folder),
        # 5.4 cannot report what it loaded of an adapter.
        *([] if tiny.IS_OLDEST else [ps.hf.from_pretrained(CAUSAL, folder)]),
    ]:
        tiny.assert_close(loaded(TOKENS).logits, expected)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = CAUSAL.from_pretrained(tmp_path / "merged")(TOKENS).logits
    assert (merged - expected).norm() < (0.1 if int8 else 1e-4) * expected.norm()


def test_peft_s_other_methods_take_dense_layers_and_never_skip_sparse_ones():
    peft = pytest.importorskip("peft")
    with pytest.raises(ValueError, match="plain LoRA"):
        peft.get_peft_model(pruned("llama", CAUSAL), peft.LoHaConfig(target_modules="all-linear"))
    config = peft.LoraConfig(target_modules=["lm_head"], use_dora=True)
    adapted = peft.get_peft_model(pruned("llama", CAUSAL), config)
    assert type(adapted.base_model) is peft.LoraModel and adapted.lm_head.lora_magnitude_vector
